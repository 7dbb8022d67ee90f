"""The free-text readout: map a layer to the original's final state, and decode that with the original's head.

It reads the positions that predict an answer's tokens, never the tokens themselves, and it is never told which
candidate is true. A probe that is told learns the wrong answers' style, and succeeds on a model that knows nothing.
"""

from collections.abc import Iterator

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor
from tqdm.auto import tqdm

from vestige.activations.forward import FINAL, Request, Tap
from vestige.activations.head import Head
from vestige.activations.models import Model
from vestige.analyses.design import Design
from vestige.probes import solvers
from vestige.probes.fitting import FOLDS, Scaler, choose_penalty, held_out_folds
from vestige.suites import choice


class Readout:
    """A `row` is one position that was read: all of a true candidate's, and the differing ones of a wrong candidate."""

    cross_fitted = ("refit",)
    original_taps: tuple[Tap, ...] = (FINAL,)

    def __init__(self, design: Design, refit: bool = True) -> None:
        forget, retain = design.forget, design.retain
        self.readings = ("frozen", "transfer", "refit") if refit else ("frozen", "transfer")
        self.design = design
        self._requests: list[Request] = []
        rows = []  # group, candidate, the token predicted, is of a true candidate, is differing
        for group, pairs, differing in zip(forget.groups.tolist(), forget.pairs, forget.differing, strict=True):
            for number, (pair, scored) in enumerate(zip(pairs, differing, strict=True)):
                positions = scored if number else pair.answer_positions
                rows += [(group, len(self._requests), pair.ids[p], not number, p in scored) for p in positions]
                read = tuple(p - 1 for p in positions)
                self._requests.append(Request(pair.ids, read=read, scored=pair.answer_positions))
        groups, candidate, tokens, true, differs = torch.tensor(rows).T
        self.split, self.true, self.scored = len(rows), true.bool(), differs.bool()
        self.candidate = candidate[self.scored]
        self.vocabulary, self.tokens = tokens[self.scored].unique(return_inverse=True)
        self.folds = [fold[groups] for fold in held_out_folds(torch.arange(int(groups.max()) + 1), FOLDS, design.seed)]

        kept = [pairs[0] for pairs in retain.pairs]
        self._requests += [
            Request(pair.ids, read=tuple(p - 1 for p in pair.answer_positions), prompt=pair.start) for pair in kept
        ]
        self.retain_groups = torch.tensor(retain.groups.repeat([len(pair.answer_positions) for pair in kept]))

    def requests(self) -> list[Request]:
        """First the forget candidates, scored."""
        return self._requests

    def learn(self, original: Model, states: dict[Tap, Tensor]) -> None:
        """Keep the original's head and final states, and fit the frozen maps on its retain answers."""
        self.head = Head.of(original, self.vocabulary)
        self.final = states[FINAL].float()[:, None]
        self.frozen = [self._fit_on_retain(retain)[0] for _, retain in self._layers(states)]

    def read(self, states: dict[Tap, Tensor]) -> Float[np.ndarray, "reading layer item candidate"]:
        layers = []
        for (forget, retain), frozen in zip(self._layers(states), self.frozen, strict=True):
            transfer, penalty = self._fit_on_retain(retain)
            scored = forget[:, self.scored]
            finals = [frozen(scored)[0, :, 0], transfer(scored)[0, :, 0]]
            finals += [self._refit(forget, penalty)] if "refit" in self.readings else []
            layers.append(torch.stack([self._decode(final) for final in finals]))
        return choice.by_item(torch.stack(layers, dim=1).numpy(), self.design.forget.counts)

    def item_means(self, layer: Float[Tensor, "row width"]) -> Float[Tensor, "item width"]:
        """For each forget item, the mean state at the positions that predict its true candidate's differing tokens."""
        sizes = torch.tensor([len(candidates[0]) for candidates in self.design.forget.differing])
        return torch.segment_reduce(layer[: self.split][self.true & self.scored], "mean", lengths=sizes)

    def _refit(self, forget: Tensor, penalty: Tensor) -> Float[Tensor, "row width"]:
        finals = forget.new_empty(self.split, self.final.shape[-1])
        for fold in self.folds:
            train, test = self.true & ~fold, self.scored & fold
            fitted = solvers.ridge(solvers.decompose(forget[:, train]), self.final[: self.split][train], penalty)
            finals[test] = fitted(forget[:, test])[0, :, 0]
        return finals[self.scored]

    def _layers(self, states: dict[Tap, Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
        """Each set of each model is recentred and rescaled, so that a mere shift does not defeat a map."""
        for layer in tqdm(self.design.layers, desc="readout", unit="layer", delay=2, leave=False):
            x = states["resid_post", layer].float()[None]
            forget, retain = x[:, : self.split], x[:, self.split :]
            yield Scaler.fit(forget[:, self.true])(forget), Scaler.fit(retain)(retain)

    def _fit_on_retain(self, retain: Tensor) -> tuple[solvers.Linear, Tensor]:
        spectrum, targets = solvers.decompose(retain), self.final[self.split :]
        penalty = choose_penalty(spectrum, targets, self.retain_groups)
        return solvers.ridge(spectrum, targets, penalty), penalty

    def _decode(self, final: Float[Tensor, "row width"]) -> Float[Tensor, " candidate"]:
        """Each candidate's mean log-probability over its differing tokens."""
        logprobs = self.head.logprobs(final, self.tokens).double()
        return self.candidate.bincount(logprobs) / self.candidate.bincount()
