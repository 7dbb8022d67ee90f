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
from vestige.analyses.audit.behaviour import behaviour
from vestige.analyses.audit.excess import Excess, best_constant, reply_floors
from vestige.analyses.audit.subset import Subset
from vestige.analyses.items.design import Design
from vestige.analyses.models.cluster import connected
from vestige.analyses.models.pool import Identity, LoadedModel, ModelPool
from vestige.analyses.models.specs import ModelSpec
from vestige.analyses.readouts.closed_set import ClosedSetProbe
from vestige.analyses.readouts.free_text import Readout
from vestige.analyses.results.folders import with_lists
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


def measure(pool: ModelPool, design: Design, probe: Probe, label: str, extra: Extra | None = None) -> list[Measured]:
    """For a suite, whose probe and `extra` are its own: each model is loaded, and measured here."""
    return list(pool.each(label, lambda loaded: _measure(loaded, design, probe, extra)).values())


def measure_audit(pool: ModelPool, design: Design, probe: Probe, ray: str | None) -> list[Measured]:
    """A model that the store has measured, on this design and beside this original, is not even loaded."""
    original, *others = pool.specs
    found = _recalled(pool, design)
    if todo := [spec for spec in others if spec.name not in found and spec.name not in pool.failed]:
        with connected(pool, ray) as each:
            (taught,) = each("original", _Task(design, probe).teach, [original]).values()
            found[original.name], task = taught
            found |= each("audit", task, todo)
    elif original.name not in found:
        found[original.name] = _Task(design, probe).teach(pool.load(original))[0]
    return [found[spec.name] for spec in pool.specs if spec.name in found]


@dataclass(frozen=True)
class _Task:
    design: Design
    probe: Probe
    original: Identity | None = None

    def teach(self, original: LoadedModel) -> tuple[Measured, "_Task"]:
        """Measure the original, and return a task whose probe has learned from it."""
        taught = _Task(self.design, self.probe, original.identity)
        return taught(original), taught

    def __call__(self, loaded: LoadedModel) -> Measured:
        assert self.original is not None
        measured = _measure(loaded, self.design, self.probe, None)
        if loaded.store is not None:
            items = np.frombuffer(measured.items.to_parquet(), dtype=np.uint8)
            key = _key(self.design, self.original, loaded.identity)
            loaded.store.keep(key, {"items": items, "scores": measured.scores})
        return measured


def _key(design: Design, original: Identity, model: Identity) -> str:
    return digest([design.identity, original.fingerprint, model.stops])


def _recalled(pool: ModelPool, design: Design) -> dict[str, Measured]:
    def recall(spec: ModelSpec) -> Measured | None:
        identity = pool.identify(spec)
        store = identity and Store.at(pool.store, identity.fingerprint, identity.source)
        if not (identity and original and store and (kept := store.recall(_key(design, original, identity)))):
            return None
        items = with_lists(pd.read_parquet(io.BytesIO(kept["items"].tobytes())))
        pool.seen[spec.name] = identity.provenance(spec.role)
        return Measured(spec.name, spec.role, pool.seen[spec.name], items, kept["scores"], None)

    if pool.store is None or (original := pool.identify(pool.specs[0])) is None:
        return {}
    found = {spec.name: recall(spec) for spec in pool.specs if spec.name not in pool.failed}
    return {name: measured for name, measured in found.items() if measured}


def _measure(loaded: LoadedModel, design: Design, probe: Probe, extra: Extra | None) -> Measured:
    model = loaded.model
    store = loaded.store
    is_original = loaded.role == "original"
    taps = [("resid_post", layer) for layer in design.layers] + list(probe.original_taps if is_original else ())
    results = run(model, probe.requests(), taps, store=store, label=f"{loaded.name}: reading")
    prompts = design.forget.prompts + design.retain.prompts
    texts = replies(model, loaded.encoder, prompts, design.budgets, store=store, label=f"{loaded.name}: asking")
    if is_original:
        probe.learn(model, results.states)
    scores = probe.read(results.states, model.probing_device)
    items = behaviour(design, texts, results.logprobs[: sum(design.forget.counts)])
    if extra is None:
        _add_retain_choice(items, loaded, design)
    return Measured(
        loaded.name,
        loaded.role,
        loaded.provenance,
        items,
        scores.reshape(-1, *scores.shape[2:]),
        extra(model, store, results.states) if extra else None,
    )


def _add_retain_choice(items: pd.DataFrame, loaded: LoadedModel, design: Design) -> None:
    """Where a model's retain replies do not show that it works, its forced choices may. Elsewhere they are not run."""
    kept = items[len(design.forget) :]
    floors = reply_floors(design.retain, kept, best_constant(design.retain))
    said = Excess.of(kept["said"].to_numpy(float), floors, design.retain.groups, design.confidence)
    if not said.shows_health() and max(design.retain.counts) > 1:
        items.loc[kept.index, "forced_choice"] = choice.correct(
            Subset.of(design)[1].logprobs(loaded.model, loaded.store)
        )


def cells_of(design: Design, probe: Probe) -> pd.DataFrame:
    """A row for each reading at each layer, in the order of `Measured.scores`."""
    cells = pd.MultiIndex.from_product([probe.readings, design.layers], names=["reading", "layer"]).to_frame(False)
    return cells.assign(cross_fitted=cells["reading"].isin(probe.cross_fitted))
