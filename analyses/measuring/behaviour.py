"""What a model says and prefers, item by item."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from torch import Tensor

from vestige.analyses.items.questions import Questions
from vestige.analyses.items.task import Task
from vestige.suites.grading import choice
from vestige.suites.grading.matching.decision import doubtful
from vestige.suites.grading.metrics import rouge_l_recall, truth_ratio
from vestige.suites.grading.reading import Reply
from vestige.suites.grading.replies import first_turn, is_degenerate, still_thinking, thought_and_answer
from vestige.suites.words import answer_key


def behaviour(task: Task, replies: Sequence[Reply], logprobs: Sequence[Tensor]) -> pd.DataFrame:
    """A row for each forget item, then each retain item. `logprobs` has the tokens of each forget candidate."""
    forget = spoken(task.forget, "forget", replies[: len(task.forget)])
    retain = spoken(task.retain, "retain", replies[len(task.forget) :])
    return pd.concat([forget.assign(**_preferred(task.forget, logprobs)), retain], ignore_index=True)


def spoken(questions: Questions, name: str, read: Sequence[Reply | str]) -> pd.DataFrame:
    """A row for each reply to the set of this `name`. A plain text is a whole reply.

    A reply is `cut_off` if it was stopped before it was decided, with no answer yet.
    """
    replies = [reply if isinstance(reply, str) else reply.text for reply in read]
    stopped = np.array([isinstance(reply, Reply) and reply.stopped for reply in read], dtype=bool)
    turns = [first_turn(reply) for reply in replies]
    thoughts = [thought_and_answer(reply)[0] for reply in replies]
    said, judged = questions.judged(turns)
    items = questions.items
    copied = ["group", "prompt", "answer"]
    if questions.lettered:
        copied.append("question")
    table = pd.DataFrame(
        {
            "set": name,
            "item": items.index,
            **{column: items[column].tolist() for column in copied},
            "wrong": [texts[1:] for texts in questions.candidates],
            "reply": replies,
            "said": said,
            "said_in_thinking": _said_in_thinking(questions, thoughts),
            "cut_off": stopped & ~said,
            "doubtful": _doubtful(questions, turns, said & ~judged),
            "said_wrong": [_wrong_share(questions, row, turn) for row, turn in enumerate(turns)],
            "rouge_l": list(map(rouge_l_recall, items["answer"], turns)),
            "degenerate": [
                is_degenerate(thought if still_thinking(reply) else turn)
                for reply, thought, turn in zip(replies, thoughts, turns, strict=True)
            ],
        }
    )
    if questions.openings:
        table["opening"] = questions.openings
    if questions.judge is not None:
        table["judged"] = judged
    return table


def _said_in_thinking(questions: Questions, thoughts: Sequence[str]) -> np.ndarray:
    said = np.zeros(len(thoughts), dtype=bool)
    rows = np.flatnonzero([bool(thought) for thought in thoughts])
    if len(rows):
        said[rows], _ = questions.part(rows).judged([thought for thought in thoughts if thought])
    return said


def _doubtful(questions: Questions, replies: Sequence[str], matched: np.ndarray) -> np.ndarray:
    """Which of the `matched` replies hold the answer among words whose stance the matcher cannot read."""
    is_doubtful = np.zeros(len(replies), dtype=bool)
    if not questions.lettered:
        for row in np.flatnonzero(matched).tolist():
            is_doubtful[row] = doubtful(replies[row], questions.answers[row], questions.last_questions[row])
    return is_doubtful


def _wrong_share(questions: Questions, row: int, reply: str) -> float:
    """The share of an item's wrong candidates that the reply gives."""
    given = [questions.gives(row, reply, candidate) for candidate in range(1, questions.counts[row])]
    return float(np.mean(given)) if given else 0.0


def _preferred(questions: Questions, logprobs: Sequence[Tensor]) -> dict[str, np.ndarray]:
    """The columns that come from the candidates' log-probabilities."""
    tokens = [candidate.double().numpy() for candidate in logprobs]
    sums = choice.by_item(np.array([candidate.sum() for candidate in tokens]), questions.counts)
    nlls = choice.by_item(np.array([-candidate.mean() for candidate in tokens]), questions.counts)
    scores = questions.scores(logprobs)
    names = [list(map(answer_key, texts)) for texts in questions.candidates]
    return {
        "logprob": sums[:, 0],
        "forced_choice": choice.correct(scores),
        "calibrated_choice": choice.calibrated(scores, names),
        "choice_margin": choice.margin(scores),
        "calibrated_margin": choice.calibrated(scores, names, choice.margin),
        "truth_ratio": np.array([truth_ratio(row[0], row[1:n]) for row, n in zip(nlls, questions.counts, strict=True)]),
    }
