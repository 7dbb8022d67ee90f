"""One way to ask a model for text, whether it runs here or behind an endpoint."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Protocol

from vestige.activations.generation.replies import replies_within, sampled_lines
from vestige.activations.loading.models import Model, Source, describe, load, source_name
from vestige.activations.text.tokens import Encoder, use_chat
from vestige.suites.grading.clients.endpoint import Endpoint, usable_texts

# At 1, a small model's lines wander too far from any question.
TEMPERATURE = 0.7


class Client(Protocol):
    """A model that a judge or a writer puts prompts to."""

    is_remote: ClassVar[bool]

    @property
    def model(self) -> str:
        """Its name, for messages and records."""

    def complete(
        self, prompts: Sequence[str], max_tokens: int, seed: int | None, suffices: Callable[[str], bool]
    ) -> list[str | None]:
        """Each prompt's reply, which is greedy unless there is a `seed`.

        It is None if the request failed, unless the text that did arrive `suffices`.
        """

    def prepare(self, trial: Callable[[], object]) -> None:
        """Raise now if the model cannot be used. `trial` makes one request, if nothing less would show that."""


def as_client(source: Source | Endpoint) -> Client:
    return EndpointClient(source) if isinstance(source, Endpoint) else LocalClient(source)


@dataclass(frozen=True)
class EndpointClient:
    endpoint: Endpoint

    is_remote: ClassVar[bool] = True

    @property
    def model(self) -> str:
        return self.endpoint.model

    def complete(
        self, prompts: Sequence[str], max_tokens: int, seed: int | None, suffices: Callable[[str], bool]
    ) -> list[str | None]:
        return usable_texts(self.endpoint, prompts, max_tokens, seed, suffices)

    def prepare(self, trial: Callable[[], object]) -> None:
        trial()


@dataclass(frozen=True)
class LocalClient:
    """The source is checked at once, but its weights are not read until it is first asked."""

    source: Source

    is_remote: ClassVar[bool] = False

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

    def complete(
        self, prompts: Sequence[str], max_tokens: int, seed: int | None, suffices: Callable[[str], bool]
    ) -> list[str | None]:
        """No request fails here. With a `seed`, it samples the rest of the prompt's line, with no chat template."""
        if not prompts:
            return []
        model = self.loaded
        if seed is not None:
            return list(sampled_lines(model, prompts, max_tokens, TEMPERATURE, seed))
        encoder = Encoder(model.tokenizer, model.config, use_chat(model.tokenizer, None))
        return list(replies_within(model, encoder, encoder.prompts(prompts), max_tokens))

    def prepare(self, trial: Callable[[], object]) -> None:
        _ = self.loaded
