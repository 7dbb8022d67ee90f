"""What an audit will need, from the configs and the items alone."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import psutil

from vestige.activations.forward.memory import free_bytes, room_within
from vestige.activations.loading.checkpoints import without_weights
from vestige.activations.loading.models import Source, in_memory
from vestige.analyses.models.specs import Unlearned
from vestige.analyses.run.context import Context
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
_COPIES_OF_STATES = 3  # that an analysis holds in float32: the original's, the model's and their difference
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
        As for `audit`. One of your own counts by its `workload`.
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
        `most_tokens` bounds those of the audit itself.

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
    largest = max(pool.specs, key=lambda spec: pool.precision(spec).itemsize)
    model = skeleton(copy.deepcopy(pool.encoder.config), pool.precision(largest))
    count = model.module.num_parameters()
    objects = {id(given.module): given for spec in pool.specs if (given := in_memory(spec.source)) is not None}
    loaded = sum(map(weight_bytes, objects.values()))
    free = free_bytes(device)
    room = _ASSUMED_GPU_BYTES - loaded if free is None else free
    turn = Footprint(state.stage.probing, model, device, room_within(device, room - weight_bytes(model)))

    @cache
    def working_in(left: int) -> int:
        return replace(turn, room=left).working_bytes()

    def peak(running: Sequence[Plugin]) -> tuple[int, int]:
        """The weights and the working memory. Batches are sized for what the weights and any copy leave."""
        held = _weights_held(state, asked, running, count)
        copied = _largest_copy(state, running, turn)
        return held, copied + working_in(room_within(device, room - held - copied))

    weights, working = max(map(peak, [[], *([plugin] for plugin in asked)]), key=sum)
    specs = state.specs
    further = _Further.of(state, asked, model.width)
    stored = Stored.of(state, first)
    states = _BUFFER_BYTES if pool.store is not None and stored.scratch else stored.states
    ram = psutil.Process().memory_info().rss + _OVERHEAD_BYTES + states + turn.learned_bytes() + further.ram
    # A weight passes through the host when it is hashed.
    ram += weights + working if on_cpu else 2 * max(weight.nbytes for weight in model.module.parameters())
    on_device = 0 if on_cpu else weights + loaded + working
    audits_disk = disk_needed(state, specs)
    disk = audits_disk + (further.disk if pool.store is not None else 0)
    read, written, most = (len(specs) * tokens for tokens in turn.tokens())

    task = state.stage.task
    dtypes = " and ".join(dict.fromkeys(str(pool.precision(spec)).removeprefix("torch.") for spec in specs))
    parts = f"{amount(weights + loaded)} of weights, and {amount(working)} to work in"
    on_disk = f"{amount(Stored.of(state, specs[-1]).whole)} a checkpoint, and {amount(stored.scratch)} of scratch"
    if disk > audits_disk:
        on_disk += f", and {amount(further.disk)} for the analyses"
    rows = {
        "models": f"{len(specs)} of {count / 1e9:.3g}B parameters, in {dtypes} on {device}",
        "items": f"{len(task.forget):,} forget and {len(task.retain):,} retain, at {len(task.layers)} layers",
        "device memory": "none" if on_cpu else f"{amount(on_device)}: {parts}",
        "RAM": f"{amount(ram)}, with {parts}" if on_cpu else amount(ram),
        "disk": f"{amount(disk)}: {on_disk}" if pool.store else "none",
        "tokens": f"about {read + written:,}: {read:,} read, and at most {most:,} written",
        **{name: f"about {tokens:,} more tokens" for name, tokens in further.tokens.items()},
    }
    notes = _shortages(state, on_device - loaded, free, ram, disk)
    if not on_cpu and free is None:
        notes.append(f"Batches are sized for {_ASSUMED_GPU_BYTES / 1e9:.0f} GB, and shrink on a smaller device.")
    notes += [f"The {name} analysis declares no `workload`, so it is not counted." for name in further.uncounted]
    lines = [f"{name:<14} {value}" for name, value in rows.items()] + [f"Note: {note}" for note in notes]
    more = sum(further.tokens.values())
    return Plan(on_device, ram, disk, read + written + more, read + most + more, "\n".join(lines))


@dataclass(frozen=True)
class _Further:
    """What the analyses add to the audit, over all the models."""

    tokens: dict[str, int]  # by analysis
    disk: int
    ram: int
    uncounted: list[str]

    @classmethod
    def of(cls, state: RunState, asked: Sequence[Plugin], width: int) -> "_Further":
        context = Context(state)
        specs = [spec for spec in state.specs if spec.role != "twin"]
        tokens = {}
        disk = 0.0
        held = 0.0
        for plugin in asked:
            by_role = {role: plugin.workload(role, context) for role in {spec.role for spec in specs}}
            loads = [(spec, load) for spec in specs if (load := by_role[spec.role]) is not None]
            if loads:
                tokens[plugin.name] = round(sum(run for _, (run, _) in loads))
                disk += sum(states * state.pool.precision(spec).itemsize for spec, (_, states) in loads)
                held += max(states for _, (_, states) in loads)
        uncounted = [plugin.name for plugin in asked if plugin.name not in tokens]
        return cls(tokens, round(disk * width), round(held * width * 4 * _COPIES_OF_STATES), uncounted)


def _weights_held(state: RunState, asked: Sequence[Plugin], running: Sequence[Plugin], count: int) -> int:
    """The most bytes at once, of the models that are read from files. Each has `count` parameters."""
    pool = state.pool
    sizes = {spec.name: count * pool.precision(spec).itemsize for spec in pool.specs if in_memory(spec.source) is None}
    beside = []
    if any(plugin.needs_original for plugin in asked) or pool.loader.bases:
        beside.append(pool.specs[0].name)
    if any(plugin.needs_reference for plugin in running):
        beside += [spec.name for spec in state.references[:1]]
    others = [size for name, size in sizes.items() if name not in beside]
    return sum(sizes.get(name, 0) for name in beside) + max(others, default=0)


def _largest_copy(state: RunState, asked: Sequence[Plugin], turn: Footprint) -> int:
    """Of a model that is rounded or tuned. To take an adapter apart, it is first merged in float32."""
    copies = [weight_bytes(turn.model) for plugin in asked if plugin.copies_weights]
    trainings = [plugin.trains_with for plugin in asked if plugin.trains_with]
    copies += [turn.training_bytes(relearning(training, turn.model)) for training in trainings]
    if state.pool.loader.bases and any(plugin.name == "locate" for plugin in asked):
        copies.append(4 * turn.model.module.num_parameters())
    return max(copies, default=0)


def _shortages(state: RunState, on_device: int, free: int | None, ram: int, disk: int) -> list[str]:
    notes = []
    room = _ASSUMED_GPU_BYTES if free is None else free
    if on_device > room and state.pool.loader.device_map is None:
        notes.append(f"That is more than {amount(room)}: try dtype='bfloat16', or device_map='auto'.")
    if ram > (total := psutil.virtual_memory().total):
        notes.append(f"This machine has only {amount(total)} of RAM.")
    if (space := free_disk(state)) is not None and disk > space:
        notes.append(f"The store's disk has only {amount(space)} free, so the audit would be refused.")
    return notes
