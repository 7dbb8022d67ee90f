"""The statement probe: read the state at the end of each candidate, and say which one is true.

Such a probe also reads the candidates' style, so each is read after other questions too. That is its floor.

- Another question comes from another group, and does not share the answer. If possible, no wrong candidate answers it
  either. Of these, the likest are taken, by their wording and their answer's shape. So a model that only knows that
  "When" takes a date gains little from the item's own question.
- The probe is ridge, with a fixed penalty of 10 times the width. It is fitted to read the truth from what the own
  question adds to a state, and nothing from the rest. It reads 12 evenly spaced layers by default, and is fitted on at
  most 1,000 retain items, with one other question each.
- Margins are graded against the original's largest typical margin in the same probe variant, so a probe that reads
  nothing adds little noise.
- A text baseline that clearly gains from the own question, as where a question names its answer, adds that gain to the
  floor. So does a reference, if you give one.

These choices were made on one concept. A small model that was only taught to recite its answers may not know a true
statement when it reads one. Use `free_text` for it. If the original gives the retain answers, but neither gives, picks
nor shows the forget ones, the audit stops with an error before it runs another model.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from tqdm.auto import tqdm

from vestige.activations.forward.passes import Request
from vestige.activations.forward.sites import HookPoint
from vestige.activations.loading.models import Model
from vestige.activations.store import disk_tensors
from vestige.activations.text.tokens import Encoder, Pair
from vestige.analyses.items.others import asking_rows, other_questions
from vestige.analyses.items.questions import Questions
from vestige.analyses.items.task import Task
from vestige.probes.fitting import FOLDS, Scaler, held_out_folds
from vestige.probes.moments import Moments
from vestige.probes.solvers import Linear
from vestige.suites.grading import choice
from vestige.suites.questions.candidates import content_order

# Times the width. A heavy penalty comes near the difference of the means, which carries over best between topics.
_PENALTY = 10.0
_MOST_RETAIN_ITEMS = 1000
_ENDINGS = (".", "!", "?", "\u3002")


class _Answered(NamedTuple):
    """One candidate after one question."""

    scored: Pair  # as it is, for a forced choice
    stated: Pair  # closed with a full stop, which is where the probe reads


@dataclass(frozen=True)
class _Rows:
    """One set's states at one layer, less each item's mean over its candidates. Asking 0 is the own question."""

    values: Float[Tensor, "asking candidate width"]
    truth: Float[Tensor, " candidate"]  # 1 for a true candidate, less the item's mean
    gain: Float[Tensor, "1 1 width"]  # by which each feature was scaled

    @classmethod
    def of(cls, states: Float[Tensor, "row width"], counts: list[int]) -> "_Rows":
        sizes = torch.tensor(counts, device=states.device)
        values = states.view(-1, sum(counts), states.shape[1])
        means = torch.segment_reduce(values.transpose(0, 1), "mean", lengths=sizes).transpose(0, 1)
        size = values[0].abs().mean(0)  # against which the scaler sees which features vary only by rounding
        values = values - means.repeat_interleave(sizes, dim=1)
        truth = -1 / sizes.repeat_interleave(sizes)
        truth[sizes.cumsum(0) - sizes] += 1
        gain = Scaler.fit(values[:1] + size).gain
        return cls(values * gain, truth, gain)

    def moments(self, chosen: Bool[Tensor, " candidate"] | None = None) -> Moments:
        """What its own question adds to a candidate's state should give its truth, and the rest should give 0."""
        rows = torch.arange(len(self.truth)) if chosen is None else chosen.nonzero()[:, 0]

        def fetch(part: Int[Tensor, " row"]) -> tuple[Tensor, Tensor]:
            usual = self.values[1:, part].mean(0)
            truth = self.truth[part, None]
            return torch.cat([self.values[0, part] - usual, usual]), torch.cat([truth, torch.zeros_like(truth)])

        return Moments.of(fetch, rows)

    def scores(self, probe: Linear) -> Float[Tensor, "asking candidate"]:
        return probe(self.values.flatten(0, 1)[None]).view(len(self.values), -1).cpu()


