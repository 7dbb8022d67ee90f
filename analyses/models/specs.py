"""The models of an audit, checked against each other before any weights are read."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from vestige.activations.loading.checkpoints import Checkpoint, run_checkpoints
from vestige.activations.loading.faults import UnfitModel
from vestige.activations.loading.hooks import globally_hooked, is_hooked
from vestige.activations.loading.models import Source, context_length, describe, in_memory, source_name
from vestige.activations.loading.vocabulary import extra_words
from vestige.activations.text.tokens import Encoder, Ids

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
    references: list[Any] = [] if reference is None else [reference]
    if isinstance(reference, list | tuple):
        references = list(reference)
    twins = {name: twin for own in references if isinstance(own, Mapping) for name, twin in own.items()}
    references = [source for source in references if not isinstance(source, Mapping)]
    if unknown := twins.keys() - named.keys():
        raise ValueError(
            f"{min(map(str, unknown))!r} has a reference, but is none of the unlearned models: {list(named)}"
        )
    paired = [pair for name, source in named.items() for pair in _with_twins(name, source, twins.get(name))]

    def unused(name: str) -> str:
        return unused(f"{name} (baseline)") if name in named else name

    specs = [
        ModelSpec(unused("original"), "original", original),
        *(
            ModelSpec(unused("reference" if len(references) == 1 else f"reference {number}"), "reference", source)
            for number, source in enumerate(references, 1)
        ),
        *{twin.name: twin for _, twin in paired if twin is not None}.values(),
        *(spec for spec, _ in paired),
    ]
    for name, count in Counter(spec.name for spec in specs).items():
        if count > 1:
            raise ValueError(
                f"{count} models would be named {name!r}, since a run's checkpoints are NAME/STEP: rename one"
            )
    return specs


def _with_twins(name: str, source: Any, twin: Any) -> list[tuple[ModelSpec, ModelSpec | None]]:
    """One twin serves all of a method's seeds or checkpoints. Several are paired with them in order, or by step."""
    specs = _unlearned(name, source)
    if twin is None:
        return [(spec, None) for spec in specs]
    twins = [ModelSpec(own.name, "twin", own.source, step=own.step) for own in _unlearned(f"{name} (twin)", twin)]
    if twins[0].step is not None and specs[0].step is None:
        twins = [ModelSpec(f"{name} (twin)", "twin", twin)]
    if len(twins) == 1 and twins[0].step is None:
        twins *= len(specs)
    if [own.step for own in twins if own.step] not in ([], [spec.step for spec in specs]) or len(twins) != len(specs):
        raise ValueError(f"give {name!r} one reference, or one for each of its {len(specs)} seeds or steps")
    return [(replace(spec, twin=own.name), own) for spec, own in zip(specs, twins, strict=True)]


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
    found = [ModelSpec(f"{name}/{step}", "unlearned", path, name, step) for step, path in steps.items()]
    return found or [ModelSpec(name, "unlearned", source)]


def with_base(spec: ModelSpec, original: Source, others: Sequence[ModelSpec]) -> ModelSpec:
    """An unlearned adapter whose base model has moved is applied to the original, if none of the `others` has its name.

    A reference never is, since it would then know the answers. Nor is an original with an adapter or a hook of its own
    used, since the adapter may have been trained with that or without.
    """
    if spec.role != "unlearned" or in_memory(spec.source) is not None:
        return spec
    named = Checkpoint.named(str(spec.source)).base
    if named is None or not named.is_lost or not named.may_have_moved_to(source_name(original)):
        return spec
    names = {source_name(other.source) for other in others if other.source is not spec.source}
    if any(named.may_have_moved_to(name) for name in names - {source_name(original)}):
        return spec
    if (loaded := in_memory(original)) is None:
        whole = Checkpoint.named(str(original)).base is None
    else:
        whole = not hasattr(loaded.module, "peft_config") and not is_hooked(loaded.module)
    if not whole:
        return spec
    note = (
        f"The adapter {spec.name!r} names the base model {named}, which is not there, so it is applied to the "
        "original. If it was trained on another model, set base_model_name_or_path in its adapter_config.json."
    )
    return replace(spec, base=original, notes=(*spec.notes, note))


def same_tokenizer(first: Source, second: Source) -> bool:
    """Whether two checkpoints' tokenizers come from the same bytes, which is far quicker to see than to load one."""
    if in_memory(first) is not None or in_memory(second) is not None:
        return False
    a, b = (Checkpoint.named(str(source)) for source in (first, second))
    return bool(files := a.wording()) and files == b.wording() and a.config().model_type == b.config().model_type


def checked(encoder: Encoder, spec: ModelSpec, own_tokenizer: bool, texts: Sequence[str], ids: list[Ids]) -> ModelSpec:
    """Refuse a model that has another shape than the original, or would not read `texts` as its `ids`."""
    first = encoder.tokenizer
    config = encoder.config
    if spec.base is None:
        other_config, other = describe(spec.source, None if own_tokenizer else first, fallback=first)
    else:
        own = Checkpoint.named(str(spec.source)).tokenizer() if own_tokenizer else None
        other_config = config
        other = first if own is None else own
    differ = f"the tokenizers of {spec.name!r} and the original differ"
    if (words := extra_words(first, other)) is None:
        raise UnfitModel(f"{differ} in their vocabularies, so the models cannot be compared token by token")
    untemplated = encoder.chat is True and not other.chat_template
    limits = [(c.vocab_size, context_length(c)) for c in (other_config, config)]
    alike = other is first and limits[0] == limits[1]
    try:
        alike = alike or (not untemplated and Encoder(other, other_config, encoder.chat).prompts(texts) == ids)
    except ValueError as error:  # the original took the same texts
        raise UnfitModel(f"{spec.name!r} cannot take the prompts: {error}") from error
    if not alike:
        raise UnfitModel(f"{differ} in their templates or rules: pass `tokenizer` to use one for all the models")
    shapes = [f"{c.num_hidden_layers} layers of width {c.hidden_size}" for c in (other_config, config)]
    if shapes[0] != shapes[1]:
        raise UnfitModel(f"{spec.name!r} has {shapes[0]}, but the original has {shapes[1]}")
    if not words:
        return spec
    note = (
        f"The tokenizers of {spec.name!r} and the original differ by {len(words)} added words, such as "
        f"{words[0]!r}. The original's is used for both, so an answer that holds one may be misread."
    )
    return replace(spec, notes=(*spec.notes, note))
