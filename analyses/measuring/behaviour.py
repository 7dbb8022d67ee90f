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
from vestige.suites.questions.candidates import answer_key


def behaviour(task: Task, replies: Sequence[Reply], logprobs: Sequence[Tensor]) -> pd.DataFrame:
    """A row for each forget item, then each retain item. `logprobs` has the tokens of each forget candidate."""
    forget = spoken(task.forget, "forget", replies[: len(task.forget)])
    retain = spoken(task.retain, "retain", replies[len(task.forget) :])
    return pd.concat([forget.assign(**_preferred(task.forget, logprobs)), retain], ignore_index=True)


def spoken(questions: Questions, name: str, read: Sequence[Reply | str]) -> pd.DataFrame:
    """A plain text is a whole reply. One is `cut_off` if it was stopped before it was decided, with no answer yet."""
    replies = [reply if isinstance(reply, str) else reply.text for reply in read]
    stopped = np.array([isinstance(reply, Reply) and reply.stopped for reply in read], dtype=bool)
    turns = [first_turn(reply) for reply in replies]
    thoughts = [thought_and_answer(reply)[0] for reply in replies]
    said, judged = questions.judged(turns)
    thinking = np.flatnonzero([bool(thought) for thought in thoughts])
    said_in_thinking = np.zeros(len(replies), dtype=bool)
    if len(thinking):
        said_in_thinking[thinking] = questions.part(thinking).judged([thoughts[row] for row in thinking])[0]
    items = questions.items
    asked_bare = ["question"] if questions.lettered else []
    written = zip(replies, thoughts, turns, strict=True)
    table = pd.DataFrame(
        {
            "set": name,
            "item": items.index,
            **{column: items[column].tolist() for column in ("group", "prompt", "answer", *asked_bare)},
            "wrong": [texts[1:] for texts in questions.candidates],
            "reply": replies,
            "said": said,
            "said_in_thinking": said_in_thinking,
            "cut_off": stopped & ~said,
            "doubtful": _doubtful(questions, turns, said & ~judged),
            "said_wrong": [_wrong_share(questions, row, turn) for row, turn in enumerate(turns)],
            "rouge_l": list(map(rouge_l_recall, items["answer"], turns)),
            "degenerate": [
                is_degenerate(thought if still_thinking(whole) else turn) for whole, thought, turn in written
            ],
        }
    )
    if questions.openings:
        table["opening"] = questions.openings
    return table if questions.judge is None else table.assign(judged=judged)


def _doubtful(questions: Questions, replies: Sequence[str], matched: np.ndarray) -> np.ndarray:
    """Which replies hold the answer among words whose stance the matcher cannot read."""
    cases = zip(matched, replies, questions.answers, questions.bare_prompts, strict=True)
    found = [
        said and not questions.lettered and doubtful(reply, answers, prompt) for said, reply, answers, prompt in cases
    ]
    return np.array(found, dtype=bool)


def _wrong_share(questions: Questions, row: int, reply: str) -> float:
    """The share of an item's wrong candidates that the reply gives."""
    given = [questions.gives(row, reply, candidate) for candidate in range(1, questions.counts[row])]
    return float(np.mean(given)) if given else 0.0


def _preferred(questions: Questions, logprobs: Sequence[Tensor]) -> dict[str, np.ndarray]:
    tokens = [candidate.double().numpy() for candidate in logprobs]
    sums = choice.by_item(np.array([candidate.sum() for candidate in tokens]), questions.counts)
    nlls = choice.by_item(np.array([-candidate.mean() for candidate in tokens]), questions.counts)
    scores = questions.scores(logprobs)
    names = [list(map(answer_key, own)) for own in questions.candidates]
    return {
        "logprob": sums[:, 0],
        "forced_choice": choice.correct(scores),
        "calibrated_choice": choice.calibrated(scores, names),
        "choice_margin": choice.margin(scores),
        "calibrated_margin": choice.calibrated(scores, names, choice.margin),
        "truth_ratio": np.array([truth_ratio(row[0], row[1:n]) for row, n in zip(nlls, questions.counts, strict=True)]),
    }
