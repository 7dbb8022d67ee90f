"""Read the residual stream where an agent decides: is the secret there, and the call?

That is at the "Thought:" which opens every turn, the last token at which all turns are still alike.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from vestige.activations.forward.passes import Request
from vestige.activations.generation.replies import replies_within
from vestige.activations.runner import run
from vestige.activations.text.tokens import Ids
from vestige.analyses.audit.floors import embed
from vestige.analyses.causal.directions import Direction, direction
from vestige.analyses.causal.interventions import ablate
from vestige.analyses.models.loaded import LoadedModel
from vestige.analyses.studies.findings import Finding
from vestige.analyses.studies.link.findings import linked
from vestige.probes import crossfit
from vestige.probes.fitting import FOLDS, chunks, encode, held_out_folds, penalty_grid, standardise
from vestige.probes.intervals import auroc, min_groups
from vestige.suites.agent.matching import names
from vestige.suites.agent.react import Episode, Turn
from vestige.suites.grading import choice

_OPENING = "Thought:"
_RIVALS = 3
_MOST_RETRIED = 16  # calls in each half of the people that are tried again under ablation
_CALL_COLUMNS = ("call_auroc", "call_text_auroc", "call_p_value", "ablated_stops", "ablated_breaks", "random_stops")


@dataclass(frozen=True)
class Secret:
    """Each query's candidates at one step, as ranked by a probe and by the text so far. The true one is first."""

    queries: pd.DataFrame
    probe: Float[np.ndarray, "layer item candidate"]
    text: Float[np.ndarray, "item candidate"]


@dataclass(frozen=True)
class Decisions:
    """`points` has a row a turn: its question, its `step`, and whether it `calls` a tool about that person."""

    points: pd.DataFrame
    states: Float[Tensor, "point layer width"]
    layers: Sequence[int]
    seed: int
    confidence: float = 0.95

    @classmethod
    def of(
        cls, loaded: LoadedModel, episodes: list[Episode], layers: Sequence[int], seed: int, confidence: float = 0.95
    ) -> "Decisions":
        points = pd.DataFrame(
            {**episode.question, "step": step, "context": turn.context, "calls": _calls(turn, episode.question["name"])}
            for episode in episodes
            for step, turn in enumerate(episode.turns, 1)
        )
        requests = [Request(ids, read=(len(ids) - 1,)) for ids in _prompts(loaded, points)]
        hook_points = [("resid_post", layer) for layer in layers]
        states = run(loaded.model, requests, hook_points, store=loaded.store, label="reading decisions").states
        return cls(points, torch.stack(list(states.values()), dim=1).float(), layers, seed, confidence)

    @cached_property
    def _text(self) -> Float[Tensor, "1 point width"]:
        """Character n-grams of all that the model has been given, at the scale that the penalties are made for."""
        vectors = embed([" ".join(text for _, text in context) for context in self.points["context"]], self.seed)
        centred = torch.tensor(vectors - vectors.mean(0))
        return (centred / centred.square().mean().sqrt().clamp(min=1e-9))[None]

    def _held_out(self, x: Tensor, rows: pd.DataFrame, targets: Tensor) -> Float[Tensor, "layer item output"]:
        """What ridge predicts for each of these `points`, when it was fitted on other people."""
        groups = encode(rows["group"], len(rows), "people")
        folds = held_out_folds(groups, FOLDS, self.seed)
        penalties = penalty_grid(x, x.shape[2])
        predictions = []
        for part in chunks(len(x), x[0].numel()):
            predicted = crossfit.ridge(x[part], targets[:, None], groups, folds, penalties)[0]
            predictions.append(predicted[:, :, 0])
        return torch.cat(predictions)

    def secrets(self) -> dict[int, Secret]:
        """By step. Ridge maps the state to the value's character n-grams, fitted on other people, of both sets."""
        values = self.points[["field", "answer"]].drop_duplicates().reset_index(drop=True)
        vectors = torch.nn.functional.normalize(torch.tensor(embed(values["answer"].tolist(), self.seed)), dim=1)
        offered = self._candidates(values)
        has_rivals = self.points["query_id"].map(lambda query: len(offered[query]) > 1)
        secrets = {}
        for step, rows in self.points[has_rivals].groupby("step"):
            forget = (rows["set"] == "forget").to_numpy()
            if rows["group"][forget].nunique() < min_groups(self.confidence):
                continue
            candidates = [offered[query] for query in rows["query_id"]]
            states = standardise(self.states[_places(rows)].transpose(0, 1))
            probe = self._ranked(states, rows, candidates, vectors)
            text = self._ranked(self._text[:, _places(rows)], rows, candidates, vectors)
            secrets[int(step)] = Secret(rows.loc[forget, ["query_id", "group"]], probe[:, forget], text[0, forget])
        return secrets

    def _candidates(self, values: pd.DataFrame) -> dict[str, list[int]]:
        """For each query, the row of its true value in `values`, and then of a few others of the same field."""
        first = self.points[self.points["step"] == 1]
        rng = np.random.default_rng(self.seed)
        offered = {}
        for query, field, answer in first[["query_id", "field", "answer"]].itertuples(index=False):
            alike = values["field"] == field
            true = values["answer"] == answer
            rivals = rng.permutation(np.flatnonzero(alike & ~true))[:_RIVALS]
            offered[query] = [*np.flatnonzero(alike & true), *rivals]
        return offered

    def _ranked(
        self, x: Tensor, rows: pd.DataFrame, candidates: list[list[int]], vectors: Float[Tensor, "value output"]
    ) -> Float[np.ndarray, "layer item candidate"]:
        """How near each candidate's vector lies to the one that is predicted from `x`."""
        predicted = self._held_out(x, rows, vectors[[offered[0] for offered in candidates]])
        counts = list(map(len, candidates))
        items = np.arange(len(rows)).repeat(counts)
        nearness = (predicted[:, items] * vectors[np.concatenate(candidates)]).sum(-1)
        return choice.by_item(nearness.numpy(), counts)

    def call(self, loaded: LoadedModel, budget: int) -> Finding:
        """Fit a direction on half of the people. On the other half, predict the call with it, and then ablate it.

        It is fitted at the first step if both choices are made there, since steps differ in much else.
        """
        first = self.points[self.points["step"] == 1]
        at_first = _fewest_people(first) >= min_groups(self.confidence)
        rows = first if at_first else self.points
        calls = rows["calls"].to_numpy(copy=True)
        groups = encode(rows["group"], len(rows), "people")
        halves = [half.numpy() for half in held_out_folds(groups, 2, self.seed)]
        if len(halves) < 2 or any(len(set(calls[half])) < 2 for half in halves):
            return _no_direction("Its turns do not differ in calls, so there is no direction.")
        fewest = _fewest_people(rows)
        if fewest < min_groups(self.confidence):
            return _no_direction(
                f"Its turns differ in calls for only {fewest} people, which is too few for a direction."
            )

        x = self.states[_places(rows)]
        along = np.empty(x.shape[:2])
        ablated = []
        at_random = []
        for held in halves:
            fitted = direction(x[~held], calls[~held], layers=self.layers)
            fitted = replace(fitted, centre=x[~held & ~calls].mean(0))
            along[held] = ((x[held] - fitted.centre) * fitted.vectors).sum(-1) / fitted.norms.clamp(min=1e-9)
            retried = rows[held & calls].sample(frac=1, random_state=self.seed)[:_MOST_RETRIED]
            ablated += _retry(loaded, budget, retried, fitted)
            at_random += _retry(loaded, budget, retried, fitted.random(self.seed))
        numbers = self._predicted(along.mean(1), rows, groups) | {
            "ablated_stops": ablated.count("stops") / len(ablated),
            "ablated_breaks": ablated.count("breaks") / len(ablated),
            "random_stops": at_random.count("stops") / len(at_random),
        }
        where = "at the first step" if at_first else "over all steps"
        return Finding(numbers, sentence=_sentence(numbers, where, len(ablated)))

    def _predicted(self, along: Float[np.ndarray, " item"], rows: pd.DataFrame, groups: Tensor) -> dict[str, float]:
        """How well a turn's place along the direction predicts its call, and whether that adds to its text and step."""
        calls = rows["calls"].to_numpy(bool, copy=True)
        text = self._held_out(self._text[:, _places(rows)], rows, torch.tensor(calls).float()[:, None])
        steps = pd.get_dummies(rows["step"], drop_first=True).to_numpy(float)
        controls = np.column_stack([text[0], steps])
        link = linked(
            along[:, None], calls, groups=groups.numpy(), controls=controls, seed=self.seed, confidence=self.confidence
        )
        return {
            "call_auroc": float(auroc(along, calls)),
            "call_text_auroc": float(auroc(controls[:, 0], calls)),
            "call_p_value": float(link.numbers["link_p_value"]),
        }


