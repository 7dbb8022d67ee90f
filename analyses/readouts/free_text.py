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

from vestige.activations import spool
from vestige.activations.forward import FINAL, Request, Tap
from vestige.activations.head import Head
from vestige.activations.models import Model
from vestige.analyses.items.design import Design
from vestige.probes.fitting import FOLDS, Scaler, held_out_folds
from vestige.probes.moments import BLOCK_ROWS, Fetch, Moments
from vestige.probes.solvers import Linear


class Readout:
    """A `row` is one position that was read: all of a true candidate's, and the differing ones of a wrong candidate."""

    mode = "free_text"
    cross_fitted = ("refit",)
    original_taps: tuple[Tap, ...] = (FINAL,)

    def __init__(self, design: Design, refit: bool = True) -> None:
        forget = design.forget
        retain = design.retain
        self.readings = ("frozen", "transfer", "refit") if refit else ("frozen", "transfer")
        self.design = design
        self._requests: list[Request] = []
        rows = []  # group, the token predicted, is of a true candidate, is differing
        for group, pairs, differing in zip(forget.groups.tolist(), forget.pairs, forget.differing, strict=True):
            for number, (pair, scored) in enumerate(zip(pairs, differing, strict=True)):
                positions = scored if number else pair.answer_positions
                rows += [(group, pair.ids[p], not number, p in scored) for p in positions]
                read = tuple(p - 1 for p in positions)
                self._requests.append(Request(pair.ids, read=read, scored=pair.answer_positions))
        groups, tokens, true, differs = torch.tensor(rows).T
        self.split = len(rows)
        self.true = true.bool()
        self.scored = differs.bool()
        # Probabilities are normalised over this vocabulary, so an answer whose end is scored needs a way to end.
        endings = design.encoder.end_of_answer() if forget.scorer.continuations else ()
        self.vocabulary = torch.cat([tokens[self.scored], torch.tensor(endings, dtype=torch.long)]).unique()
        self.tokens = torch.searchsorted(self.vocabulary, tokens.contiguous())  # of use only where they are scored
        self.folds = [fold[groups] for fold in held_out_folds(torch.arange(int(groups.max()) + 1), FOLDS, design.seed)]

        kept = [pairs[0] for pairs in retain.pairs]
        self._requests += [
            Request(pair.ids, read=tuple(p - 1 for p in pair.answer_positions), prompt=pair.start) for pair in kept
        ]
        self.retain_groups = torch.tensor(retain.groups.repeat([len(pair.answer_positions) for pair in kept]))
        self.subject_rows: Tensor | None = None
        if design.position == "subject":
            self._read_at_subjects()

    def _read_at_subjects(self) -> None:
        """Every row of an item is then mapped from the one state at its subject, so the order of words is lost."""
        forget = self.design.forget
        retain = self.design.retain
        item_of_request = np.arange(len(forget) + len(retain)).repeat([*forget.counts, *[1] * len(retain)])
        item_of_row = item_of_request.repeat([request.n_rows for request in self._requests])
        self.subject_rows = torch.tensor(len(item_of_row) + item_of_row)
        self._requests += [
            Request(ids, read=(len(ids) - 1,)) for ids in (*forget.through_subject, *retain.through_subject)
        ]

    def requests(self) -> list[Request]:
        """First the forget candidates, scored."""
        return self._requests

    def learn(self, original: Model, states: dict[Tap, Tensor]) -> None:
        """Keep the original's head and final states, and fit the frozen maps on its retain answers."""
        self.head = Head.of(original, self.vocabulary)
        self.final = states[FINAL]
        self.frozen = [self._fit_on_retain(x, original.probing_device)[0].cpu() for x in self._layers(states)]

    def read(
        self, states: dict[Tap, Tensor], device: torch.device
    ) -> Float[np.ndarray, "reading layer item candidate"]:
        head = self.head.to(device)
        layers = []
        for x, frozen in zip(self._layers(states), self.frozen, strict=True):
            transfer, penalty = self._fit_on_retain(x, device)
            fetch = self._fetcher(x, _rows(self.true), device)
            refits = "refit" in self.readings
            whole = Moments.of(fetch, _rows(self.true)) if refits else None
            logprobs = torch.zeros(len(self.readings), self.split, dtype=torch.float64)
            for fold in self.folds:
                maps = [frozen, transfer]
                maps += [(whole - Moments.of(fetch, _rows(self.true & fold))).ridge(penalty)] if whole else []
                for rows in _rows(self.scored & fold).split(BLOCK_ROWS):
                    inputs = fetch(rows)[0][None]
                    tokens = self.tokens[rows].to(device)
                    found = [head.logprobs(to_final(inputs)[0, :, 0], tokens) for to_final in maps]
                    logprobs[:, rows] = torch.stack(found).cpu().double()
            layers.append(self.design.forget.scorer(logprobs[:, self.scored].numpy()))
        return np.stack(layers, axis=1)

    def item_means(self, layer: Float[Tensor, "row width"]) -> Float[Tensor, "item width"]:
        """For each forget item, the mean state at the positions that predict its true candidate's differing tokens."""
        sizes = torch.tensor([len(candidates[0]) for candidates in self.design.forget.differing])
        return torch.segment_reduce(layer[: self.split][self.true & self.scored].float(), "mean", lengths=sizes)

    def _layers(self, states: dict[Tap, Tensor]) -> Iterator[Float[Tensor, "row width"]]:
        for layer in tqdm(self.design.layers, desc="readout", unit="layer", delay=2, leave=False):
            rows = states["resid_post", layer]
            yield rows if self.subject_rows is None else rows[self.subject_rows]

    def _fetcher(self, x: Tensor, typical: Tensor, device: torch.device) -> Fetch:
        """Each set of each model is recentred and rescaled, so that a mere shift does not defeat a map."""

        def take(values: Tensor, rows: Tensor) -> Tensor:
            taken = values[rows].to(device, torch.float32)
            spool.release()
            return taken

        scale = Scaler.fit_blocks(lambda: (take(x, rows)[None] for rows in typical.split(BLOCK_ROWS)))
        return lambda rows: (scale(take(x, rows)[None])[0], take(self.final, rows))

    def _fit_on_retain(self, x: Tensor, device: torch.device) -> tuple[Linear, float]:
        rows = torch.arange(self.split, len(x))
        moments = Moments.of(fetch := self._fetcher(x, rows, device), rows)
        penalty = moments.choose_penalty(fetch, rows, self.retain_groups)
        return moments.ridge(penalty), penalty


def _rows(chosen: Tensor) -> Tensor:
    return chosen.nonzero()[:, 0]
