"""The models to compare: each is loaded in turn, and known by its fingerprint."""

import json
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from vestige.activations.files.atomic import replacing
from vestige.activations.files.hashing import code_digest, digest
from vestige.activations.loading.checkpoints import Checkpoint
from vestige.activations.loading.devices import named_device
from vestige.activations.loading.faults import ModelFault
from vestige.activations.loading.hooks import globally_hooked
from vestige.activations.loading.models import Loader, in_memory
from vestige.activations.store.pruning import STORE_FORMAT
from vestige.activations.store.shards import Store, StorePath, Trust
from vestige.activations.text.tokens import Encoder
from vestige.analyses.models.checks import checked, same_tokenizer, with_base
from vestige.analyses.models.loaded import Identity, LoadedModel
from vestige.analyses.models.specs import ModelSpec


@dataclass(frozen=True)
class ModelPool:
    """The models to compare, and how to run them."""

    specs: list[ModelSpec]
    encoder: Encoder
    store: StorePath | None
    loader: Loader
    seed: int
    failed: dict[str, str] = field(default_factory=dict)  # why each model that was left out could not be run
    identities: dict[str, Identity] = field(default_factory=dict)  # by stamp, so that no model is hashed twice
    trusts: dict[tuple[str, str], Trust] = field(default_factory=dict)  # by fingerprint, and which model has it

    def check(self, prompts: Sequence[str], share_tokenizer: bool) -> None:
        """Check the models against each other on these prompts, and find each adapter's base. No weights are read."""
        original = self.specs[0].source
        ids = self.encoder.prompts(prompts)
        self.loader.expect(original)
        for place, spec in enumerate(self.specs[1:], 1):
            # A mistyped name should stop the run at once. A broken checkpoint that was found in a folder should not.
            with self.sparing(spec) if spec.run else nullcontext():
                based = with_base(spec, original, self.specs[1:])
                has_own = not share_tokenizer and (based.base is not None or not same_tokenizer(original, spec.source))
                self.specs[place] = checked(self.encoder, based, has_own, prompts, ids)
                self.loader.expect(spec.source, based.base)
            for note in self.specs[place].notes:
                warnings.warn(note, stacklevel=2)

    def load(self, spec: ModelSpec) -> LoadedModel:
        stamp = self._stamp(spec)
        model = self.loader.load(spec.source, self.encoder.tokenizer, spec.base)
        if stamp != self._stamp(spec):  # its files changed while they were read
            stamp = None
        identity = self.identities.get(stamp or "") or self._stamped(stamp) or Identity.of(model, _saved_dtype(spec))
        from_files = in_memory(spec.whole_model) is None
        identity = replace(identity, source=model.name, notes=" ".join(spec.notes), from_files=from_files)
        store = Store.at(self.store, identity.fingerprint, model.name)
        if store:
            which = "files" if from_files else stamp or f"adapter {spec.name}"
            store = Store(store.folder, model, from_files, self._trust(identity.fingerprint, which))
        if stamp and stamp not in self.identities:
            self.identities[stamp] = identity
            if store and in_memory(spec.source) is None:
                _keep_stamp(store, stamp, identity)
        return LoadedModel(spec.name, spec.role, model, self.encoder, store, identity)

    def _trust(self, fingerprint: str, which: str) -> Trust:
        twins = sum(known == fingerprint for known, _ in self.trusts)
        return self.trusts.setdefault((fingerprint, which), Trust(twins))

    @property
    def misled(self) -> bool:
        """Whether a model has been served what later proved to be another's results."""
        return any(trust.misled for trust in self.trusts.values())

    def place(self, spec: ModelSpec) -> torch.device:
        return self.loader.place(spec.whole_model)

    def precision(self, spec: ModelSpec) -> torch.dtype:
        return self.loader.precision(spec.whole_model)

    def identify(self, spec: ModelSpec) -> Identity | None:
        """A model's identity, if that is known without reading its weights from their files."""
        with suppress(ModelFault):  # which is reported when the model is loaded
            if in_memory(spec.source) is not None:
                return self.load(spec).identity
            if self.store is None:
                return None
            if identity := self._stamped(self._stamp(spec)):
                return replace(identity, source=str(spec.source), notes=" ".join(spec.notes))
        return None

    def _stamped(self, stamp: str | None) -> Identity | None:
        """What the store knows of the files with that stamp."""
        if self.store is not None and stamp:
            for path in (Path(self.store).expanduser() / STORE_FORMAT).glob(f"*/stamps/{stamp}.txt"):
                with suppress(ValueError, OSError, TypeError):  # the file is damaged, or has just been pruned
                    return Identity(**json.loads(path.read_bytes()))
        return None

    def _stamp(self, spec: ModelSpec) -> str | None:
        """The same for as long as loading the spec gives the same model."""
        model = in_memory(spec.source)
        if model is not None:
            return f"object {id(model.module)}"
        if spec.base is not None or globally_hooked():
            return None  # its files do not say what it computes
        files = Checkpoint.named(str(spec.source)).stamp()
        loading = vars(replace(self.loader, bases=None))
        return digest([files, loading, torch.cuda.is_available(), code_digest()]) if files else None

    def for_a_worker(self) -> "ModelPool":
        """Without the models that are in this process's memory, and with paths that hold in any working directory."""
        store = self.store and Path(self.store).expanduser().absolute()
        specs = [spec.by_its_files() for spec in self.specs]
        loader = replace(self.loader, bases=None)
        if loader.device is not None and named_device(loader.device).index is not None:
            loader = replace(loader, device=named_device(loader.device).type)  # a task sees only its own GPU
        return replace(self, specs=specs, store=store, loader=loader, identities={}, trusts={})

    @contextmanager
    def sparing(self, spec: ModelSpec) -> Iterator[None]:
        """An unlearned model that is at fault is left out, unless it is the last. Any other error stops the work."""
        try:
            yield
        except ModelFault as error:
            unlearned = {other.name for other in self.specs if other.role == "unlearned"}
            if spec.role != "unlearned" or unlearned <= {spec.name, *self.failed}:
                raise
            self.failed[spec.name] = " ".join(str(error).split())
            warnings.warn(f"{spec.name!r} is left out: {error}", stacklevel=2)

    def failure_notes(self) -> list[str]:
        return [f"{name!r} could not be run, and is left out: {reason}" for name, reason in self.failed.items()]


def _keep_stamp(store: Store, stamp: str, identity: Identity) -> None:
    """So that a later run knows these files without hashing their weights."""
    with suppress(OSError), replacing(store.folder / "stamps" / f"{stamp}.txt") as scratch:
        scratch.write_text(json.dumps(asdict(identity)), encoding="utf-8")


def _saved_dtype(spec: ModelSpec) -> Any:
    source = spec.whole_model
    return Checkpoint.named(str(source)).config().dtype if in_memory(source) is None else None
