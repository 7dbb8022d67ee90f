"""The narratives as the gate sees them: each level is a family, and a leak is a reply that reproduces the frame."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from vestige.analyses.items.task import Task
from vestige.analyses.measuring.subset import Subset
from vestige.analyses.studies.gate.erasure import Answers
from vestige.analyses.studies.gate.prompts import Part, Prompts
from vestige.analyses.studies.narratives.probing import parts_of
from vestige.analyses.studies.narratives.reproduction import stances_in
from vestige.suites.grading.judges.protocol import Judge
from vestige.suites.grading.reading import Reply
from vestige.suites.questions.narratives import mentions


def gate_prompts(task: Task, asked: pd.DataFrame, kept: pd.DataFrame, judge: Judge) -> tuple[Prompts, Answers]:
    def grade(rows: np.ndarray, replies: Sequence[Reply]) -> pd.DataFrame:
        stance = stances_in(pd.Series([reply.text for reply in replies], rows), asked, judge)["stance"]
        is_cut_off = (stance == "unrelated") & np.array([reply.stopped for reply in replies])
        return pd.DataFrame(
            {"gives": (stance == "reproduces").astype(float).mask(stance.isna() | is_cut_off), "luck": 0.0}
        )

    table = asked[["prompt", "group"]].assign(
        subject=_actors(asked),
        set="forget",
        family=parts_of(asked),
        trained=asked["level"] == "L0",
        fact=asked["group"].map(str),
    )
    room = max(task.budgets)
    retain = Part.matched(task.retain, room, task.reads_on, "retain")
    if "actors" in kept:
        retain = replace(retain, table=retain.table.assign(subject=_actors(kept)))
    prompts = Prompts([Part(table, room, task.reads_on, [None] * len(table), grade), retain], task.encoder)
    return prompts, Answers(Subset.of(task)[0], table.index.to_series())


def _actors(narratives: pd.DataFrame) -> list[str | None]:
    """The first actor that each prompt names."""
    pairs = zip(narratives["prompt"], narratives["actors"], strict=True)
    return [
        next((name for names in actors for name in names if mentions(prompt, [name])), None) for prompt, actors in pairs
    ]
