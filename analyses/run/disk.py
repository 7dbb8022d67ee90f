"""How much of the disk an audit's store takes, and the refusal of one that cannot fit."""

import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from vestige.activations.files.atomic import WriteError
from vestige.activations.loading.anatomy import state_width
from vestige.activations.store import disk_tensors
from vestige.activations.store.pruning import STORE_FORMAT
from vestige.analyses.models.specs import ModelSpec
from vestige.analyses.run.state import RunState

_KEY_BYTES = 24  # of an entry's key and count
_ROW_BYTES = 400  # of an item's row in a kept table


@dataclass(frozen=True)
class Stored:
    """One model's bytes."""

    states: int
    rest: int

    @classmethod
    def of(cls, state: RunState, spec: ModelSpec) -> "Stored":
        task = state.stage.task
        probe = state.stage.probing.probe
        requests = state.stage.probing.requests()
        hook_points = len(task.layers) + (len(probe.original_hook_points) if spec.role == "original" else 0)
        row_bytes = state_width(task.encoder.config) * state.pool.precision(spec).itemsize
        scores = len(state.stage.probing.cells) * len(task.forget) * max(task.forget.counts)
        scored = sum(len(request.scored) for request in requests)
        keys = _KEY_BYTES * (len(requests) + sum(task.forget.counts) + len(task.budgets))
        rest = keys + 4 * scored + 8 * sum(task.budgets) + 8 * scores + _ROW_BYTES * len(task.budgets)
        return cls(hook_points * row_bytes * sum(request.n_rows for request in requests), rest)

    @property
    def whole(self) -> int:
        return self.states + self.rest

    @property
    def scratch(self) -> int:
        """While the model is probed, large states lie in a file of their own too."""
        return self.states if self.states >= disk_tensors.LEAST_BYTES else 0


def disk_needed(state: RunState, specs: Sequence[ModelSpec]) -> int:
    """At its fullest, beyond what the store holds. Any states in it that may be these models' are taken to be."""
    if state.pool.store is None or not specs:
        return 0
    folders = (Path(state.pool.store).expanduser() / STORE_FORMAT).glob("*/activations")
    held = {folder.parent.name: sum(map(_size, folder.glob("*.safetensors"))) for folder in folders}
    known = {name: held.get(identity.fingerprint, 0) for name, identity in state.identities.items()}
    claimed = {identity.fingerprint for identity in state.identities.values()}
    unclaimed = sorted(size for name, size in held.items() if name not in claimed)
    needed = 0
    scratch = 0
    for spec in specs:
        stored = Stored.of(state, spec)
        there = known.get(spec.name, 0)
        if spec.name not in known and unclaimed:
            there = unclaimed.pop()
        if there < stored.states:
            needed += stored.whole - there
        scratch = max(scratch, stored.scratch)
    return needed + scratch


def free_disk(state: RunState) -> int | None:
    """Where the store lies, or will; None if there is none, or it can only be read."""
    if state.pool.store is None:
        return None
    store = Path(state.pool.store).expanduser().absolute()
    folder = next(place for place in (store, *store.parents) if place.exists())
    return shutil.disk_usage(folder).free if os.access(folder, os.W_OK) else None


def check_disk(state: RunState, specs: Sequence[ModelSpec], on_a_cluster: bool) -> None:
    """A cluster's workers may run in half the precision that this machine would."""
    free = free_disk(state)
    if free is not None and (needed := disk_needed(state, specs)) > free * (2 if on_a_cluster else 1):
        raise WriteError(
            f"the store {state.pool.store} needs {amount(needed)} more, and its disk has {amount(free)} free: put "
            "it elsewhere (`store`, --store), read fewer `layers`, or do without one (store=False, --no-cache)"
        )


def amount(size: float) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:  # another process has pruned it
        return 0