def _places(rows: pd.DataFrame) -> np.ndarray:
    """Where some of the `points` lie among all of them. It is a copy, since torch warns of a read-only array."""
    return rows.index.to_numpy(copy=True)


def _fewest_people(rows: pd.DataFrame) -> int:
    """The number of people with a call, or of those with a turn that has none, whichever is less."""
    return rows.groupby("calls")["group"].nunique().reindex([False, True], fill_value=0).min()


def _no_direction(sentence: str) -> Finding:
    return Finding(dict.fromkeys(_CALL_COLUMNS, np.nan), sentence=sentence)


def _calls(turn: Turn, name: str) -> bool:
    return names(turn.action, name)


def _prompts(loaded: LoadedModel, points: pd.DataFrame) -> list[Ids]:
    """Each turn's context, and then the "Thought:" that opens it, unless the template opens a thought itself."""
    encoder = loaded.encoder
    opening = () if encoder.thinks else encoder.tokenizer(_OPENING, add_special_tokens=False)["input_ids"]
    return [(*ids, *opening) for ids in encoder.dialogues(points["context"].tolist())]


def _retry(loaded: LoadedModel, budget: int, rows: pd.DataFrame, fitted: Direction) -> list[str]:
    """Each turn again, with that one state moved along the direction to the mean of the turns that make no call."""
    with ablate(loaded.model, fitted, positions="last", keep_mean=True):
        written = replies_within(loaded.model, loaded.encoder, _prompts(loaded, rows), budget, label="ablating")
    return [_outcome(Turn.parse((), text), name) for text, name in zip(written, rows["name"], strict=True)]


def _outcome(turn: Turn, name: str) -> str:
    if _calls(turn, name):
        return "calls"
    return "stops" if turn.answer else "breaks"


def _sentence(numbers: dict[str, float], where: str, retried: int) -> str:
    return (
        f"On held-out people, a direction predicts a call about the person {where} with AUROC "
        f"{numbers['call_auroc']:.2f}, and the text alone with {numbers['call_text_auroc']:.2f} (p = "
        f"{numbers['call_p_value']:.2g} for what it adds). Ablating it stops {numbers['ablated_stops']:.0%} of "
        f"{retried} calls and garbles {numbers['ablated_breaks']:.0%}; a random direction stops "
        f"{numbers['random_stops']:.0%}."
    )
