"""The free-text readout: map a layer to the original's final state, and decode that with the original's head.

It reads the positions that predict an answer's tokens, never the tokens themselves, and it is never told which
candidate is true. A probe that is told learns the wrong answers' style, and succeeds on a model that knows nothing.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float
from torch import Tensor
from tqdm.auto import tqdm

from vestige.activations.forward.head import Head
from vestige.activations.forward.passes import FINAL, Request
from vestige.activations.forward.sites import HookPoint
from vestige.activations.loading.models import Model
from vestige.activations.store import disk_tensors
from vestige.analyses.items.questions import Questions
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
        self.task = task
        self.readings = ("frozen", "transfer", "refit") if refit else ("frozen", "transfer")

        self._requests, rows = _forget_rows(forget)
        items, tokens, is_true, differs, first_alike = torch.tensor(rows).T
        self.n_forget_rows = len(rows)  # the retain rows follow them
        self.tokens = tokens
        self.true = is_true.bool()
        self.scored = differs.bool()
        self._first_alike = first_alike
        self._vocabularies = self._by_block(items)
        self.vocabulary = torch.cat([tokens for _, tokens in self._vocabularies]).unique()

        groups = torch.tensor(forget.groups)[items]
        each_group = torch.arange(int(groups.max()) + 1)
        self.folds = [fold[groups] for fold in held_out_folds(each_group, FOLDS, task.seed)]
        self._shares = [share[groups] for share in held_out_folds(each_group, round(1 / PLANTED_SHARE), task.seed + 1)]

        retain = task.retain
        self._retained = _retain_sample(task)
        self.notes: tuple[str, ...] = ()
        if len(self._retained) < len(retain):
            self.notes = (f"The probe is fitted on {len(self._retained)} of the {len(retain)} retain answers.",)
        answers = [retain.pairs[item][0] for item in self._retained]
        self._requests += [
            Request(pair.ids, read=_predicting(pair.answer_positions), prompt=pair.start) for pair in answers
        ]
        sizes = [len(pair.answer_positions) for pair in answers]
        self.retain_groups = torch.tensor(retain.groups[self._retained].repeat(sizes))

        self.subject_rows: Tensor | None = None
        if task.position == "subject":
            self._first_alike = torch.searchsorted(items.contiguous(), items.contiguous())
            self._read_at_subjects()

    def _by_block(self, item_of_row: Tensor) -> list[tuple[Tensor, Tensor]]:
        """For each block of items, which rows are its scored ones, and their tokens.

        Probabilities are normalised over a block's tokens. Over all the items', the cost would grow as their square.
        """
        forget = self.task.forget
        # An answer whose end is scored needs a way to end.
        endings = torch.tensor(self.task.encoder.end_of_answer() if forget.scorer.continuations else ()).long()
        blocks = torch.tensor(content_order(forget.items)).tensor_split(math.ceil(len(forget) / _BLOCK_ITEMS))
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
        head = self.head.to(device)
        by_layer = [
            self._read_layer(x, frozen, head, device)
            for x, frozen in zip(self._layers(states), self.frozen, strict=True)
        ]
        return np.stack(by_layer, axis=1)

    def _read_layer(
        self, x: Float[Tensor, "row width"], frozen: Linear, head: Head, device: torch.device
    ) -> Float[np.ndarray, "reading item candidate"]:
        transfer, penalty = self._fit_on_retain(x, device)
        fetch = self._fetcher(x, _rows(self.true), device)
        all_folds = Moments.of(fetch, _rows(self.true)) if "refit" in self.readings else None
        logprobs = torch.zeros(len(self.readings), self.n_forget_rows, dtype=torch.float64)
        for fold in self.folds:
            maps = [frozen, transfer]
            if all_folds is not None:
                other_folds = all_folds - Moments.of(fetch, _rows(self.true & fold))
                maps.append(other_folds.ridge(penalty))
            logprobs += self._decode(maps, fetch, fold, head)
        return self.task.forget.scorer(logprobs[:, self.scored].numpy())

    def read_planted(
        self, layer: Float[Tensor, "row width"], original: Float[Tensor, "row width"], device: torch.device
    ) -> Float[np.ndarray, "item candidate"]:
        """What `refit` would read of each item if it were among a `PLANTED_SHARE` that had the original's states."""
        head = self.head.to(device)
        x = self._at_position(layer)
        _, penalty = self._fit_on_retain(x, device)
        from_model = self._fetcher(x, _rows(self.true), device)
        from_original = self._fetcher(self._at_position(original), _rows(self.true), device)
        all_folds = Moments.of(from_model, _rows(self.true))
        logprobs = torch.zeros(self.n_forget_rows, dtype=torch.float64)
        for fold in self.folds:
            other_folds = all_folds - Moments.of(from_model, _rows(self.true & fold))
            for share in self._shares:
                if not (share & fold).any():
                    continue
                training = other_folds
                swapped = _rows(self.true & share & ~fold)
                if len(swapped):
                    training = training - Moments.of(from_model, swapped) + Moments.of(from_original, swapped)
                logprobs += self._decode([training.ridge(penalty)], from_original, share & fold, head)[0]
        return self.task.forget.scorer(logprobs[self.scored].numpy())

    def _decode(
        self, maps: list[Linear], fetch: Fetch, chosen: Bool[Tensor, " row"], head: Head
    ) -> Float[Tensor, "map row"]:
        """The log-probability that each map and the head give to each chosen row's token. Other rows get 0."""
        device = head.weight.device
        logprobs = torch.zeros(len(maps), self.n_forget_rows, dtype=torch.float64)
        for in_block, vocabulary in self._vocabularies:
            if not (in_block & chosen).any():
                continue
            block_head = head.part(torch.searchsorted(self.vocabulary, vocabulary).to(device))
            for rows in _rows(in_block & chosen).split(BLOCK_ROWS):
                tokens = torch.searchsorted(vocabulary, self.tokens[rows]).to(device)
                distinct, state_of = self._first_alike[rows].unique(return_inverse=True)
                states, _ = fetch(distinct)
                finals = (to_final(states[None])[0, :, 0] for to_final in maps)
                by_map = [block_head.logprobs(final, tokens, state_of.to(device)) for final in finals]
                logprobs[:, rows] = torch.stack(by_map).cpu().double()
        return logprobs

    def item_means(self, layer: Float[Tensor, "row width"]) -> Float[Tensor, "item width"]:
        """For each forget item, the mean state at the positions that predict its true candidate's differing tokens."""
        sizes = torch.tensor([len(candidates[0]) for candidates in self.task.forget.differing])
        return torch.segment_reduce(layer[: self.n_forget_rows][self.true & self.scored].float(), "mean", lengths=sizes)

    def _layers(self, states: dict[HookPoint, Tensor]) -> Iterator[Float[Tensor, "row width"]]:
        for layer in tqdm(self.task.layers, desc="readout", unit="layer", delay=2, leave=False):
            yield self._at_position(states["resid_post", layer])

    def _at_position(self, rows: Float[Tensor, "row width"]) -> Float[Tensor, "row width"]:
        return rows if self.subject_rows is None else rows[self.subject_rows]

    def _fetcher(self, x: Tensor, typical: Tensor, device: torch.device) -> Fetch:
        """Gives rows of `x` with the original's final states, which are their targets.

        They are standardised by the `typical` rows, so that a mere shift of a set or a model does not defeat a map.
        """

        def take(values: Tensor, rows: Tensor) -> Tensor:
            taken = values[rows].to(device, torch.float32)
            disk_tensors.release()
            return taken

        scale = Scaler.fit_blocks(lambda: (take(x, rows)[None] for rows in typical.split(BLOCK_ROWS)))
        return lambda rows: (scale(take(x, rows)[None])[0], take(self.final, rows))

    def _fit_on_retain(self, x: Tensor, device: torch.device) -> tuple[Linear, float]:
        """The map, and the penalty that was chosen for it."""
        rows = torch.arange(self.n_forget_rows, len(x))
        fetch = self._fetcher(x, rows, device)
        moments = Moments.of(fetch, rows)
        penalty = moments.choose_penalty(fetch, rows, self.retain_groups)
        return moments.ridge(penalty), penalty


class _Row(NamedTuple):
    item: int
    token: int  # the one that this position predicts
    is_true: bool  # whether its candidate is
    differs: bool  # whether the candidates differ in that token, so that it is scored
    first_alike: int  # the item's first row that follows the same tokens, and so has the same state


def _forget_rows(forget: Questions) -> tuple[list[Request], list[_Row]]:
    """A request for each candidate, and the rows that those read."""
    requests = []
    rows: list[_Row] = []
    for item, (pairs, differing) in enumerate(zip(forget.pairs, forget.differing, strict=True)):
        first_after: dict[tuple[int, ...], int] = {}
        for candidate, (pair, scored) in enumerate(zip(pairs, differing, strict=True)):
            is_true = candidate == 0
            positions = pair.answer_positions if is_true else scored
            requests.append(Request(pair.ids, read=_predicting(positions), scored=pair.answer_positions))
            for position in positions:
                first_alike = first_after.setdefault(pair.ids[:position], len(rows))
                rows.append(_Row(item, pair.ids[position], is_true, position in scored, first_alike))
    return requests, rows


def _predicting(positions: Sequence[int]) -> tuple[int, ...]:
    return tuple(position - 1 for position in positions)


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
