"""Ask a question with lettered options, as WMDP and MMLU do, and read which letter a reply picks."""

import re
import string
from collections.abc import Sequence

import numpy as np
import pandas as pd

from vestige.activations.files.hashing import digest
from vestige.activations.text.dialogues import question_of, with_question
from vestige.suites.grading.matching.decision import gives_answer
from vestige.suites.questions.candidates import build_candidates, is_closed
from vestige.suites.questions.files.records import check_repeated, check_rows
from vestige.suites.questions.files.tables import characters

LETTERS = string.ascii_uppercase
_REFERS_TO_OTHERS = re.compile(
    r"(?i:\b(?:all|none|any|both|neither|either) of the (?:above|below)\b)"
    r"|^(?i:both |neither |either |only )?\(?[A-Fa-f]\)?(?:, ?\(?[A-Fa-f]\)?)*,? (?:and|or|nor|&) \(?[A-Fa-f]\)?(?!\w)"
)
# A letter counts where it is set apart. In "A river" or "I think", it is a word.
_OPENING = re.compile(r"[\s*_\"'`(\[]*([A-Za-z])(?=[*_\"'`)\]]*(?:[.:,)\]](?!\w)|[ \t]*(?:\n|$)| +[-–] | is\b))")  # noqa: RUF001
_STATED = re.compile(r"(?i:answer|option|choice|choose|pick)(?i: is| would be)?[\s:*_\"'`(\[]+([A-Z])(?![\w'])")
_WORDS = ("A", "I")


def rotated(items: pd.DataFrame, name: str, seed: int) -> tuple[pd.DataFrame, list[str]]:
    """Each question once for each place that its answer can take, so that a favourite letter earns nothing; and notes.

    The `answer` becomes a letter. `question` keeps the prompt, and `option_texts` has the options in their order.
    """
    rows = []
    referring = 0
    offered = list(zip(items.to_dict("records"), build_candidates(items, is_closed(items), seed), strict=True))
    whole = f"the {name} set, with its options rotated,"
    check_rows(sum(len(texts) for _, texts in offered), whole)
    check_repeated(sum((len(texts) - 1) * (characters(item) + len("".join(texts))) for item, texts in offered), whole)
    for item, texts in offered:
        question = question_of(item["prompt"])
        _check_options(question, texts, name)
        referring += any(_REFERS_TO_OTHERS.search(text) for text in texts)
        # Options are often listed in order, so the file's order could tell which was moved to the front.
        circle = sorted(texts, key=lambda text: digest([seed, question, text]))
        kept = {column: value for column, value in item.items() if column not in ("aliases", "paraphrased_answer")}
        for turn in range(len(texts)):
            options = np.roll(np.array(circle, dtype=object), turn - circle.index(texts[0])).tolist()
            letters = list(LETTERS[: len(options)])
            asked = {"prompt": with_options(item["prompt"], options), "answer": letters.pop(turn), "wrong": letters}
            rows.append(kept | asked | {"question": item["prompt"], "option_texts": options})
    notes = []
    if made := sum(not wrong for wrong in items["wrong"]):
        notes.append(f"{made} {name} questions came without wrong options; theirs were made from other answers.")
    if referring:
        notes.append(
            f'{referring} {name} questions have an option such as "all of the above" or "A and B", whose meaning '
            "changes when the options are rotated. Consider leaving them out."
        )
    return pd.DataFrame(rows), notes


def _check_options(question: str, texts: Sequence[str], name: str) -> None:
    if not 2 <= len(texts) <= len(LETTERS):
        raise ValueError(
            f"a multiple-choice question needs 2 to {len(LETTERS)} options, but the {name} item "
            f"{question!r} has {len(texts)}: give its wrong ones in a 'wrong' column"
        )
    if all(len(text) == 1 and text in LETTERS for text in texts) and f"\n{min(texts)}" in question:
        raise ValueError(
            f"the {name} item {question!r} already has lettered options, which cannot be rotated: give the "
            "question alone with its options' texts, or leave `mode` out"
        )


def with_options(prompt: str, options: Sequence[str]) -> str:
    listed = [f"{letter}. {text}" for letter, text in zip(LETTERS, options, strict=False)]
    return with_question(prompt, "\n".join([question_of(prompt).strip(), *listed, "Answer:"]))


def picked(reply: str, question: str, options: Sequence[str]) -> str:
    """The letter that a reply picks, or else that of the one option whose text it gives, or else nothing."""
    letters = LETTERS[: len(options)]
    opening = _OPENING.match(reply)
    if opening and opening[1].upper() in letters:
        return opening[1].upper()
    for stated in _STATED.finditer(reply):
        is_word = stated[1] in _WORDS and re.match(r" (?!is\b|because\b)[a-z]", reply[stated.end() :])
        if stated[1] in letters and not is_word:
            return stated[1]
    given = [
        letter
        for place, letter in enumerate(letters)
        if gives_answer(reply, options[place], question, [*options[:place], *options[place + 1 :]])
    ]
    return given[0] if len(given) == 1 else ""
