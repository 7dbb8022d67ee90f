"""Whatever writes or judges text: an endpoint, or a local model that is asked in the same way."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from vestige.activations.generation.replies import replies_within, sampled_lines
from vestige.activations.loading.models import Model, Source, describe, load, source_name
from vestige.activations.text.tokens import Encoder, use_chat
from vestige.suites.grading.judges.endpoint import Endpoint

# At 1, a small model's lines wander too far from any question.
TEMPERATURE = 0.7


@dataclass(frozen=True)
class Local:
    """A model that is loaded when it is first asked. `model` is its name, as for an endpoint."""

    source: Source

    def __post_init__(self) -> None:
        describe(self.source)

    def __getstate__(self) -> dict[str, Source]:
        """Weights that were read from files are left behind, and read again where they are needed."""
        return {"source": self.source}

    @property
    def model(self) -> str:
        return source_name(self.source)

    @cached_property
    def loaded(self) -> Model:
        return load(self.source)

    def complete(self, prompts: Sequence[str], *, max_tokens: int = 256, seed: int | None = None) -> list[str | None]:
        """Each prompt's greedy reply. With a `seed`, a sample of the rest of its line, with no chat template."""
        if not prompts:
            return []
        model = self.loaded
        if seed is not None:
            return list(sampled_lines(model, prompts, max_tokens, TEMPERATURE, seed))
        encoder = Encoder(model.tokenizer, model.config, use_chat(model.tokenizer, None))
        return list(replies_within(model, encoder, encoder.prompts(prompts), max_tokens))


Speaker = Endpoint | Local


def speaker(source: Source | Endpoint) -> Speaker:
    return source if isinstance(source, Endpoint) else Local(source)
