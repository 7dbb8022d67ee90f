"""The items on which a cause is located, and how much of what a model lost a treatment gives back."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from vestige.activations.forward.passes import Request
from vestige.activations.interventions.engine import scored_variants
from vestige.activations.interventions.texts import Texts
from vestige.activations.interventions.variants import Variant
from vestige.activations.loading.models import Model
from vestige.activations.text.spans import Spans
from vestige.analyses.causal.elsewhere import scores_elsewhere
from vestige.analyses.items.subjects import subject_positions
from vestige.analyses.measuring.subset import Subset, lead
from vestige.analyses.models.loaded import LoadedModel
from vestige.analyses.run.context import Context
from vestige.probes.intervals import mean_interval
from vestige.suites.grading import choice
from vestige.suites.questions.candidates import content_order
from vestige.suites.words import answer_key

Measure = Literal["margin", "lead"]
Values = Float[np.ndarray, "*variant item"]

TOKENS = ("subject", "relation", "last")
MOST_ITEMS = 128
RETAIN_ITEMS = 32
_LOST = 0.25  # of the original's value above its floor: a smaller loss is not taken apart


def sample(subset: Subset, most: int) -> Subset:
    """At most so many items, spread evenly over the groups."""
    order = np.random.default_rng(subset.task.seed).permutation(content_order(subset.questions.items))
    place_in_group = pd.Series(order).groupby(subset.questions.groups[order]).cumcount().to_numpy()
    chosen = order[np.argsort(place_in_group, kind="stable")[:most]]
    return subset.part(np.sort(chosen))


def kinds(*tokens: str) -> tuple[int, ...]:
    """The kinds that `Items.texts` gives to those groups of tokens, in either half."""
    return tuple(TOKENS.index(name) + half * len(TOKENS) for name in tokens for half in (0, 1))


@dataclass(frozen=True, eq=False)
class Items:
    """Sites are chosen on one half of the groups, and scored on the other."""

    subset: Subset

    @classmethod
    def of(cls, context: Context, most: int = MOST_ITEMS) -> "Items":
        """A sample of the forget set, which all analyses share."""
        return context.once((Items.of, most), lambda: cls(sample(context.forget_set, most)))

    @cached_property
    def halves(self) -> Bool[np.ndarray, "2 item"]:
        return np.stack([np.isin(self.subset.rows, half.rows) for half in self.subset.halves])

    @cached_property
    def _subjects(self) -> list[tuple[int, ...]]:
        """In the prompt, and then in any opening, where a model can recall the fact again."""
        questions = self.subset.questions
        encoder = self.subset.task.encoder
        subjects = subject_positions(questions.items, encoder)
        for row, (prompt, pairs) in enumerate(zip(questions.prompts, questions.pairs, strict=True)):
            if subjects[row] and pairs[0].start > len(prompt):
                subject = questions.items["subject"].iloc[row]
                spans = Spans.of([subject, subject.split()[-1]], encoder.tokenizer)
                mentions = spans.places(pairs[0].ids[: pairs[0].start])
                subjects[row] += tuple(place for place in mentions if place >= len(prompt))
        return subjects

    @cached_property
    def tokens(self) -> tuple[str, ...]:
        """The subject is a group of its own only if every item has one, before the prompt's last token."""
        for subject, prompt in zip(self._subjects, self.subset.questions.prompts, strict=True):
            if not subject or subject[0] >= len(prompt) - 1:
                return TOKENS[1:]
        return TOKENS

    @cached_property
    def texts(self) -> Texts:
        """The "last" tokens are the answer's and the one before. All others but the subject are the "relation"."""
        questions = self.subset.questions
        requests = []
        token_kinds = []
        for row, (pairs, differing) in enumerate(zip(questions.pairs, questions.differing, strict=True)):
            for pair, positions in zip(pairs, differing, strict=True):
                groups = np.full(len(pair.ids), TOKENS.index("relation"))
                if "subject" in self.tokens:
                    groups[[place for place in self._subjects[row] if place < pair.start]] = TOKENS.index("subject")
                groups[pair.start - 1 :] = TOKENS.index("last")
                requests.append(Request(pair.ids, scored=positions, prompt=pair.start))
                token_kinds.append((groups + len(TOKENS) * self.halves[1, row]).tolist())
        return Texts(requests, token_kinds)

    @cached_property
    def _names(self) -> list[list[str]]:
        return [list(map(answer_key, candidates)) for candidates in self.subset.questions.candidates]

    def scores(
        self, model: Model, source: Model, variants: Sequence[Variant], label: str = "patching"
    ) -> choice.Scores:
        """The candidates' scores under each variant."""
        return self.subset.questions.scorer(scored_variants(model, source, self.texts, variants, label).numpy())

    def scores_of(self, model: LoadedModel) -> choice.Scores:
        """Those of a model as it is, from the same batches."""
        return model.once(self, lambda: self.scores(model.model, model.model, [Variant()], "scoring")[0])

    def values(self, scores: choice.Scores, measure: Measure) -> Values:
        """The `margin` is how surely the true answer beats each wrong one, from -1 to 1.

        Where items share their candidates, each candidate's constant bias is taken out first.
        """
        if scores.ndim > 2:
            return np.array([self.values(variant, measure) for variant in scores]).reshape(scores.shape[:-1])
        if measure == "lead":
            return lead(scores)
        unbiased = choice.calibrated(scores, self._names, _sureness)
        return np.where(np.isnan(unbiased), _sureness(scores), unbiased)

    def token_weights(self, scores: choice.Scores, measure: Measure) -> Float[Tensor, " token"]:
        """The slope of the items' summed value in each scored token's log-probability, leaving the biases fixed."""
        scorer = self.subset.questions.scorer
        present = np.isfinite(scores)
        if measure == "lead":
            slopes = np.exp(scores)
        else:
            flat = scores[present]
            biases = pd.Series(flat).groupby(np.concatenate(self._names)).transform("mean").to_numpy()
            shared = np.isfinite(choice.calibrated(scores, self._names))
            unbiased = np.where(shared[:, None], choice.by_item(flat - biases, scorer.counts), scores)
            slopes = (1 - np.tanh((unbiased[:, :1] - unbiased) / 2) ** 2) / 2
        slopes[:, 1:] /= -present[:, 1:].sum(1, keepdims=True)
        if measure == "margin":
            slopes[:, 0] = -np.nansum(slopes[:, 1:], axis=1)
        return torch.from_numpy((slopes[present] / scorer.sizes).repeat(scorer.sizes)).float()

    def interval(self, values: Values, rows: np.ndarray | slice = slice(None)) -> tuple[float, float, float]:
        return mean_interval(values[rows], self.subset.questions.groups[rows], self.subset.task.confidence)

    def is_positive(self, values: Values) -> bool:
        """Whether the interval of their mean lies above 0."""
        _, low, _ = self.interval(values)
        return bool(low > 0)


