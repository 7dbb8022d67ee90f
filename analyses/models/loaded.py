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
        dtype = str(model.module.dtype).removeprefix("torch.")
        saved_as = str(saved_as or "").removeprefix("torch.")
        return cls(
            source=model.name,
            fingerprint=fingerprint(model),
            dtype=dtype,
            device=model.device.type,
            stops=model.module.generation_config.eos_token_id,
            saved_as="" if saved_as == dtype else saved_as,
        )

    def provenance(self, role: str) -> dict[str, str]:
        known = {name: getattr(self, name) for name in ("source", "fingerprint", "dtype", "device")}
        unusual = {name: getattr(self, name) for name in ("saved_as", "notes") if getattr(self, name)}
        return {"role": role} | known | unusual


@dataclass(frozen=True)
class LoadedModel:
    """A model while it is in memory, as an analysis is handed it. Keep no reference to it, or it stays there.

    Attributes
    ----------
    name
        Its name in the tables.
    role
        "original", "reference", "twin" or "unlearned".
    model
        The `Model` that the other public functions take.
    encoder
        Turns texts into tokens, in the run's template.
    store
        Where its results are kept for a rerun, or None.
    identity
        Its source, fingerprint, dtype and device.
    """

    name: str
    role: Role
    model: Model
    encoder: Encoder
    store: Store | None
    identity: Identity
    _done: dict[Hashable, Any] = field(default_factory=dict, repr=False)

    def once(self, key: Hashable, work: Callable[[], Result]) -> Result:
        """Do the work, unless some analysis has already done it on this model under this key.

        Parameters
        ----------
        key
            It must stand for all that decides the result, apart from the model.
        work
            A function with no arguments.

        Returns
        -------
        object
            What `work` returned the first time. Analyses share it, so do not change it.
        """
        if key not in self._done:
            self._done[key] = work()
        return self._done[key]

    def replies(self, prompts: Sequence[str], max_new_tokens: int) -> list[str]:
        """Reply greedily to each prompt, in the run's template. The store keeps the replies.

        Parameters
        ----------
        prompts
            The texts to ask.
        max_new_tokens
            The longest that a reply may be, where the context has room for it.

        Returns
        -------
        list of str
            A reply for each prompt.
        """
        ids = self.encoder.prompts(list(prompts))
        return replies_within(self.model, self.encoder, ids, max_new_tokens, self.store, f"{self.name}: asking")

    def same_as(self, other: "LoadedModel") -> bool:
        """Say whether two models are sure to compute the same. Objects with the same weights need not.

        Parameters
        ----------
        other
            The model to compare with.

        Returns
        -------
        bool
            True for the same object, and for two that were loaded from files and have the same fingerprint.
        """
        if self.identity.from_files and other.identity.from_files:
            return self.identity.fingerprint == other.identity.fingerprint
        return self.model.module is other.model.module

    def free(self) -> None:
        """Drop what `once` has kept, which could hold the weights in memory. The run calls this itself."""
        self._done.clear()
