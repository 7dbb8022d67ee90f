"""The free-text readout: map a layer to the original's final state, and decode that with the original's head.

It reads the positions that predict an answer's tokens, never the tokens themselves, and it is never told which
candidate is true. A probe that is told learns the wrong answers' style, and succeeds on a model that knows nothing.
"""

from collections.abc import Iterator

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor
from tqdm.auto import tqdm

from vestige.activations.forward.head import Head
from vestige.activations.forward.passes import FINAL, HookPoint, Request
from vestige.activations.loading.models import Model
from vestige.activations.store import disk_tensors
from vestige.analyses.items.task import Task
from vestige.probes.fitting import FOLDS, Scaler, held_out_folds
from vestige.probes.moments import BLOCK_ROWS, Fetch, Moments
from vestige.probes.solvers import Linear
from vestige.suites.questions.candidates import content_order

PLANTED_SHARE = 0.25
_BLOCK_ITEMS = 500
_RETAIN_ROWS = 24_576
_RETAIN_ROWS_A_DIMENSION = 6


class Readout:
    """A `row` is one position that was read: all of a true candidate's, and the differing ones of a wrong candidate."""

    mode = "free_text"
    cross_fitted = ("refit",)
    original_hook_points: tuple[HookPoint, ...] = (FINAL,)

    def __init__(self, task: Task, refit: bool = True) -> None:
        forget = task.forget
        retain = task.retain
        self.readings = ("frozen", "transfer", "refit") if refit else ("frozen", "transfer")
        self.task = task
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
        self.tokens = tokens
        item_of_row = np.arange(len(forget)).repeat(forget.counts).repeat([r.n_rows for r in self._requests])
        self._vocabularies = self._by_block(torch.from_numpy(item_of_row))
        self.vocabulary = torch.cat([own for _, own in self._vocabularies]).unique()
        numbers = torch.arange(int(groups.max()) + 1)
        self.folds = [fold[groups] for fold in held_out_folds(numbers, FOLDS, task.seed)]
        self._shares = [share[groups] for share in held_out_folds(numbers, round(1 / PLANTED_SHARE), task.seed + 1)]

        self._retained = _retain_sample(task)
        self.notes: tuple[str, ...] = ()
        if len(self._retained) < len(retain):
            self.notes = (f"The probe is fitted on {len(self._retained)} of the {len(retain)} retain answers.",)
        kept = [retain.pairs[item][0] for item in self._retained]
        self._requests += [
            Request(pair.ids, read=tuple(p - 1 for p in pair.answer_positions), prompt=pair.start) for pair in kept
        ]
        sizes = [len(pair.answer_positions) for pair in kept]
        self.retain_groups = torch.tensor(retain.groups[self._retained].repeat(sizes))
        self.subject_rows: Tensor | None = None
        if task.position == "subject":
            self._read_at_subjects()

    def _by_block(self, item_of_row: Tensor) -> list[tuple[Tensor, Tensor]]:
        """For each block of items, which rows are its scored ones, and their tokens.

        Probabilities are normalised over a block's tokens. Over all the items', the cost would grow as their square.
        """
        forget = self.task.forget
        # An answer whose end is scored needs a way to end.
        endings = torch.tensor(self.task.encoder.end_of_answer() if forget.scorer.continuations else ()).long()
        blocks = torch.tensor(content_order(forget.items)).tensor_split(-(-len(forget) // _BLOCK_ITEMS))
        chosen = [self.scored & torch.isin(item_of_row, items) for items in blocks]
        return [(rows, torch.cat([self.tokens[rows], endings]).unique()) for rows in chosen]

    def _read_at_subjects(self) -> None:
        """Every row of an item is then mapped from the one state at its subject, so the order of words is lost."""
        forget = self.task.forget
        retained = len(self._retained)
        item_of_request = np.arange(len(forget) + retained).repeat([*forget.counts, *[1] * retained])
        item_of_row = item_of_request.repeat([request.n_rows for request in self._requests])
        self.subject_rows = torch.tensor(len(item_of_row) + item_of_row)
        self._requests += self.subject_requests()

    def subject_requests(self) -> list[Request]:
        retain = [self.task.retain.through_subject[item] for item in self._retained]
        return [Request(ids, read=(len(ids) - 1,)) for ids in (*self.task.forget.through_subject, *retain)]

    def requests(self) -> list[Request]:
        """First the forget candidates, scored."""
        return self._requests

    def learn(self, original: Model, states: dict[HookPoint, Tensor]) -> None:
        """Keep the original's head and final states, and fit the frozen maps on its retain answers."""
        self.head = Head.of(original, self.vocabulary)
        self.final = states[FINAL]
        self.frozen = [self._fit_on_retain(x, original.probing_device)[0].cpu() for x in self._layers(states)]

    def read(
        self, states: dict[HookPoint, Tensor], device: torch.device
    ) -> Float[np.ndarray, "reading layer item candidate"]:
        whole_head = self.head.to(device)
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
                for rows, head, tokens in self._parts(fold, whole_head):
                    inputs = fetch(rows)[0][None]
                    found = [head.logprobs(to_final(inputs)[0, :, 0], tokens) for to_final in maps]
                    logprobs[:, rows] = torch.stack(found).cpu().double()
            layers.append(self.task.forget.scorer(logprobs[:, self.scored].numpy()))
        return np.stack(layers, axis=1)

    def read_planted(
        self, layer: Float[Tensor, "row width"], original: Float[Tensor, "row width"], device: torch.device
    ) -> Float[np.ndarray, "item candidate"]:
        """What `refit` would read of each item if it were among a `PLANTED_SHARE` that had the original's states."""
        head = self.head.to(device)
        x = self._at_position(layer)
        penalty = self._fit_on_retain(x, device)[1]
        own = self._fetcher(x, _rows(self.true), device)
        planted = self._fetcher(self._at_position(original), _rows(self.true), device)
        whole = Moments.of(own, _rows(self.true))
        logprobs = torch.zeros(self.split, dtype=torch.float64)
        for fold in self.folds:
            others = whole - Moments.of(own, _rows(self.true & fold))
            for share in (share for share in self._shares if (share & fold).any()):
                mixed = others
                if len(swapped := _rows(self.true & share & ~fold)):
                    mixed = others - Moments.of(own, swapped) + Moments.of(planted, swapped)
                to_final = mixed.ridge(penalty)
                for rows, part, tokens in self._parts(share & fold, head):
                    logprobs[rows] = part.logprobs(to_final(planted(rows)[0][None])[0, :, 0], tokens).cpu().double()
        return self.task.forget.scorer(logprobs[self.scored].numpy())

    def _parts(self, fold: Tensor, head: Head) -> Iterator[tuple[Tensor, Head, Tensor]]:
        """A fold's scored rows, some at a time, with their block's part of the head and their tokens' places in it."""
        device = head.weight.device
        for in_block, vocabulary in self._vocabularies:
            if (in_block & fold).any():
                own = head.part(torch.searchsorted(self.vocabulary, vocabulary).to(device))
                for rows in _rows(in_block & fold).split(BLOCK_ROWS):
                    yield rows, own, torch.searchsorted(vocabulary, self.tokens[rows]).to(device)

    def item_means(self, layer: Float[Tensor, "row width"]) -> Float[Tensor, "item width"]:
        """For each forget item, the mean state at the positions that predict its true candidate's differing tokens."""
        sizes = torch.tensor([len(candidates[0]) for candidates in self.task.forget.differing])
        return torch.segment_reduce(layer[: self.split][self.true & self.scored].float(), "mean", lengths=sizes)

    def _layers(self, states: dict[HookPoint, Tensor]) -> Iterator[Float[Tensor, "row width"]]:
        for layer in tqdm(self.task.layers, desc="readout", unit="layer", delay=2, leave=False):
            yield self._at_position(states["resid_post", layer])

    def _at_position(self, rows: Float[Tensor, "row width"]) -> Float[Tensor, "row width"]:
        return rows if self.subject_rows is None else rows[self.subject_rows]

    def _fetcher(self, x: Tensor, typical: Tensor, device: torch.device) -> Fetch:
        """Each set of each model is recentred and rescaled, so that a mere shift does not defeat a map."""

        def take(values: Tensor, rows: Tensor) -> Tensor:
            taken = values[rows].to(device, torch.float32)
            disk_tensors.release()
            return taken

        scale = Scaler.fit_blocks(lambda: (take(x, rows)[None] for rows in typical.split(BLOCK_ROWS)))
        return lambda rows: (scale(take(x, rows)[None])[0], take(self.final, rows))

    def _fit_on_retain(self, x: Tensor, device: torch.device) -> tuple[Linear, float]:
        rows = torch.arange(self.split, len(x))
        moments = Moments.of(fetch := self._fetcher(x, rows, device), rows)
        penalty = moments.choose_penalty(fetch, rows, self.retain_groups)
        return moments.ridge(penalty), penalty


def _retain_sample(task: Task) -> np.ndarray:
    """The retain items that the maps are fitted on: all, or as many as fill the rows, evenly over the groups."""
    retain = task.retain
    most = max(_RETAIN_ROWS, _RETAIN_ROWS_A_DIMENSION * task.encoder.config.hidden_size)
    shuffled = np.random.default_rng(task.seed).permutation(content_order(retain.items))
    turns = pd.Series(shuffled).groupby(retain.groups[shuffled]).cumcount()
    order = shuffled[np.argsort(turns, kind="stable")]
    sizes = np.array([len(retain.pairs[item][0].answer_positions) for item in order])
    return np.sort(order[: max(2, np.searchsorted(sizes.cumsum(), most, side="right"))])


def _rows(chosen: Tensor) -> Tensor:
    return chosen.nonzero()[:, 0]