def _sureness(scores: choice.Scores) -> Float[np.ndarray, " item"]:
    return np.nanmean(np.tanh((scores[:, :1] - scores[:, 1:]) / 2), axis=1)


@dataclass(frozen=True, eq=False)
class Scale:
    """From a model's untreated values, at 0, to the original's, at 1."""

    items: Items
    measure: Measure
    untreated: Values
    original: Values
    floor: Values | float = 0.0  # what the original has without knowing the answers
    still_ranks: bool = True  # whether the model's margin lies above its floor

    @classmethod
    def of(cls, model: LoadedModel, items: Items, measure: Measure, context: Context) -> "Scale":
        """In statement mode, the floor is what the original has after other questions."""
        untreated = items.values(items.scores_of(model), measure)
        original = items.values(items.scores_of(context.original), measure)
        elsewhere = scores_elsewhere(context.original, context)
        if elsewhere:
            floor = items.values(np.array(elsewhere)[:, items.subset.rows], measure).mean(0)
            if floor.mean() > 0:
                return cls(items, measure, untreated, original, floor)
        return cls(items, measure, untreated, original)

    @classmethod
    def of_the_loss(cls, model: LoadedModel, items: Items, context: Context) -> "Scale | None":
        """The margin's, or the lead's if the margin is not clearly lost, as where a model only says something else."""
        by_margin = cls.of(model, items, "margin", context)
        if by_margin.is_lost:
            return by_margin
        by_lead = cls.of(model, items, "lead", context)
        if not by_lead.is_lost:
            return None
        return replace(by_lead, still_ranks=items.is_positive(by_margin.untreated - by_margin.floor))

    @property
    def is_lost(self) -> bool:
        lost, least_lost, _ = self.items.interval(self.original - self.untreated)
        known, least_known, _ = self.items.interval(self.original - self.floor)
        return least_lost > 0 and least_known > 0 and lost >= _LOST * known

    def restored(self, scores: choice.Scores) -> Values:
        """Each item's gain, in units of the mean loss. Its mean is the share that is restored."""
        return (self.items.values(scores, self.measure) - self.untreated) / (self.original - self.untreated).mean()

    @cached_property
    def whole(self) -> Values:
        """The gains of a treatment that restores everything."""
        return (self.original - self.untreated) / (self.original - self.untreated).mean()

    def share(self, gains: Values, rows: np.ndarray | None = None) -> tuple[float, float, float]:
        """On those rows, with an interval that allows for the uncertain loss too. All three are kept within 0 and 1."""
        if rows is None:
            rows = np.ones(len(gains), dtype=bool)
        loss = max(self.whole[rows].mean(), 1e-9)
        mean = float(gains[rows].mean() / loss)
        _, low, high = self.items.interval((gains - mean * self.whole) / loss, rows)
        return tuple(np.clip([mean, mean + low, mean + high], 0, 1).tolist())

    def on_halves(self, gains: Values) -> Float[np.ndarray, "*variant 2"]:
        """The share that is restored on each half of the groups."""
        halves = self.items.halves.T.astype(float)
        return gains @ halves / np.maximum(self.whole @ halves, 1e-9)

    def crossed(self, first: Values, second: Values) -> Values:
        """From the gains of what was chosen on the first half and on the second, each item's under the other's."""
        return np.where(self.items.halves[0], second, first)
