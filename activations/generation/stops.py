"""The tokens that end a reply."""

from typing import Any

from vestige.activations.loading.models import Model
from vestige.activations.text.tokens import Encoder


def stop_tokens(model: Model, encoder: Encoder) -> list[int]:
    """The checkpoint's and the tokenizer's EOS, and the template's end of turn unless that can also end a thought."""
    declared = model.module.generation_config.eos_token_id
    stops = set(declared) if isinstance(declared, list) else {declared}
    stops.add(encoder.tokenizer.eos_token_id)
    for end in encoder.end_of_answer():
        if end not in stops and not encoder.thoughts.ends_a_thought(end):
            stops.add(end)
    return sorted(stop for stop in stops if stop is not None)


def line_ends(tokenizer: Any) -> list[int]:
    """The tokens that are a line break and nothing else."""
    encoded = tokenizer(["\n", "\n\n"], add_special_tokens=False)["input_ids"]
    return [ids[-1] for ids in encoded if ids and set(tokenizer.decode(ids[-1:])) == {"\n"}]
