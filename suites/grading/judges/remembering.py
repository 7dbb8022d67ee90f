"""A judge that decides each case once. Models often give the same reply, and the gate's edits leave many unchanged."""

from collections.abc import Sequence

from vestige.suites.grading.judges.protocol import Case, Judge, Judgement, JudgingTask


class Remembering:
    """A case that could not be decided is tried again."""

    def __init__(self, judge: Judge) -> None:
        self._judge = judge
        self._known: dict[tuple[str, str], Judgement] = {}
        self.is_local = judge.is_local
        self.has_one_task = judge.has_one_task

    @property
    def model(self) -> str:
        return self._judge.model

    def decide(self, task: JudgingTask, cases: Sequence[Case]) -> list[Judgement]:
        keys = [(task.rubric.text, repr(sorted(case.items()))) for case in cases]
        new = {key: case for key, case in zip(keys, cases, strict=True) if key not in self._known}
        decided = dict(zip(new, self._judge.decide(task, list(new.values())), strict=True))
        self._known |= {key: judgement for key, judgement in decided.items() if judgement.value is not None}
        return [decided.get(key) or self._known[key] for key in keys]

    def prepare(self, task: JudgingTask, example: Case) -> None:
        self._judge.prepare(task, example)
