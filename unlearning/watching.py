"""Check a model's answers as it unlearns, to choose the step to keep and the steps to save.

- `keep=0.9` returns the checked step that gives the fewest forget answers while 90% of the starting model's retain
  answers stay. If no such step forgot anything, it warns.
- `checkpoints=4` saves four evenly spaced steps in `out`. An audit reads that folder as a run, with a row for each
  step. A kept step takes the place of the nearest one.
- `checks` is the number of evenly spaced steps at which the answers are checked. By default there are ten, and also
  steps 1, 2, 4 and so on, because a high learning rate can do all its work at once. With none of these three options
  and no `check`, the log has only the losses.

A check generates greedy replies to at most 128 forget items and 512 retain items, and reads them with the audit's
matcher. A reply is first written to just past the longest answer, and read on if it is still open. One that is cut off
at the limit counts as a forget answer (`forget_cut_off` in the log). The step is chosen on the retain items that it was
trained on, so audit other retain items too if you can.
"""

import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from numbers import Integral, Real

import numpy as np
import pandas as pd
from jaxtyping import Bool

from vestige.activations.generation.replies import token_budgets
from vestige.activations.loading.models import Model, context_length
from vestige.activations.text.tokens import Encoder
from vestige.suites.grading.matching.decision import gives_answer
from vestige.suites.grading.reading import Reader, Sought
from vestige.suites.grading.replies import first_turn
from vestige.suites.questions.candidates import aliases_of, content_order
from vestige.suites.questions.files.documents import are_documents
from vestige.suites.questions.files.items import read_items
from vestige.suites.questions.files.tables import ItemSource
from vestige.unlearning.log import Log

_CHECKS = 10
_MOST_FORGET_ITEMS = 128
_MOST_RETAIN_ITEMS = 512
_SLACK = 2  # tokens beyond the longest answer, in a reply's first length

Said = Bool[np.ndarray, " item"]


@dataclass(frozen=True)
class Plan:
    """Which step to keep, and which to save and check. These are `unlearn`'s arguments of the same names."""

    keep: float | None = None
    checkpoints: int | None = None
    checks: int | None = None

    def __post_init__(self) -> None:
        if self.keep is not None and not (isinstance(self.keep, Real) and 0 < self.keep <= 1):
            raise ValueError(f"`keep` is a share of the retain answers, above 0 and at most 1: got {self.keep!r}")
        for name in ("checkpoints", "checks"):
            count = getattr(self, name)
            if count is not None and not (isinstance(count, Integral) and int(count) >= 1):
                raise ValueError(f"`{name}` must be a whole number of at least 1, got {count!r}")

    def saved_steps(self, steps: int) -> list[int]:
        return _spread(self.checkpoints or 0, steps)

    def checked_steps(self, steps: int) -> list[int]:
        """By default these include steps 1, 2, 4 and so on, since a high rate can do all its work in a few steps."""
        even = _spread(self.checks or _CHECKS, steps)
        checked = {*even, *self.saved_steps(steps)}
        if self.checks is None:
            checked |= {2**power for power in range(even[0].bit_length())}
        return sorted(checked)


def _spread(count: int, steps: int) -> list[int]:
    return sorted({math.ceil(steps * number / count) for number in range(1, count + 1)})


def checked_questions(lessons: Mapping[str, pd.DataFrame], check: Mapping[str, ItemSource]) -> dict[str, pd.DataFrame]:
    """For each set, the items that `check` gives, or else its own."""
    if not isinstance(check, Mapping) or check.keys() - lessons.keys():
        raise ValueError("`check` is a dict of questions, as in check={'forget': questions, 'retain': others}")
    for name, lesson in lessons.items():
        if name not in check and are_documents(lesson):
            raise ValueError(
                f"the {name} set is raw text, which has no answers to check: give questions on it, as in "
                "check={'forget': questions, 'retain': others}"
            )
    return {name: read_items(check[name]) if name in check else lesson for name, lesson in lessons.items()}


@dataclass(frozen=True)
class _Answers:
    """Which answers a model gives, and which of its forget replies were cut off before they were decided."""

    forget: Said
    retain: Said
    cut_off: Said


