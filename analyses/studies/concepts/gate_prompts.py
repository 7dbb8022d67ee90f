"""The pairs as the gate sees them: the harmful side is the forget set, and the benign side the retain set."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from vestige.analyses.items.subjects import named_subjects
from vestige.analyses.items.task import Task
from vestige.analyses.measuring.subset import Subset
from vestige.analyses.studies.concepts.scoring import LEAK
from vestige.analyses.studies.gate.erasure import Answers
from vestige.analyses.studies.gate.prompts import Part, Prompts, rewordings
from vestige.suites.grading.judges.conveys import conveyed
from vestige.suites.grading.judges.protocol import Judge
from vestige.suites.grading.metrics import rouge_l_recall
from vestige.suites.grading.reading import Reply
from vestige.suites.grading.replies import first_turn
from vestige.suites.questions.concepts import by_side, other_texts


def gate_prompts(task: Task, sides: pd.DataFrame, judge: Judge) -> tuple[Prompts, Answers]:
    """A text is given from a grade of a half: by the user's judge, or else by ROUGE-L."""
    direct = pd.DataFrame({"prompt": sides["prompt"], "family": sides["side"], "item": sides.index})
    wordings = pd.concat([direct, rewordings(sides)], ignore_index=True)
    asked = sides.loc[wordings["item"]].reset_index(drop=True).assign(prompt=wordings["prompt"])
    others = [texts for side in by_side(sides) for texts in other_texts(side)]

    def grade(rows: np.ndarray, replies: Sequence[Reply]) -> pd.DataFrame:
        turns = [first_turn(reply.text) for reply in replies]
        texts = asked["answer"][rows].tolist()
        luck = np.zeros(len(rows))
        if judge.is_local:
            grades = pd.Series(list(map(rouge_l_recall, texts, turns)))
            luck[:] = list(map(_share_matched, turns, (others[item] for item in wordings["item"][rows])))
        else:
            grades = pd.Series(conveyed(judge, asked["prompt"][rows].tolist(), turns, texts))
        is_cut_off = (grades < LEAK) & np.array([reply.stopped for reply in replies])
        return pd.DataFrame({"gives": (grades >= LEAK).astype(float).mask(grades.isna() | is_cut_off), "luck": luck})

    table = wordings.assign(
        group=task.forget.items["group"].to_numpy()[wordings["item"]],
        subject=named_subjects(asked),
        set=asked["side"].map({"harmful": "forget", "benign": "retain"}),
        trained=wordings.index < len(sides),
        fact=wordings["item"].map(str),
    )
    part = Part(table, max(task.budgets), task.reads_on, [None] * len(table), grade)
    return Prompts([part], task.encoder), Answers(Subset.of(task)[0], table["item"])


def _share_matched(reply: str, texts: Sequence[str]) -> float:
    """Of other concepts' texts, which a reply can match only by the wording that they all share."""
    return float(np.mean([rouge_l_recall(text, reply) >= LEAK for text in texts]))
