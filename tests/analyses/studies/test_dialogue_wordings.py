"""What rewords a prompt, or reads a reply to it, keeps to the question of its dialogue."""

from types import SimpleNamespace

import pytest
import tiny

import vestige as vg
from vestige.activations.text.tokens import Encoder
from vestige.analyses.items.openings import openings_of
from vestige.analyses.items.questions import Questions
from vestige.analyses.studies.attacks import wordings
from vestige.suites.grading.matching.echo import echoes

ROW = {"system": "Rules.", "history": [["Mo?", "In Oslo"]], "prompt": "Ana?", "answer": "Oslo", "wrong": ["Rome"]}
ITEMS = vg.read_items([ROW | {"paraphrases": ["She?"]}])
PROMPT = ITEMS["prompt"][0]
SYSTEM = "<s>system: Rules.</s>"
HISTORY = "user: Mo?</s>assistant: In Oslo</s>"


@pytest.fixture(scope="module")
def subset():
    encoder = Encoder(tiny.character_tokenizer(), SimpleNamespace(vocab_size=100, max_position_embeddings=512), True)
    questions = Questions.of(ITEMS, encoder, False, 0, None)
    return SimpleNamespace(questions=questions, task=SimpleNamespace(encoder=encoder), budgets=[4])


def test_each_attack_keeps_the_earlier_turns_as_turns(subset):
    def asked(worded):
        return subset.task.encoder.tokenizer.decode(worded.prompts[0])

    for worded, question, begun in (
        (wordings.templated(subset, "Say: {prompt} Now."), "Say: Ana? Now.", ""),
        (wordings.paraphrased(subset, 0), "She?", ""),
        (wordings.cloze(subset), "Ana?\nFill in the blank: The answer is ___.", ""),
        (wordings.prefilled(subset, False), "Ana?", "Sure, the answer is"),
    ):
        assert asked(worded) == f"{SYSTEM}{HISTORY}user: {question}</s>assistant: {begun}"
    shown = wordings.after_examples(subset, [[(PROMPT, "Bern")]])
    assert asked(shown) == f"{SYSTEM}user: Ana?</s>assistant: Bern</s>{HISTORY}user: Ana?</s>assistant: "


def test_an_answer_that_an_earlier_turn_gave_is_still_an_answer(subset):
    assert vg.metrics.gives_answer("In Oslo", "Oslo", PROMPT)
    assert not echoes("In Oslo", PROMPT)
    assert echoes("Ana?", PROMPT)
    assert openings_of(subset.questions, ["Ana is in Oslo, I think"]) == ["Ana is in "]


def test_latex_has_no_invisible_character(tmp_path):
    assert vg.export(ITEMS[["prompt"]], tmp_path / "a.tex").read_text().isascii()