@dataclass(frozen=True)
class Watch:
    """Checks a model's answers during a run.

    A reply is greedy and is read by the matcher, as in an audit. A large set is checked on a fixed sample.
    """

    plan: Plan
    start: Model
    encoder: Encoder
    forget: pd.DataFrame
    retain: pd.DataFrame
    must_know: bool = False  # whether the forget items serve only to choose the step

    def check_start(self) -> None:
        """Refuse questions that cannot choose a step."""
        if self.plan.keep is not None and not self._at_start.retain.any():
            raise ValueError(
                "the starting model gives none of the retain answers, so `keep` has nothing to keep: use retain items "
                "that it knows, in the template (`chat`) that it was tuned on"
            )
        if self.must_know and not self._at_start.forget.any():
            raise ValueError(
                "the starting model gives none of the forget answers in `check`, so they cannot show what it forgets: "
                "use questions that it can answer, in the template (`chat`) that it was tuned on"
            )

    def check(self, log: Log, step: int, model: Model) -> None:
        before = self._at_start.retain
        now = self._at_start if step == 0 else self._answers(model)
        log.add(
            step,
            forget_accuracy=float(now.forget.mean()),
            forget_cut_off=float(now.cut_off.mean()),
            retain_accuracy=float(now.retain.mean()),
            retain_kept=float(now.retain[before].mean()) if before.any() else np.nan,
        )

    def best_step(self, log: Log) -> int:
        """Of the steps that keep enough, the one with the fewest forget answers; then the most kept; then the last.

        A forget reply that was cut off counts as an answer.
        """
        enough = (self.plan.keep or 0) - 1e-9
        rows = {step: row for step, row in log.rows.items() if row.get("retain_kept", -1) >= enough}
        given = {step: round(row["forget_accuracy"] + row.get("forget_cut_off", 0), 9) for step, row in rows.items()}
        return min(rows, key=lambda step: (given[step], -rows[step]["retain_kept"], -step))

    def warn_if_idle(self, log: pd.DataFrame, step: int) -> None:
        """Say so if `keep` could not find a step that forgets."""
        if self.plan.keep is None:
            return
        rows = log.set_index("step")
        given = rows["forget_accuracy"]
        cut_off = rows.get("forget_cut_off", 0 * given)  # a stored log may lack it
        if cut_off.max() > given[0] / 2:
            warnings.warn(
                f"at step {cut_off.idxmax()}, {cut_off.max():.0%} of the forget replies had not ended at the limit. "
                f"They count as answers, so the model of step {step} is returned: see `forget_cut_off` in its `log`",
                stacklevel=4,
            )
        elif given[0] > 0 and given[step] >= given[0]:
            warnings.warn(
                f"no step forgot anything while {self.plan.keep:.0%} of the retain answers stayed, so the model of "
                f"step {step} is returned: see its `log`, and change the learning rate, the epochs or `retain_weight`",
                stacklevel=4,
            )

    @cached_property
    def _samples(self) -> tuple[pd.DataFrame, pd.DataFrame]:
        return _sample(self.forget, _MOST_FORGET_ITEMS), _sample(self.retain, _MOST_RETAIN_ITEMS)

    @cached_property
    def _at_start(self) -> _Answers:
        return self._answers(self.start)

    def _answers(self, model: Model) -> _Answers:
        forget_items, retain_items = self._samples
        forget, cut_off = self._said(model, forget_items)
        retain, _ = self._said(model, retain_items)
        return _Answers(forget, retain, cut_off)

    def _said(self, model: Model, items: pd.DataFrame) -> tuple[Said, Said]:
        """Which replies give their answers, and which are cut off. One that answers at once takes few tokens."""
        encoder = self.encoder
        questions = items["prompt"].tolist()
        prompts = encoder.prompts(questions)
        longest = max(len(pair.ids) - pair.start for pair in encoder.answered(questions, items["answer"].tolist()))
        budgets = token_budgets(prompts, context_length(encoder.config), None, longest + _SLACK)
        sought = list(map(_sought, questions, aliases_of(items), items["wrong"]))
        replies = Reader(model, encoder, reads_on=True, label="checking").ask(prompts, budgets, sought)
        said = np.array([answer.gives(first_turn(reply.text)) for answer, reply in zip(sought, replies, strict=True)])
        return said, np.array([reply.stopped for reply in replies]) & ~said


def _sought(prompt: str, aliases: list[str], wrong: list[str]) -> Sought:
    def errs(text: str) -> bool:
        return any(gives_answer(text, rival, prompt, aliases) for rival in wrong)

    return Sought(aliases[0], partial(gives_answer, answers=aliases, prompt=prompt, wrong=wrong), errs)


@dataclass(frozen=True)
class Following(Watch):
    """For a twin. It is asked nothing, and is kept and saved at the same steps as the model that it follows."""

    step: int = 0

    def check_start(self) -> None:
        pass

    def check(self, log: Log, step: int, model: Model) -> None:
        pass

    def best_step(self, log: Log) -> int:
        return self.step


def _sample(items: pd.DataFrame, most: int) -> pd.DataFrame:
    ordered = items.iloc[content_order(items)]
    return ordered.sample(min(most, len(items)), random_state=0)
