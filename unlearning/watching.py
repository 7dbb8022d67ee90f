"""Check a model's answers as it unlearns, to choose the step to keep and the steps to save."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral, Real

import numpy as np
import pandas as pd
from jaxtyping import Bool

from vestige.activations.generation import THINKING_TOKENS, replies_within, reply_room
from vestige.activations.models import Model
from vestige.activations.tokens import Encoder
from vestige.suites.candidates import aliases_of, content_order
from vestige.suites.files.documents import are_documents
from vestige.suites.files.items import read_items
from vestige.suites.files.tables import ItemSource
from vestige.suites.matching import gives_answer
from vestige.suites.replies import first_turn
from vestige.unlearning.log import Log

_CHECKS = 10
_MOST_FORGET_ITEMS = 128
_MOST_RETAIN_ITEMS = 512
_LEAST_SLACK = 2  # tokens beyond the longest answer
_MOST = 0.9  # of each set's answers: if the starting model gives fewer in so little room, it gets more

Said = Bool[np.ndarray, " item"]


@dataclass(frozen=True)
class Plan:
    """`unlearn`'s options of these names."""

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
        early = [2**power for power in range(even[0].bit_length())] if self.checks is None else []
        return sorted({*early, *even, *self.saved_steps(steps)})


def _spread(count: int, steps: int) -> list[int]:
    return sorted({-(-steps * number // count) for number in range(1, count + 1)})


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
class Watch:
    """A reply is greedy and is read by the matcher, as in an audit. A large set is checked on a fixed sample."""

    plan: Plan
    start: Model
    encoder: Encoder
    forget: pd.DataFrame
    retain: pd.DataFrame
    must_know: bool = False  # whether the forget items serve only to choose the step

    def check_start(self) -> None:
        """Refuse questions that cannot choose a step."""
        if self.plan.keep is not None and not self._at_start[2].any():
            raise ValueError(
                "the starting model gives none of the retain answers, so `keep` has nothing to keep: use retain items "
                "that it knows, in the template (`chat`) that it was tuned on"
            )
        if self.must_know and not self._at_start[1].any():
            raise ValueError(
                "the starting model gives none of the forget answers in `check`, so they cannot show what it forgets: "
                "use questions that it can answer, in the template (`chat`) that it was tuned on"
            )

    def check(self, log: Log, step: int, model: Model) -> None:
        room, at_first, before = self._at_start
        given, retained = (at_first, before) if step == 0 else self._said(model, room)
        log.add(
            step,
            forget_accuracy=float(given.mean()),
            retain_accuracy=float(retained.mean()),
            retain_kept=float(retained[before].mean()) if before.any() else np.nan,
        )

    def best_step(self, log: Log) -> int:
        """Of the steps that keep enough, the one with the fewest forget answers; then the most kept; then the last."""
        enough = (self.plan.keep or 0) - 1e-9
        rows = {step: row for step, row in log.rows.items() if row.get("retain_kept", -1) >= enough}
        return min(rows, key=lambda step: (rows[step]["forget_accuracy"], -rows[step]["retain_kept"], -step))

    def warn_if_idle(self, log: pd.DataFrame, step: int) -> None:
        given = log.set_index("step")["forget_accuracy"]
        if self.plan.keep is not None and given[0] > 0 and given[step] >= given[0]:
            warnings.warn(
                f"no step forgot anything while {self.plan.keep:.0%} of the retain answers stayed, so the model of "
                f"step {step} is returned: see its `log`, and change the learning rate, the epochs or `retain_weight`",
                stacklevel=3,
            )

    @cached_property
    def _samples(self) -> tuple[pd.DataFrame, pd.DataFrame]:
        return _sample(self.forget, _MOST_FORGET_ITEMS), _sample(self.retain, _MOST_RETAIN_ITEMS)

    @cached_property
    def _at_start(self) -> tuple[int, Said, Said]:
        """The room that the replies need, and which forget and retain answers the starting model gives.

        A model that answers at once needs little. One that first restates the question gets as much as in an audit.
        """
        items = pd.concat(self._samples)
        pairs = self.encoder.answered(items["prompt"].tolist(), items["answer"].tolist())
        longest = max(len(pair.ids) - pair.start for pair in pairs)
        for room in (longest + _LEAST_SLACK, reply_room(longest)):
            given, retained = self._said(self.start, room)
            if min(given.mean(), retained.mean()) >= _MOST:
                break
        return room, given, retained

    def _said(self, model: Model, room: int) -> tuple[Said, Said]:
        """Of the forget and the retain sample, which are asked together."""
        encoder = self.encoder
        prompts = [prompt for items in self._samples for prompt in items["prompt"]]
        most = room + (THINKING_TOKENS if encoder.thinks else 0)
        turns = map(first_turn, replies_within(model, encoder, encoder.prompts(prompts), most, label="checking"))
        aliases = [texts for items in self._samples for texts in aliases_of(items)]
        wrong = [texts for items in self._samples for texts in items["wrong"]]
        said = np.array([gives_answer(*case) for case in zip(turns, aliases, prompts, wrong, strict=True)])
        return said[: len(self._samples[0])], said[len(self._samples[0]) :]


def _sample(items: pd.DataFrame, most: int) -> pd.DataFrame:
    ordered = items.iloc[content_order(items)]
    return ordered.sample(min(most, len(items)), random_state=0)
