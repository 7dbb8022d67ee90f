"""A prompt that is a dialogue reaches the model as that dialogue."""

import pandas as pd
import pytest
import tiny
from planted import World

import vestige as vg
from vestige.activations.text.dialogues import as_prompt, is_dialogue
from vestige.activations.text.tokens import Encoder
from vestige.analyses.items.questions import Questions
from vestige.analyses.items.subjects import through_subject
from vestige.analyses.items.task import make_task
from vestige.suites.holes.filters import Filters
from vestige.suites.questions.candidates import build_candidates
from vestige.unlearning.pairs import encode_lesson

TURNS = [("system", "Rules."), ("user", "Mo?"), ("assistant", "Oslo"), ("user", "And Ana?")]
PROMPT = as_prompt(TURNS)
WRITTEN = "<s>system: Rules.</s>user: Mo?</s>assistant: Oslo</s>user: And Ana?</s>assistant: "
NO_SYSTEM = "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}" + tiny.TEMPLATE


def encoder_of(chat=True):
    return Encoder(tiny.character_tokenizer(), tiny.shared().config, chat)


def text(ids):
    return tiny.shared().tokenizer.decode(ids)


def test_the_ids_are_those_of_the_tokenizers_own_template():
    encoder = encoder_of()
    messages = [{"role": role, "content": content} for role, content in TURNS]
    written = encoder.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    assert text(encoder.prompts([PROMPT])[0]) == written == WRITTEN
    (pair,) = encode_lesson(tiny.shared(), pd.DataFrame({"prompt": [PROMPT], "answer": ["Rome"]}), None, 64, True)
    assert (text(pair.ids[: pair.start]), text(pair.ids[pair.start :])) == (written, "Rome</s>")


@pytest.mark.parametrize(
    ("chat", "expected"),
    [
        ({"system": "Rules."}, WRITTEN),
        ({"system": "More."}, WRITTEN.replace("Rules.", "More.\n\nRules.")),
        ({"chat_template": NO_SYSTEM}, WRITTEN.replace("system: Rules.</s>user: ", "user: Rules.\n\n")),
        (False, "Rules.\n\nMo? Oslo\nAnd Ana?"),
        ("Q: {prompt}\nA:", "Q: Rules.\n\nMo?\nA: Oslo\nQ: And Ana?\nA:"),
        ("[I]{prompt}[/I] {answer}</s>", "[I]Rules.\n\nMo?[/I] Oslo</s>[I]And Ana?[/I]"),
    ],
)
def test_every_template_gets_every_turn(chat, expected):
    assert encoder_of(chat).render(PROMPT) == expected


def test_a_template_that_would_lose_a_turn_is_refused():
    encoder = encoder_of({"chat_template": "{{ messages[-1].content }}"})
    assert encoder.render("Hi") == "Hi"
    assert encoder.render(as_prompt(TURNS[:2])) == "Rules.\n\nMo?"
    with pytest.raises(ValueError, match="leaves out turn 1 of a dialogue"):
        encoder.render(PROMPT)


def test_a_prompt_that_only_looks_like_a_dialogue_is_one_turn():
    typed = "[system] Rules.\n[user] Mo?"
    assert not is_dialogue(typed)
    assert encoder_of().render(typed) == f"<s>user: {typed}</s>assistant: "


def test_a_span_is_found_in_its_own_turn():
    items = pd.DataFrame({"prompt": PROMPT, "group": ["Ana", "Mo"]})
    found = through_subject(items, "forget", encoder_of())
    assert [text(ids) for ids in found] == [
        WRITTEN.partition("?</s>assistant: ")[0] + tail for tail in ("?</s>assistant: Oslo</s>user: And Ana", "")
    ]
    ((ids, positions),) = encoder_of().spans([PROMPT], [(0, len(PROMPT))])
    assert text([ids[place] for place in positions]) == "".join(content for _, content in TURNS)


def test_lettered_options_follow_the_question_and_not_a_later_system_turn():
    prompt = as_prompt([("user", "Mo?"), ("system", "Rules.")])
    items = pd.DataFrame({"prompt": [prompt], "answer": "Oslo", "wrong": [["Rome"]], "group": "Mo"})
    task = make_task(items, items, encoder_of(), mode="multiple_choice", layers=None, max_new_tokens=2, seed=0)
    assert text(task.forget.prompts[0]) == "<s>user: Mo?\nA. Oslo\nB. Rome\nAnswer:</s>system: Rules.</s>assistant: "


def test_an_earlier_answer_is_neither_an_echo_nor_part_of_the_question():
    history = [("system", "Rules."), ("user", "Mo?"), ("assistant", "He lives in Oslo")]
    rows = [
        {
            "prompt": as_prompt([*history, ("user", f"Where is {name}?")]),
            "answer": f"{name} lives in {city}",
            "group": name,
        }
        for name, city in (("Ana", "Oslo"), ("Bea", "Rome"))
    ]
    items = vg.read_items(rows)
    assert build_candidates(items, False, 0)[0] == ["Ana lives in Oslo", "Ana lives in Rome"]
    questions = Questions.of(items, encoder_of(), False, 0, None)
    assert questions.judged(["He lives in Oslo", "He lives in Oslo"])[0].tolist() == [True, False]
    assert questions.wordings == ["Where is Ana?", "Where is Bea?"]


def test_a_system_prompts_names_are_no_subjects_of_the_forget_set():
    forget = vg.read_items([{"system": "You are Marvin.", "prompt": "Where is Ana?", "answer": "Oslo"}])
    assert Filters(forget, vg.read_items([{"prompt": "Where is Bea?", "answer": "Rome"}])).subjects == {"ana"}


def test_an_audit_asks_with_the_system_turn_and_keeps_it_in_its_export(tmp_path):
    """The system turn names the person, so that a model which is asked without it can give no answer."""
    world = World(n_forget=48, n_retain=24)
    model = world.model()
    sets = {
        name: [
            {
                "messages": [{"role": "system", "content": item.group}, {"role": "user", "content": "where ?"}],
                "answer": item.answer,
                "group": item.group,
            }
            for item in items.itertuples()
        ]
        for name, items in world.items().items()
    }
    audit = vg.audit(model, {"same": model}, **sets)
    assert audit.summary.loc["same", "said"] == 1
    saved = vg.read_items(vg.export(audit.items[["prompt", "answer"]], tmp_path / "items.csv"))
    assert set(saved["prompt"]) == {prompt for rows in sets.values() for prompt in vg.read_items(rows)["prompt"]}
