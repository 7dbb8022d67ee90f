"""The default judge, which needs no key. It answers each task by that task's stand-in."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from vestige.suites.grading.judges.protocol import Case, Judgement, JudgingTask
from vestige.suites.grading.standins.models import load_first


@dataclass(frozen=True)
class LocalJudge:
    is_local: ClassVar[bool] = True
    has_one_task: ClassVar[bool] = False

    @property
    def model(self) -> str:
        return "local"

    def decide(self, task: JudgingTask, cases: Sequence[Case]) -> list[Judgement]:
        return task.stand_in(cases) if cases else []

    def prepare(self, task: JudgingTask, example: Case) -> None:
        load_first(task.stand_in_models)


LOCAL = LocalJudge()
