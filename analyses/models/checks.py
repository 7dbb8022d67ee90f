"""Check each model against the original, before any weights are read."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from vestige.activations.loading.checkpoints import Checkpoint
from vestige.activations.loading.faults import UnfitModel
from vestige.activations.loading.hooks import is_hooked
from vestige.activations.loading.models import Source, context_length, describe, in_memory, source_name
from vestige.activations.loading.vocabulary import extra_words
from vestige.activations.text.tokens import Encoder, Ids
from vestige.analyses.models.specs import ModelSpec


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
    if not _is_plain(original):
        return spec
    note = (
        f"The adapter {spec.name!r} names the base model {named}, which is not there, so it is applied to the "
        "original. If it was trained on another model, set base_model_name_or_path in its adapter_config.json."
    )
    return replace(spec, base=original, notes=(*spec.notes, note))


def _is_plain(source: Source) -> bool:
    """Whether it has no adapter or hook of its own."""
    loaded = in_memory(source)
    if loaded is None:
        return Checkpoint.named(str(source)).base is None
    return not hasattr(loaded.module, "peft_config") and not is_hooked(loaded.module)


def same_tokenizer(first: Source, second: Source) -> bool:
    """Whether two checkpoints' tokenizers come from the same bytes, which is far quicker to see than to load one."""
    if in_memory(first) is not None or in_memory(second) is not None:
        return False
    one = Checkpoint.named(str(first))
    other = Checkpoint.named(str(second))
    files = one.tokenizer_checksums()
    return bool(files) and files == other.tokenizer_checksums() and one.config().model_type == other.config().model_type


def checked(encoder: Encoder, spec: ModelSpec, own_tokenizer: bool, texts: Sequence[str], ids: list[Ids]) -> ModelSpec:
    """Refuse a model that has another shape than the original, or would not read `texts` as its `ids`."""
    config, tokenizer = _config_and_tokenizer(encoder, spec, own_tokenizer)
    differ = f"the tokenizers of {spec.name!r} and the original differ"
    added_words = extra_words(encoder.tokenizer, tokenizer)
    if added_words is None:
        raise UnfitModel(f"{differ} in their vocabularies, so the models cannot be compared token by token")
    try:
        reads_alike = _reads_alike(encoder, config, tokenizer, texts, ids)
    except ValueError as error:  # the original took the same texts
        raise UnfitModel(f"{spec.name!r} cannot take the prompts: {error}") from error
    if not reads_alike:
        raise UnfitModel(f"{differ} in their templates or rules: pass `tokenizer` to use one for all the models")
    if _shape(config) != _shape(encoder.config):
        raise UnfitModel(f"{spec.name!r} has {_shape(config)}, but the original has {_shape(encoder.config)}")
    if not added_words:
        return spec
    note = (
        f"The tokenizers of {spec.name!r} and the original differ by {len(added_words)} added words, such as "
        f"{added_words[0]!r}. The original's is used for both, so an answer that holds one may be misread."
    )
    return replace(spec, notes=(*spec.notes, note))


def _config_and_tokenizer(encoder: Encoder, spec: ModelSpec, own_tokenizer: bool) -> tuple[Any, Any]:
    """The original's tokenizer stands in where the model has none of its own, or that is not to be used."""
    if spec.base is None:
        return describe(spec.source, None if own_tokenizer else encoder.tokenizer, fallback=encoder.tokenizer)
    tokenizer = Checkpoint.named(str(spec.source)).tokenizer() if own_tokenizer else None
    return encoder.config, encoder.tokenizer if tokenizer is None else tokenizer


def _reads_alike(encoder: Encoder, config: Any, tokenizer: Any, texts: Sequence[str], ids: list[Ids]) -> bool:
    if tokenizer is encoder.tokenizer and _limits(config) == _limits(encoder.config):
        return True
    if encoder.chat is True and not tokenizer.chat_template:
        return False
    return Encoder(tokenizer, config, encoder.chat).prompts(texts) == ids


def _limits(config: Any) -> tuple[int, int | None]:
    return config.vocab_size, context_length(config)


def _shape(config: Any) -> str:
    return f"{config.num_hidden_layers} layers of width {config.hidden_size}"
