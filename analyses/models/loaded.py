"""A model while it is in memory, and what is known of it afterwards."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from vestige.activations.generation.replies import replies_within
from vestige.activations.loading.models import Model
from vestige.activations.store.fingerprint import fingerprint
from vestige.activations.store.shards import Store
from vestige.activations.text.tokens import Encoder
from vestige.analyses.models.specs import Role

Result = TypeVar("Result")


@dataclass(frozen=True)
class Identity:
    """What is known of a loaded model that decides its results, and where it came from."""

    source: str
    fingerprint: str
    dtype: str
    device: str
    stops: Any  # the end tokens in its generation config
    saved_as: str = ""  # the dtype of its files, where it is run in another
    notes: str = ""  # what was assumed of it
    from_files: bool = False  # if not, it is the caller's object, of which a fingerprint does not say all

    @classmethod
    def of(cls, model: Model, saved_as: Any = None) -> "Identity":
        dtype, saved_as = (str(given or "").removeprefix("torch.") for given in (model.module.dtype, saved_as))
        stops = model.module.generation_config.eos_token_id
        return cls(
            model.name, fingerprint(model), dtype, model.device.type, stops, "" if saved_as == dtype else saved_as
        )

    def provenance(self, role: str) -> dict[str, str]:
        known = {name: getattr(self, name) for name in ("source", "fingerprint", "dtype", "device")}
        unusual = {name: getattr(self, name) for name in ("saved_as", "notes") if getattr(self, name)}
        return {"role": role} | known | unusual


@dataclass(frozen=True)
class LoadedModel:
    """What an analysis measures. `model` is the `vestige.Model` that the other public functions take."""

    name: str
    role: Role
    model: Model
    encoder: Encoder
    store: Store | None
    identity: Identity
    _done: dict[Hashable, Any] = field(default_factory=dict, repr=False)

    def once(self, key: Hashable, work: Callable[[], Result]) -> Result:
        """Do the work, unless some analysis has already done it on this model under this key."""
        if key not in self._done:
            self._done[key] = work()
        return self._done[key]

    def replies(self, prompts: Sequence[str], max_new_tokens: int) -> list[str]:
        """Greedy replies, in the audit's template."""
        ids = self.encoder.prompts(list(prompts))
        return replies_within(self.model, self.encoder, ids, max_new_tokens, self.store, f"{self.name}: asking")

    def same_as(self, other: "LoadedModel") -> bool:
        """Whether the two are sure to compute the same. Objects with the same weights need not."""
        if self.identity.from_files and other.identity.from_files:
            return self.identity.fingerprint == other.identity.fingerprint
        return self.model.module is other.model.module

    def free(self) -> None:
        """What was worked out on a model can refer back to it, and would keep its weights in memory."""
        self._done.clear()
