"""The models of an audit, each with its name and role."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from vestige.activations.loading.checkpoints import Checkpoint, run_checkpoints
from vestige.activations.loading.hooks import globally_hooked
from vestige.activations.loading.models import Source, in_memory

Role = Literal["original", "reference", "twin", "unlearned"]
Unlearned = Mapping[str, Source | Sequence[Source]] | Source
Twins = Mapping[str, Source | Sequence[Source]]
References = Source | Twins | Sequence[Source | Twins] | None


@dataclass(frozen=True)
class ModelSpec:
    """What to load, and under which name."""

    name: str
    role: Role
    source: Source
    run: str | None = None  # the name of the training run whose folder it was found in
    step: int | None = None
    base: Source | None = None  # what stands in for an adapter's own base model, which is lost
    notes: tuple[str, ...] = ()  # what was assumed of it
    seed_of: str | None = None  # the method of which it is one seed
    twin: str | None = None  # the name of its own reference

    @property
    def travels(self) -> bool:
        """Whether another process can make the same model from its files alone."""
        return in_memory(self.source) is None and self.base is None and not globally_hooked()

    @property
    def whole_model(self) -> Source:
        """What decides its device and dtype: the stand-in for its base, if it has one."""
        return self.source if self.base is None else self.base

    def by_its_files(self) -> "ModelSpec":
        """As another process needs it. One that does not travel keeps only its name and role."""
        source = str(Checkpoint.named(str(self.source))) if self.travels else ""
        return replace(self, source=source, base=None)


def model_specs(original: Source, unlearned: Unlearned, reference: References) -> list[ModelSpec]:
    """The original first, then the references, the twins and the rest. The caller's own names are never changed."""
    if isinstance(unlearned, list | tuple):
        raise ValueError("give the unlearned models as a dict, with a name for each: {'npo': model}")
    named = dict(unlearned) if isinstance(unlearned, Mapping) else {"unlearned": unlearned}
    if not named or not all(isinstance(name, str) and name for name in named):
        raise ValueError(f"an audit needs at least one unlearned model, each named by a text: got {list(named)}")
    references, twins = _shared_and_twins(reference)
    if unknown := twins.keys() - named.keys():
        raise ValueError(
            f"{min(map(str, unknown))!r} has a reference, but is none of the unlearned models: {list(named)}"
        )
    paired = [pair for name, source in named.items() for pair in _with_twins(name, source, twins.get(name))]

    def unused(name: str) -> str:
        return unused(f"{name} (baseline)") if name in named else name

    specs = [ModelSpec(unused("original"), "original", original)]
    for number, source in enumerate(references, 1):
        name = "reference" if len(references) == 1 else f"reference {number}"
        specs.append(ModelSpec(unused(name), "reference", source))
    specs += {twin.name: twin for _, twin in paired if twin is not None}.values()  # one that is shared comes once
    specs += [spec for spec, _ in paired]
    for name, count in Counter(spec.name for spec in specs).items():
        if count > 1:
            raise ValueError(
                f"{count} models would be named {name!r}, since a run's checkpoints are NAME/STEP: rename one"
            )
    return specs


def _shared_and_twins(reference: References) -> tuple[list[Any], dict[str, Any]]:
    """The references of all the models, and the twins by the name of their own model."""
    if reference is None:
        return [], {}
    entries = reference if isinstance(reference, list | tuple) else [reference]
    shared = []
    twins: dict[str, Any] = {}
    for entry in entries:
        if isinstance(entry, Mapping):
            twins.update(entry)
        else:
            shared.append(entry)
    return shared, twins


def _with_twins(name: str, source: Any, twin: Any) -> list[tuple[ModelSpec, ModelSpec | None]]:
    """One twin serves all of a method's seeds or checkpoints. Several are paired with them in order, or by step."""
    specs = _unlearned(name, source)
    if twin is None:
        return [(spec, None) for spec in specs]
    twin_name = f"{name} (twin)"
    twins = [ModelSpec(spec.name, "twin", spec.source, step=spec.step) for spec in _unlearned(twin_name, twin)]
    if twins[0].step is not None and specs[0].step is None:  # only the twin's folder has checkpoints: take it whole
        twins = [ModelSpec(twin_name, "twin", twin)]
    if len(twins) == 1 and twins[0].step is None:
        twins *= len(specs)
    twin_steps = [spec.step for spec in twins if spec.step]
    if len(twins) != len(specs) or (twin_steps and twin_steps != [spec.step for spec in specs]):
        raise ValueError(f"give {name!r} one reference, or one for each of its {len(specs)} seeds or steps")
    return [(replace(spec, twin=its_twin.name), its_twin) for spec, its_twin in zip(specs, twins, strict=True)]


def _unlearned(name: str, source: Any) -> list[ModelSpec]:
    if not isinstance(source, list | tuple):
        return _checkpoints(name, source)
    if not source:
        raise ValueError(f"the list of seeds of {name!r} is empty")
    return [
        ModelSpec(f"{name}/seed {number}", "unlearned", seed, seed_of=name) for number, seed in enumerate(source, 1)
    ]


def _checkpoints(name: str, source: Source) -> list[ModelSpec]:
    steps = run_checkpoints(str(source)) if isinstance(source, str | os.PathLike) else {}
    if not steps:
        return [ModelSpec(name, "unlearned", source)]
    return [ModelSpec(f"{name}/{step}", "unlearned", path, run=name, step=step) for step, path in steps.items()]
