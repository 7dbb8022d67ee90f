"""The models of an audit, checked against each other before any weights are read."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from vestige.activations.checkpoints import Checkpoint, run_checkpoints
from vestige.activations.models import Source, context_length, describe, in_memory
from vestige.activations.tokens import Encoder, Ids


@dataclass(frozen=True)
class Entrant:
    name: str
    role: str  # "original", "reference" or "unlearned"
    source: Source
    run: str | None = None  # the name of the training run whose folder it was found in
    step: int | None = None


def line_up(
    original: Source, unlearned: Mapping[str, Source] | Source, reference: Source | Sequence[Source] | None
) -> list[Entrant]:
    """The original first, then the references, then the rest. The caller's own names are never changed."""
    if isinstance(unlearned, list | tuple):
        raise ValueError("give the unlearned models as a dict, with a name for each: {'npo': model}")
    named = dict(unlearned) if isinstance(unlearned, Mapping) else {"unlearned": unlearned}
    if not named or not all(isinstance(name, str) and name for name in named):
        raise ValueError(f"an audit needs at least one unlearned model, each named by a text: got {list(named)}")
    references: list[Any] = [] if reference is None else [reference]
    if isinstance(reference, list | tuple):
        references = list(reference)

    def unused(name: str) -> str:
        return unused(f"{name} (baseline)") if name in named else name

    return [
        Entrant(unused("original"), "original", original),
        *(
            Entrant(unused("reference" if len(references) == 1 else f"reference {number}"), "reference", source)
            for number, source in enumerate(references, 1)
        ),
        *(entrant for name, source in named.items() for entrant in _checkpoints(name, source)),
    ]


def _checkpoints(name: str, source: Source) -> list[Entrant]:
    steps = run_checkpoints(str(source)) if isinstance(source, str | os.PathLike) else {}
    found = [Entrant(f"{name}/{step}", "unlearned", path, name, step) for step, path in steps.items()]
    return found or [Entrant(name, "unlearned", source)]


def same_tokenizer(first: Source, second: Source) -> bool:
    """Whether two checkpoints' tokenizers come from the same bytes, which is far quicker to see than to load one."""
    if in_memory(first) is not None or in_memory(second) is not None:
        return False
    a, b = (Checkpoint.named(str(source)) for source in (first, second))
    return bool(files := a.wording()) and files == b.wording() and a.config().model_type == b.config().model_type


def check_against(
    encoder: Encoder, entrant: Entrant, own_tokenizer: bool, texts: Sequence[str], ids: list[Ids]
) -> None:
    """Refuse a model that has another shape than the original, or would not read `texts` as its `ids`."""
    first, config = encoder.tokenizer, encoder.config
    other_config, other = describe(entrant.source, None if own_tokenizer else first, fallback=first)
    differ = f"the tokenizers of {entrant.name!r} and the original differ"
    if other is not first and other.get_vocab() != first.get_vocab():
        raise ValueError(f"{differ} in their vocabularies, so the models cannot be compared token by token")
    untemplated = encoder.chat is True and not other.chat_template
    limits = [(c.vocab_size, context_length(c)) for c in (other_config, config)]
    alike = other is first and limits[0] == limits[1]
    if untemplated or not (alike or Encoder(other, other_config, encoder.chat).prompts(texts) == ids):
        raise ValueError(f"{differ} in their templates or rules: pass `tokenizer` to use one for all the models")
    shapes = [f"{c.num_hidden_layers} layers of width {c.hidden_size}" for c in (other_config, config)]
    if shapes[0] != shapes[1]:
        raise ValueError(f"{entrant.name!r} has {shapes[0]}, but the original has {shapes[1]}")
