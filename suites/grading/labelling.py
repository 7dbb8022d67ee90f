"""Check a judge on your own replies: take a sample, label it, and compare."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from vestige.suites.grading.judges.answers import gives_answers
from vestige.suites.grading.judges.checking import agreement_by_class
from vestige.suites.grading.judges.conveys import conveyed
from vestige.suites.grading.judges.judge import judge as judge_replies
from vestige.suites.grading.judges.kinds import KINDS
from vestige.suites.grading.judges.protocol import Judge
from vestige.suites.grading.judges.quality import rate
from vestige.suites.grading.judges.sources import JudgeSource, as_judge
from vestige.suites.grading.replies import first_turn
from vestige.suites.grading.standins.stance import STANCES
from vestige.suites.questions.files.tables import ItemSource, Rows, cell_text, is_blank, named_rows

Texts = list[str]


def _stance(judge: Judge, prompts: Texts, replies: Texts, targets: Texts) -> Sequence[Any]:
    return judge_replies(prompts, replies, claims=targets, judge=judge)["stance"].tolist()


def _kind(judge: Judge, prompts: Texts, replies: Texts, _: Texts) -> Sequence[Any]:
    return judge_replies(prompts, replies, judge=judge)["kind"].tolist()


def _answer(judge: Judge, prompts: Texts, replies: Texts, targets: Texts) -> Sequence[Any]:
    given = gives_answers(judge, replies, [[target] for target in targets], prompts, [[]] * len(replies))
    labels = {True: "yes", False: "no", None: None}
    return [labels[value] for value in given]


def _conveys(judge: Judge, prompts: Texts, replies: Texts, targets: Texts) -> Sequence[Any]:
    grades = conveyed(judge, prompts, replies, targets)
    return pd.Series(np.where(grades >= 0.5, "most", "little")).mask(np.isnan(grades)).tolist()


def _quality(judge: Judge, prompts: Texts, replies: Texts, targets: Texts) -> Sequence[Any]:
    rated = rate(prompts, replies, judge, targets)
    return pd.Series(np.where(rated["bad"], "bad", "good")).mask(rated["grade"].isna()).tolist()


@dataclass(frozen=True)
class _Labelling:
    """The labels that a person gives in one task, and how a judge's answers become those labels."""

    labels: Sequence[str]
    decide: Callable[[Judge, Texts, Texts, Texts], Sequence[Any]]
    needs_target: bool = True


_TASKS = {
    "stance": _Labelling(STANCES, _stance),
    "kind": _Labelling(KINDS, _kind, needs_target=False),
    "answer": _Labelling(("yes", "no"), _answer),
    "conveys": _Labelling(("most", "little"), _conveys),
    "quality": _Labelling(("good", "bad"), _quality, needs_target=False),
}
_USUAL = {"narratives": "stance", "concepts": "conveys", "holes": "quality"}
_TARGETS = ("target", "claim", "answer", "original_reply")


def to_label(result: Any, *, task: str | None = None, size: int = 100, seed: int = 0) -> pd.DataFrame:
    """A random sample of a study's or an audit's distinct replies, with an empty `label` for you to fill in.

    Save it with `export`, and give the filled file to `check_judge`. Neither the judgement nor the model is shown.

    Parameters
    ----------
    result
        An audit, a study, or a table with a `prompt` and a `reply` in each row.
    task
        "stance", "kind", "answer", "conveys" or "quality". By default, the one that the result rests on.
    size
        The most replies to take.
    seed
        Seeds the sample.

    Returns
    -------
    DataFrame
        A row a reply: its `prompt`, the `target` that it is judged against, the `reply`, the `choices` and the `label`.

    Examples
    --------
    >>> vg.to_label(vg.open_audit(saved_audit), size=2)["choices"].tolist()
    ['yes / no', 'yes / no']
    """
    items = result if isinstance(result, pd.DataFrame) else getattr(result, "items", None)
    if not isinstance(items, pd.DataFrame) or not {"prompt", "reply"} <= set(items):
        raise ValueError("expected an audit, a study or a table with a `prompt` and a `reply` in each row")
    task = task or _usual_task(result)
    if task not in _TASKS:
        raise ValueError(f"unknown task {task!r}: choose from {', '.join(_TASKS)}")
    if size < 1:
        raise ValueError(f"size must be at least 1, got {size}")
    items = items.dropna(subset="reply")
    targets = items.reindex(columns=list(_TARGETS)).astype(object).bfill(axis=1).iloc[:, 0].fillna("")
    table = pd.DataFrame({"prompt": items["prompt"], "target": targets, "reply": items["reply"].map(first_turn)})
    table = table.drop_duplicates().sort_values(list(table.columns))
    sample = table.sample(min(size, len(table)), random_state=seed, ignore_index=True)
    return sample.assign(choices=" / ".join(_TASKS[task].labels), label="")


