"""What a run has settled and found so far. Only the engine changes it, and an analysis sees it through a `Context`."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from vestige.activations.files.hashing import digest
from vestige.activations.store.identity import identity
from vestige.activations.store.shards import Store
from vestige.analyses.audit.first_stage import FirstStage
from vestige.analyses.measuring.probing import Learned, Measured
from vestige.analyses.models.loaded import Identity, LoadedModel
from vestige.analyses.models.pool import ModelPool
from vestige.analyses.models.specs import ModelSpec, Role
from vestige.analyses.results.audit import Audit
from vestige.analyses.results.provenance import Provenance
from vestige.analyses.run import kept


@dataclass(eq=False)
class RunState:
    pool: ModelPool
    confidence: float
    layers_asked: int | Sequence[int] | None = None
    first_stage: FirstStage | None = None  # a suite that runs alone has no items for one

    identities: dict[str, Identity] = field(default_factory=dict)  # of the models met so far
    original: LoadedModel | None = None  # while it is in memory
    probes: Learned | None = None  # what the first stage learned from the original
    learned: dict[str, Any] = field(default_factory=dict)  # and what each analysis did
    shared: dict[Hashable, Any] = field(default_factory=dict)  # the work of `Context.once`
    audit: Audit | None = None
    measured: list[Measured] = field(default_factory=list)  # what the audit was made from

    @property
    def stage(self) -> FirstStage:
        if self.first_stage is None:
            raise ValueError("this analysis needs `forget` and `retain` items")
        return self.first_stage

    @property
    def specs(self) -> list[ModelSpec]:
        """The models that can be run: the original, the references and twins, then the unlearned ones."""
        return [spec for spec in self.pool.specs if spec.name not in self.pool.failed]

    @property
    def roles(self) -> dict[str, Role]:
        """Of the models that the analyses see. Only the first stage runs the twins."""
        return {spec.name: spec.role for spec in self.specs if spec.role != "twin"}

    @property
    def references(self) -> list[ModelSpec]:
        return [spec for spec in self.specs if spec.role == "reference"]

    @property
    def provenance(self) -> Provenance:
        return {spec.name: self.identities[spec.name].provenance(spec.role) for spec in self.specs}

    def remembered(self, key: str | None, work: Callable[[], Any]) -> Any:
        """For work on all the models' results, which is kept in the original's store."""
        original = self.identities.get(self.pool.specs[0].name)
        store = Store.at(self.pool.store, original.fingerprint, original.source) if original else None
        return kept.once(store, key, work)

    def release_original(self) -> None:
        if self.original is not None:
            self.original.free()
        self.original = None

    def follow_openings(self, replies: Sequence[str]) -> bool:
        """Put the candidates after the openings of the original's replies, unless they are there. Says if they moved.

        The `identity` stays, since the openings follow from the original, which every key names.
        """
        if not replies or self.stage.task.original_replies:
            return False
        if self.pool.store is not None:
            _ = self.identity
        self.first_stage = replace(self.stage, task=self.stage.task.after(replies))
        self.shared.clear()
        return True

    @cached_property
    def identity(self) -> str | None:
        """A hash of all in the run that a measurement can depend on, or None if the probe or judge has no key."""
        encoder = self.pool.encoder
        tokenizer = encoder.tokenizer
        words = [tokenizer.backend_tokenizer.to_str(), tokenizer.eos_token_id, tokenizer.clean_up_tokenization_spaces]
        template = [encoder.chat, tokenizer.chat_template, tokenizer.special_tokens_map, encoder.end_of_answer()]
        settings = [words, template, self.pool.seed, self.confidence, self.layers_asked]
        if self.first_stage is None:
            return digest(settings)
        task = self.first_stage.task
        plugins = identity([self.first_stage.probe, task.forget.judge])
        if plugins is None:
            return None
        return digest([settings, task.identity, plugins])

    def key(self, work: Any, spec: ModelSpec, model: Identity) -> str | None:
        """What some `work` on a model is kept under, in that model's store. `work` is plain data that describes it.

        There is no key if it rests on a model in memory, since no sample could vouch for all that was done with that.
        """
        original = model if spec.role == "original" else self.identities[self.pool.specs[0].name]
        if self.identity is None or not (model.from_files and original.from_files):
            return None
        models = [original.fingerprint, original.stops, model.stops, spec.name, spec.role]
        return digest([work, self.identity, models])
