"""What an audit will need, from the configs and the items alone."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import psutil

from vestige.activations.forward.memory import free_bytes, room_within
from vestige.activations.loading.checkpoints import without_weights
from vestige.activations.loading.models import Source, in_memory
from vestige.analyses.models.specs import Unlearned
from vestige.analyses.run.disk import Stored, amount, disk_needed, free_disk
from vestige.analyses.run.footprint import Footprint, skeleton, weight_bytes
from vestige.analyses.run.keywords import takes_settings
from vestige.analyses.run.plugins import Analyses, Plugin, plugins
from vestige.analyses.run.settings import Settings
from vestige.analyses.run.setup import set_up
from vestige.analyses.run.state import RunState
from vestige.unlearning.teaching import relearning

_ASSUMED_GPU_BYTES = 80 * 10**9
_BUFFER_BYTES = 256 << 20  # of a store's shards, and the parts of its scratch file that are in use
_OVERHEAD_BYTES = 200 << 20  # the tables, the text baselines and the figures


@dataclass(frozen=True, repr=False)
class Plan:
    """Bytes at their peak, and tokens over all the models. On a CPU, `device_bytes` is 0 and the weights are in RAM."""

    device_bytes: int
    ram_bytes: int
    disk_bytes: int
    tokens: int
    most_tokens: int
    text: str

    def __repr__(self) -> str:
        return self.text


@takes_settings()
def plan(
    original: Source,
    unlearned: Unlearned,
    *,
    analyses: Analyses = (),
    measures: Any = None,
    holdout: Any = None,
    settings: Settings,
) -> Plan:
    """The device memory, RAM, disk and tokens that `audit` needs for these arguments. No weights are read.

    Parameters
    ----------
    analyses
        As for `audit`. Only the models and copies that they hold are counted.
    measures
        As for `audit`. They add nothing.
    holdout
        As for `audit`. It adds nothing.
    device
        Where the models would be loaded. It need not be on this machine.

    Returns
    -------
    Plan
        Its `device_bytes`, `ram_bytes` and `disk_bytes` are peaks. `tokens` guesses at the replies' lengths, and
        `most_tokens` bounds them.

    Examples
    --------
    >>> needs = vg.plan(original, unlearned, forget=forget, retain=retain)
    >>> needs.disk_bytes, needs.tokens <= needs.most_tokens
    (0, True)
    """
    asked = plugins(analyses)
    with without_weights():
        return _planned(set_up(original, unlearned, settings), asked)


def _planned(state: RunState, asked: Sequence[Plugin]) -> Plan:
    pool = state.pool
    first = pool.specs[0]
    device = pool.place(first)
    on_cpu = device.type == "cpu"
    model = skeleton(copy.deepcopy(pool.encoder.config), pool.precision(first))
    weights = weight_bytes(model)
    held = _models_held(state, asked)
    objects = [in_memory(spec.source) for spec in pool.specs]
    loaded = len({id(given.module) for given in objects if given is not None})
    free = free_bytes(device)
    left = (_ASSUMED_GPU_BYTES - loaded * weights if free is None else free) - held * weights
    turn = Footprint(state.stage.probing, model, device, room_within(device, left))
    copies = [weights for plugin in asked if plugin.copies_weights]
    trainings = [plugin.trains_with for plugin in asked if plugin.trains_with]
    copies += [turn.training_bytes(relearning(training, model)) for training in trainings]
    working = turn.working_bytes()
    if copies:  # batches are sized for what the copy leaves
        working = max(
            working, max(copies) + replace(turn, room=room_within(device, left - max(copies))).working_bytes()
        )

    stored = Stored.of(state, first)
    states = _BUFFER_BYTES if pool.store is not None and stored.scratch else stored.states
    ram = psutil.Process().memory_info().rss + _OVERHEAD_BYTES + states + turn.learned_bytes()
    # A weight passes through the host when it is hashed.
    ram += held * weights + working if on_cpu else 2 * max(weight.nbytes for weight in model.module.parameters())
    on_device = 0 if on_cpu else (held + loaded) * weights + working
    specs = state.specs
    disk = disk_needed(state, specs)
    read, written, most = (len(specs) * count for count in turn.tokens())

    task = state.stage.task
    dtype = str(model.module.dtype).removeprefix("torch.")
    parts = f"{amount((held + loaded) * weights)} of weights, and {amount(working)} to work in"
    each = amount(Stored.of(state, specs[-1]).whole)
    rows = {
        "models": f"{len(specs)} of {model.module.num_parameters() / 1e9:.3g}B parameters, in {dtype} on {device}",
        "items": f"{len(task.forget):,} forget and {len(task.retain):,} retain, at {len(task.layers)} layers",
        "device memory": "none" if on_cpu else f"{amount(on_device)}: {parts}",
        "RAM": f"{amount(ram)}, with {parts}" if on_cpu else amount(ram),
        "disk": f"{amount(disk)}: {each} a checkpoint, and {amount(stored.scratch)} of scratch"
        if pool.store
        else "none",
        "tokens": f"about {read + written:,}: {read:,} read, and at most {most:,} written",
    }
    notes = _shortages(state, on_device - loaded * weights, free, ram, disk)
    if not on_cpu and free is None:
        notes.append(f"Batches are sized for {_ASSUMED_GPU_BYTES / 1e9:.0f} GB, and shrink on a smaller device.")
    if asked:
        notes.append("The tokens and the disk are the audit's own. Further analyses run more.")
    lines = [f"{name:<15}{value}" for name, value in rows.items()] + [f"Note: {note}" for note in notes]
    return Plan(on_device, ram, disk, read + written, read + most, "\n".join(lines))


def _models_held(state: RunState, asked: Sequence[Plugin]) -> int:
    """At once, of those that are read from files."""
    specs = [spec for spec in state.pool.specs if in_memory(spec.source) is None]
    roles = {spec.role for spec in specs}
    beside = [
        "original" in roles and (any(plugin.needs_original for plugin in asked) or bool(state.pool.loader.bases)),
        "reference" in roles and any(plugin.needs_reference for plugin in asked),
    ]
    return min(len(specs), 1 + sum(beside))


def _shortages(state: RunState, on_device: int, free: int | None, ram: int, disk: int) -> list[str]:
    notes = []
    if free is not None and on_device > free and state.pool.loader.device_map is None:
        notes.append(f"The device has only {amount(free)} free: try device_map='auto'.")
    if ram > (total := psutil.virtual_memory().total):
        notes.append(f"This machine has only {amount(total)} of RAM.")
    if (space := free_disk(state)) is not None and disk > space:
        notes.append(f"The store's disk has only {amount(space)} free, so the audit would be refused.")
    return notes