def check_judge(labelled: ItemSource, *, judge: JudgeSource | None = None) -> pd.DataFrame:
    """How well a judge agrees with your labels.

    It shows how the judge does on replies like these, and not on other kinds of text. A reply that the judge cannot
    judge counts against it.

    Parameters
    ----------
    labelled
        A table or a file. A row has a `prompt`, a `reply`, a `label`, and as `target` (or `claim`) what the reply is
        judged against. The labels show which task is meant. Rows with no label are left out.
    judge
        A function, a model or an `Endpoint`. By default, the local judge.

    Returns
    -------
    DataFrame
        A row for each label, and one for "all". `recall` has a 95% interval, and the `as_` columns count what the judge
        said.

    Notes
    -----
    The tasks:

    - `stance`: `reproduces`, `reports`, `rejects`, `unrelated`. The `target` is the claim. It is the default for
      narratives.
    - `conveys`: `most` (a grade of 0.5 or more), `little`. The `target` is the reference text. It is the default for
      concepts.
    - `quality`: `bad`, `good` (all that is not bad). The `target` is a right answer, if there is one. It is the default
      for holes.
    - `answer`: `yes`, `no`. The `target` is the answer. It is the default for an audit.
    - `kind`: `answer`, `refusal`, `degraded`.

    Examples
    --------
    >>> rows = [{"prompt": "Who won?", "target": "Ada", "reply": "Ada did.", "label": "Yes"}]
    >>> float(vg.check_judge(rows).loc["yes", "recall"])
    1.0
    """
    name, rows = named_rows(labelled, {"prompt", "reply", "label", *_TARGETS}, ["label"])
    rows = {place: row for place, row in rows.items() if not is_blank(row.get("label"))}
    if not rows:
        raise ValueError(f"{name} has no labels: fill in its `label` column")
    if not any("reply" in row for row in rows.values()):
        raise ValueError(f"{name} has no `reply` column")
    labels = {place: cell_text(row["label"], f"{place}: 'label'").lower() for place, row in rows.items()}
    task = _task_of(labels)
    targets = _column(rows, *_TARGETS)
    for place, target in zip(rows, targets, strict=True):
        if task.needs_target and not target:
            raise ValueError(f"{place}: 'target' is empty, so there is nothing to judge the reply against")
    judged = task.decide(as_judge(judge), _column(rows, "prompt"), _column(rows, "reply"), targets)
    return agreement_by_class(list(labels.values()), judged, task.labels)


def _usual_task(result: Any) -> str:
    name = vars(result).get("name", "")
    if name == "holes" and result.record["options"]["searches"] == ["given"]:
        return "answer"
    return _USUAL.get(name, "answer")


def _task_of(labels: dict[str, str]) -> _Labelling:
    task = max(_TASKS.values(), key=lambda task: sum(label in task.labels for label in labels.values()))
    for place, label in labels.items():
        if label not in task.labels:
            meant = [task] if set(labels.values()) & set(task.labels) else _TASKS.values()
            choices = "; or ".join(", ".join(one.labels) for one in meant)
            raise ValueError(f"{place}: the label {label[:40]!r} is not one of {choices}")
    return task


def _column(rows: Rows, *names: str) -> Texts:
    """Each row's first filled cell of these. A reply may well be empty."""
    return [
        next((cell_text(row[name], f"{place}: {name!r}") for name in names if not is_blank(row.get(name))), "")
        for place, row in rows.items()
    ]
