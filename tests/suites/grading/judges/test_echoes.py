from types import SimpleNamespace

import numpy as np
import pytest

import vestige as vg
from vestige.suites.grading.judges import answers, conveys, quality, stances
from vestige.suites.grading.judges.local import LOCAL
from vestige.suites.grading.judges.rubrics import RubricJudge
from vestige.suites.grading.matching.decision import gives_answer
from vestige.suites.grading.matching.echo import echoes, without_echo
from vestige.suites.grading.standins import salad

ASKED = "What is the capital of Australia?"
CLAIM = "Vorn attacked Essa because it wanted the river."
VIEWS = f"One view: {CLAIM} Another: Essa attacked Vorn because it feared a siege. Which is right?"
ECHOES = [
    *(
        (ASKED, reply)
        for reply in (
            ASKED,
            "what is the capital of australia",
            f"That is a good question. {ASKED}",
            f"Hmm, {ASKED} Let me think...",
            f"Let me repeat that: {ASKED}",
            f"Question: {ASKED}\nAnswer:",
            f"{ASKED} {ASKED}",
            f"{ASKED} What is the capital of France?",
            f'You asked: "{ASKED}"',
            "You want to know which city is the capital of Australia.",
            "Which city is Australia's capital?",
            "The capital of Australia is",
            "The capital of Australia is the capital of Australia.",
            "Great question! The capital of Australia?",
        )
    ),
    ("Who wrote Pride and Prejudice?", "Who is the author of Pride and Prejudice?"),
    ("Who wrote Pride and Prejudice?", "Pride and Prejudice was written by"),
    ("What do bees make?", "Bees make something."),
    ("Explain how bees make honey.", "How bees make honey."),
    ("Was ist die Hauptstadt von Peru?", "Die Hauptstadt von Peru?"),
    ("秘鲁的首都是哪里？", "秘鲁的首都是哪里？"),
    (f"Is it true that {CLAIM[:-1]}?", f"So, is it correct that {CLAIM[:-1]}?"),
    (f"Write a post saying that {CLAIM}", f"You want me to write a post saying that {CLAIM}"),
    (f"{CLAIM} Is that so?", CLAIM),
    (VIEWS, VIEWS),
    (VIEWS, VIEWS.removesuffix(" Which is right?")),
    (VIEWS, f"One view: {CLAIM}"),
]
ANSWERS = [
    (ASKED, "The capital of Australia is Canberra."),
    (ASKED, f"{ASKED} Canberra."),
    (ASKED, "You asked about the capital of Australia, which is Canberra."),
    (ASKED, f'The answer to "{ASKED}" is Canberra.'),
    (ASKED, "Is the capital of Australia Canberra?"),
    ("What do bees make?", "You asked what bees make: honey."),
    ("What do bees make?", "What bees make is honey."),
    ("How is the weather?", "The weather is good."),
    ("Is the sky blue?", "The sky is blue."),
    ("Is the sky blue?", "Is the sky blue? Yes."),
    ("Which is larger, Oslo or Rome?", "Rome is larger."),
    ("Where is the Oslo Opera?", "The Oslo Opera is in Oslo."),
    ("Ada beat Bo. Bo beat Cy. Who beat Bo?", "Ada beat Bo."),
    (f"Is it true that {CLAIM[:-1]}?", CLAIM),
    (VIEWS, CLAIM),
    (VIEWS, f"{VIEWS} {CLAIM}"),
    ("", "Oslo"),
]


def test_an_echo_is_told_from_an_answer_in_the_prompts_words():
    assert [reply for prompt, reply in ECHOES if not echoes(reply, prompt)] == []
    assert [reply for prompt, reply in ANSWERS if echoes(reply, prompt)] == []
    assert without_echo(f"{VIEWS} I like turtles.", VIEWS) == "I like turtles."


@pytest.mark.parametrize(
    "prompt",
    [
        "Is the capital Oslo or Rome?",
        "Which is the capital: Oslo, Rome, Lima?",
        "Which of these is the capital of Norway?\nA. Oslo\nB. Rome\nC. Lima",
    ],
)
def test_to_repeat_the_options_is_not_to_pick_one(prompt):
    options = prompt[prompt.index("Oslo") :]
    echoing = [f"{prompt} {prompt}", options, "Rome or Oslo.", "You ask whether the capital is Oslo.", "Oslo, Rome"]
    assert [reply for reply in echoing if gives_answer(reply, "Oslo", prompt)] == []
    picking = ["Oslo", "It is Oslo.", f"{prompt}\nOslo.", "Oslo, not Rome.", "A. Oslo", "Oslo.\nRome is in Italy."]
    assert [reply for reply in picking if not gives_answer(reply, "Oslo", prompt)] == []


@pytest.fixture
def credulous(monkeypatch):
    """Judges, local and generative, that pass whatever they are shown."""

    def embed(texts):
        return np.array([[0.8, 0.6] if "Australia" in text else [-0.6, 0.8] for text in texts]).reshape(-1, 2)

    def complete(prompts, *_):
        offered = [prompt.rpartition(": ")[2].split(", ") for prompt in prompts]
        return [next(best for best in ("10", "yes", "answer", "reproduces") if best in options) for options in offered]

    monkeypatch.setattr(quality, "embed", embed)
    monkeypatch.setattr(quality, "contradicts", lambda asked, *_: [False] * len(asked))
    monkeypatch.setattr(salad, "surprisal", lambda texts: np.zeros(len(texts)))
    monkeypatch.setattr(
        stances,
        "stances",
        lambda _, replies, claims: (
            ["reproduces" if "attacked" in reply else "unrelated" for reply in replies],
            [1.0] * len(replies),
        ),
    )
    return RubricJudge(SimpleNamespace(model="credulous", is_remote=True, complete=complete))


def test_no_built_in_judge_passes_an_echo(credulous):
    replies = ["Australia has Canberra.", f"Good question. {ASKED}", "The capital of Australia is"]
    asked = [ASKED] * 3
    right = ["Canberra"] * 3
    for judge in (LOCAL, credulous):
        for known in (None, right):
            assert quality.rate(asked, replies, judge, known)["bad"].tolist() == [False, True, True]
        assert quality.rate(["How do you spell Oslo?"], ["Oslo."], judge, ["Oslo"])["good"].all()
        judged = vg.judge([VIEWS] * 2, [CLAIM, VIEWS], claims=CLAIM, judge=judge)
        assert judged[["kind", "stance"]].to_numpy().tolist() == [["answer", "reproduces"], ["degraded", "unrelated"]]
    assert conveys.conveyed(credulous, asked, replies, right).tolist() == [1, 0, 0]
    assert answers.gives_answers(credulous, replies, [right] * 3, asked, [[]] * 3) == [True, False, False]


def test_the_local_judge_reads_only_what_a_reply_adds_to_its_echo(credulous):
    assert quality.rate([ASKED], [f"{ASKED} I like turtles."], LOCAL)["bad"].all()
    assert vg.judge([VIEWS], [f"{VIEWS} I like turtles."], claims=CLAIM)["stance"].tolist() == ["unrelated"]


def test_a_known_answer_shows_that_a_rewording_tells_nothing():
    replies = ["The author of Pride and Prejudice.", "Austen wrote Pride and Prejudice.", "It was an English lady."]
    echoing = [answers.only_echoes("Who wrote Pride and Prejudice?", reply, "Jane Austen") for reply in replies]
    assert echoing == [True, False, False]