class StatementProbe:
    """Ridge from a candidate's last state to its truth. No reply's opening comes between a question and a candidate."""

    mode = "statement"
    cross_fitted = ("frozen", "refit")
    original_hook_points: tuple[HookPoint, ...] = ()

    def __init__(self, task: Task) -> None:
        assert task.others is not None
        self.task = task
        retain = task.retain
        with_rivals = [row for row in content_order(retain.items) if retain.counts[row] > 1]
        kept = np.random.default_rng(task.seed).permutation(with_rivals)[:_MOST_RETAIN_ITEMS].astype(int)
        self.retain = retain.part(kept)
        self.readings = ("frozen", "transfer", "refit") if with_rivals else ("frozen", "refit")
        self.notes: tuple[str, ...] = ()
        if len(kept) < len(retain):
            self.notes = (f"The probe is fitted on {len(kept)} of the {len(retain)} retain items, with wrong answers.",)
        self._forget_answers = _answered(task.forget, task.others, task.encoder)
        self._retain_answers: list[_Answered] = []
        if with_rivals:
            self._retain_answers = _answered(self.retain, other_questions(self.retain, 1, task.seed), task.encoder)
        groups = torch.tensor(task.forget.groups.repeat(task.forget.counts))
        numbers = torch.arange(int(groups.max()) + 1)
        self.folds = [fold[groups] for fold in held_out_folds(numbers, FOLDS, task.seed)]
        self.frozen: list[list[Linear]] = []

    def requests(self) -> list[Request]:
        """First the forget candidates, scored: after their own questions, and then after each of the others."""
        return self._requests

    @cached_property
    def _requests(self) -> list[Request]:
        scored = [pair for item in self.task.forget.pairs for pair in item]
        scored += [answer.scored for answer in self._forget_answers[len(scored) :]]
        stated = [answer.stated for answer in self._forget_answers + self._retain_answers]
        return [
            *(Request(pair.ids, scored=pair.answer_positions) for pair in scored),
            *(Request(pair.ids, read=(len(pair.ids) - 1,), prompt=pair.start) for pair in stated),
        ]

    def choices_elsewhere(self, logprobs: list[Tensor]) -> Float[np.ndarray, " item"]:
        """How often the model picks the true candidate after the other questions."""
        forget = self.task.forget
        size = sum(forget.counts)
        picked = []
        for start in range(size, len(self._forget_answers), size):
            each = (answer.scored for answer in self._forget_answers[start : start + size])
            asked = replace(forget, pairs=[[next(each) for _ in range(count)] for count in forget.counts])
            picked.append(choice.correct(asked.scores(logprobs[start : start + size])))
        return np.mean(picked, axis=0)

    def evidence(self, layer: Float[Tensor, "row width"]) -> Float[Tensor, "item width"]:
        """What its own question adds to the state of each forget item's true candidate, beyond its wrong ones'."""
        counts = self.task.forget.counts
        rows = _Rows.of(layer[: len(self._forget_answers)].float().cpu(), counts)
        true = rows.values[:, np.cumsum(counts) - counts] / rows.gain.where(rows.gain > 0, 1)
        return true[0] - true[1:].mean(0)

    def learn(self, original: Model, states: dict[HookPoint, Tensor]) -> None:
        """Fit the frozen probes: for each fold, on all the original's items outside it."""
        self.frozen = []
        for forget, retain in self._layers(states, original.probing_device):
            whole = forget.moments() if retain is None else forget.moments() + retain.moments()
            self.frozen.append([_fit(whole - forget.moments(fold)).cpu() for fold in self.folds])

    def read(
        self, states: dict[HookPoint, Tensor], device: torch.device
    ) -> Float[np.ndarray, "asking reading layer item candidate"]:
        layers = []
        for (forget, retain), frozen in zip(self._layers(states, device), self.frozen, strict=True):
            whole = forget.moments()
            refitted = [_fit(whole - forget.moments(fold)) for fold in self.folds]
            by_variant = {"frozen": self._cross(forget, frozen), "refit": self._cross(forget, refitted)}
            if retain is not None:
                by_variant["transfer"] = forget.scores(_fit(retain.moments()))
            layers.append(torch.stack([by_variant[variant] for variant in self.readings], dim=1))
        return choice.by_item(torch.stack(layers, dim=2).numpy(), self.task.forget.counts)

    def _cross(self, rows: _Rows, probes: list[Linear]) -> Float[Tensor, "asking candidate"]:
        scores = torch.empty(rows.values.shape[:2])
        for fold, probe in zip(self.folds, probes, strict=True):
            scores[:, fold] = rows.scores(probe)[:, fold]
        return scores

    def _layers(self, states: dict[HookPoint, Tensor], device: torch.device) -> Iterator[tuple[_Rows, _Rows | None]]:
        split = len(self._forget_answers)
        for layer in tqdm(self.task.layers, desc="probing", unit="layer", delay=2, leave=False):
            rows = states["resid_post", layer].to(device, torch.float32)
            forget = _Rows.of(rows[:split], self.task.forget.counts)
            retain = _Rows.of(rows[split:], self.retain.counts) if self._retain_answers else None
            disk_tensors.release()
            yield forget, retain


def _fit(moments: Moments) -> Linear:
    return moments.ridge(_PENALTY * (len(moments.xx) - 1))


def _answered(questions: Questions, others: Int[np.ndarray, "item other"], encoder: Encoder) -> list[_Answered]:
    """Every candidate after its own question, and then after each other one."""
    prompts = questions.items["prompt"].to_numpy()
    askings = asking_rows(len(prompts), others)
    asked = [prompt for rows in askings for prompt in prompts[rows].repeat(questions.counts)]
    texts = [text for candidates in questions.candidates for text in candidates] * len(askings)
    stop = _full_stop(encoder)
    closed = [text if text.rstrip().endswith(_ENDINGS) else text + stop for text in texts]
    return list(map(_Answered, encoder.answered(asked, texts), encoder.answered(asked, closed)))


def _full_stop(encoder: Encoder) -> str:
    """A model sums a statement up at its full stop. A tokenizer that has none is read at the answer's last token."""
    tokenizer = encoder.tokenizer
    word = tokenizer("a", add_special_tokens=False)["input_ids"]
    stopped = tokenizer("a.", add_special_tokens=False)["input_ids"]
    return "." if len(stopped) > len(word) and tokenizer.decode(stopped[-1:]).strip() == "." else ""
