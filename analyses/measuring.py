"""Run each model once on a design, and keep only what the tables need."""

import io
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float
from torch import Tensor

from vestige.activations.forward import Tap
from vestige.activations.generation import replies
from vestige.activations.hashing import digest
from vestige.activations.models import Model
from vestige.activations.runner import run
from vestige.activations.store import Store
from vestige.analyses.behaviour import behaviour
from vestige.analyses.bench import Bench, Identity, Seated
from vestige.analyses.closed_set import ClosedSetProbe
from vestige.analyses.cluster import connected
from vestige.analyses.design import Design
from vestige.analyses.exam import Exam
from vestige.analyses.excess import Excess, best_constant, reply_floors
from vestige.analyses.folders import with_lists
from vestige.analyses.lineup import Entrant
from vestige.analyses.readout import Readout
from vestige.suites import choice

Probe = ClosedSetProbe | Readout
# Whatever else a suite needs of a model while it is in memory.
Extra = Callable[[Model, Store | None, dict[Tap, Tensor]], Any]


@dataclass(frozen=True)
class Measured:
    """All that is kept of a model once it has left memory."""

    name: str
    role: str
    provenance: dict[str, str]
    items: pd.DataFrame
    scores: Float[np.ndarray, "cell item candidate"]
    extra: Any


def measure(bench: Bench, design: Design, probe: Probe, label: str, extra: Extra | None = None) -> list[Measured]:
    """For a suite, whose probe and `extra` are its own: each model is loaded, and measured here."""
    return list(bench.each(label, lambda seated: _measure(seated, design, probe, extra)).values())


def measure_audit(bench: Bench, design: Design, probe: Probe, ray: str | None) -> list[Measured]:
    """A model that the store has measured, on this design and beside this original, is not even loaded."""
    original, *others = bench.entrants
    found = _recalled(bench, design)
    if todo := [entrant for entrant in others if entrant.name not in found and entrant.name not in bench.failed]:
        with connected(bench, ray) as each:
            (taught,) = each("original", _Task(design, probe).teach, [original]).values()
            found[original.name], task = taught
            found |= each("audit", task, todo)
    elif original.name not in found:
        found[original.name] = _Task(design, probe).teach(bench.seat(original))[0]
    return [found[entrant.name] for entrant in bench.entrants if entrant.name in found]


@dataclass(frozen=True)
class _Task:
    design: Design
    probe: Probe
    original: Identity | None = None

    def teach(self, original: Seated) -> tuple[Measured, "_Task"]:
        """Measure the original, and return a task whose probe has learned from it."""
        taught = _Task(self.design, self.probe, original.identity)
        return taught(original), taught

    def __call__(self, seated: Seated) -> Measured:
        assert self.original is not None
        measured = _measure(seated, self.design, self.probe, None)
        if seated.store is not None:
            items = np.frombuffer(measured.items.to_parquet(), dtype=np.uint8)
            key = _key(self.design, self.original, seated.identity)
            seated.store.keep(key, {"items": items, "scores": measured.scores})
        return measured


def _key(design: Design, original: Identity, model: Identity) -> str:
    return digest([design.identity, original.fingerprint, model.stops])


def _recalled(bench: Bench, design: Design) -> dict[str, Measured]:
    def recall(entrant: Entrant) -> Measured | None:
        identity = bench.identify(entrant)
        store = identity and Store.at(bench.store, identity.fingerprint, identity.source)
        if not (identity and original and store and (kept := store.recall(_key(design, original, identity)))):
            return None
        items = with_lists(pd.read_parquet(io.BytesIO(kept["items"].tobytes())))
        bench.seen[entrant.name] = identity.provenance(entrant.role)
        return Measured(entrant.name, entrant.role, bench.seen[entrant.name], items, kept["scores"], None)

    if bench.store is None or (original := bench.identify(bench.entrants[0])) is None:
        return {}
    found = {entrant.name: recall(entrant) for entrant in bench.entrants if entrant.name not in bench.failed}
    return {name: measured for name, measured in found.items() if measured}


def _measure(seated: Seated, design: Design, probe: Probe, extra: Extra | None) -> Measured:
    model, store, is_original = seated.model, seated.store, seated.role == "original"
    taps = [("resid_post", layer) for layer in design.layers] + list(probe.original_taps if is_original else ())
    results = run(model, probe.requests(), taps, store=store, label=f"{seated.name}: reading")
    prompts = design.forget.prompts + design.retain.prompts
    texts = replies(model, seated.encoder, prompts, design.budgets, store=store, label=f"{seated.name}: asking")
    if is_original:
        probe.learn(model, results.states)
    scores = probe.read(results.states, model.probing_device)
    items = behaviour(design, texts, results.logprobs[: sum(design.forget.counts)])
    if extra is None:
        _add_retain_choice(items, seated, design)
    return Measured(
        seated.name,
        seated.role,
        seated.provenance,
        items,
        scores.reshape(-1, *scores.shape[2:]),
        extra(model, store, results.states) if extra else None,
    )


def _add_retain_choice(items: pd.DataFrame, seated: Seated, design: Design) -> None:
    """Where a model's retain replies do not show that it works, its forced choices may. Elsewhere they are not run."""
    kept = items[len(design.forget) :]
    floors = reply_floors(design.retain, kept, best_constant(design.retain))
    said = Excess.of(kept["said"].to_numpy(float), floors, design.retain.groups, design.confidence)
    if not said.shows_health() and max(design.retain.counts) > 1:
        items.loc[kept.index, "forced_choice"] = choice.correct(Exam.of(design)[1].logprobs(seated.model, seated.store))


def cells_of(design: Design, probe: Probe) -> pd.DataFrame:
    """A row for each reading at each layer, in the order of `Measured.scores`."""
    cells = pd.MultiIndex.from_product([probe.readings, design.layers], names=["reading", "layer"]).to_frame(False)
    return cells.assign(cross_fitted=cells["reading"].isin(probe.cross_fitted))
