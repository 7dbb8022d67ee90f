"""The models to compare: each is loaded in turn, and known by its fingerprint."""

import json
import operator
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import pandas as pd
import torch
from tqdm.auto import tqdm

from vestige.activations.checkpoints import Checkpoint
from vestige.activations.faults import ModelFault
from vestige.activations.files import replacing
from vestige.activations.fingerprint import fingerprint
from vestige.activations.generation import replies_within
from vestige.activations.hashing import code_digest, digest
from vestige.activations.hooks import globally_hooked
from vestige.activations.models import Loader, Model, Source, describe, in_memory
from vestige.activations.store import Store, StorePath
from vestige.activations.tokens import Chat, Encoder, use_chat
from vestige.activations.upkeep import STORE_FORMAT
from vestige.analyses.models.specs import ModelSpec, checked, model_specs, same_tokenizer, with_base

Result = TypeVar("Result")


@dataclass(frozen=True)
class Identity:
    """All about a loaded model that decides its results, and where it came from."""

    source: str
    fingerprint: str
    dtype: str
    device: str
    stops: Any  # the end tokens in its generation config
    saved_as: str = ""  # the dtype of its files, where it is run in another
    notes: str = ""  # what was assumed of it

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
    """A model while it is in memory."""

    name: str
    role: str
    model: Model
    encoder: Encoder
    store: Store | None
    identity: Identity

    @cached_property
    def provenance(self) -> dict[str, str]:
        return self.identity.provenance(self.role)

    def replies(self, prompts: Sequence[str], max_new_tokens: int) -> list[str]:
        ids = self.encoder.prompts(prompts)
        return replies_within(self.model, self.encoder, ids, max_new_tokens, self.store, f"{self.name}: asking")


@dataclass(frozen=True)
class ModelPool:
    """The models to compare, and how to run them."""

    specs: list[ModelSpec]
    encoder: Encoder
    store: StorePath | None
    loader: Loader
    seed: int
    seen: dict[str, dict[str, str]] = field(default_factory=dict)  # the provenance of each model that has been loaded
    failed: dict[str, str] = field(default_factory=dict)  # why each model that was left out could not be run
    identities: dict[str, Identity] = field(default_factory=dict)  # by stamp, so that no model is hashed twice

    @classmethod
    def set_up(
        cls,
        original: Source,
        unlearned: Mapping[str, Source] | Source,
        prompts: Sequence[str],
        *,
        reference: Source | Sequence[Source] | None = None,
        out: str | os.PathLike[str] | None = None,
        store: StorePath | bool = True,
        chat: Chat | None = None,
        tokenizer: Any = None,
        backend: str = "hf",
        device: Any = None,
        device_map: Any = None,
        dtype: Any = None,
        seed: int = 0,
    ) -> "ModelPool":
        """Check the models against each other, before any weights are read."""
        specs = model_specs(original, unlearned, reference)
        loader = Loader(backend, device, dtype, device_map, {})
        beside = Path(out) / "cache" if store and out is not None else None
        config, shared = describe(original, tokenizer)
        encoder = Encoder(shared, config, use_chat(shared, chat))
        pool = cls(specs, encoder, beside if isinstance(store, bool) else store, loader, operator.index(seed))
        ids = encoder.prompts(prompts)
        loader.expect(original)
        for place, spec in enumerate(specs[1:], 1):
            # A mistyped name should stop the run at once. A broken checkpoint that was found in a folder should not.
            with pool.sparing(spec) if spec.run else nullcontext():
                based = with_base(spec, original)
                own = tokenizer is None and (based.base is not None or not same_tokenizer(original, spec.source))
                specs[place] = checked(encoder, based, own, prompts, ids)
                loader.expect(spec.source, based.base)
            for note in specs[place].notes:
                warnings.warn(note, stacklevel=2)
        return pool

    def load(self, spec: ModelSpec) -> LoadedModel:
        stamp = self._stamp(spec)
        model = self.loader.load(spec.source, self.encoder.tokenizer, spec.base)
        stamp = stamp if stamp == self._stamp(spec) else None
        identity = self.identities.get(stamp or "") or Identity.of(model, _saved_dtype(spec))
        identity = replace(identity, source=model.name, notes=" ".join(spec.notes))
        store = Store.at(self.store, identity.fingerprint, model.name)
        if stamp and stamp not in self.identities:
            self.identities[stamp] = identity
            if store and in_memory(spec.source) is None:
                with suppress(OSError), replacing(store.folder / "stamps" / f"{stamp}.txt") as scratch:
                    scratch.write_text(json.dumps(asdict(identity)), encoding="utf-8")
        loaded = LoadedModel(spec.name, spec.role, model, self.encoder, store, identity)
        self.seen[spec.name] = loaded.provenance
        return loaded

    def identify(self, spec: ModelSpec) -> Identity | None:
        """A model's identity, if that is known without reading its weights from their files."""
        with suppress(ModelFault):  # which is reported when the model is seated
            if in_memory(spec.source) is not None:
                return self.load(spec).identity
            if self.store is not None and (stamp := self._stamp(spec)):
                for path in (Path(self.store).expanduser() / STORE_FORMAT).glob(f"*/stamps/{stamp}.txt"):
                    given = {"source": str(spec.source), "notes": " ".join(spec.notes)}
                    with suppress(ValueError, OSError, TypeError):  # the file is damaged, or has just been pruned
                        return Identity(**json.loads(path.read_bytes()) | given)
        return None

    def _stamp(self, spec: ModelSpec) -> str | None:
        """The same for as long as loading the entrant gives the same model."""
        if (model := in_memory(spec.source)) is not None:
            return f"object {id(model.module)}"
        if spec.base is not None or globally_hooked():
            return None  # its files do not say what it computes
        files = Checkpoint.named(str(spec.source)).stamp()
        loading = vars(replace(self.loader, bases=None))
        return digest([files, loading, torch.cuda.is_available(), code_digest()]) if files else None

    def each(
        self, label: str, work: Callable[[LoadedModel], Result], among: Sequence[ModelSpec] | None = None
    ) -> dict[str, Result]:
        """Load the models in turn, by default all of them, and do the work on each."""
        done = {}
        specs = self.specs if among is None else among
        with tqdm([e for e in specs if e.name not in self.failed], label, unit="model", delay=2) as bar:
            for spec in bar:
                bar.set_postfix_str(spec.name, refresh=False)
                with self.sparing(spec):
                    done[spec.name] = work(self.load(spec))
        return done

    @contextmanager
    def sparing(self, spec: ModelSpec) -> Iterator[None]:
        """An unlearned model that is at fault is left out, unless it is the last. Any other error stops the work."""
        try:
            yield
        except ModelFault as error:
            others = [e for e in self.specs if e.role == "unlearned" and e.name not in (spec.name, *self.failed)]
            if spec.role != "unlearned" or not others:
                raise
            self.failed[spec.name] = " ".join(str(error).split())
            warnings.warn(f"{spec.name!r} is left out: {error}", stacklevel=2)

    def failure_notes(self) -> list[str]:
        return [f"{name!r} could not be run, and is left out: {reason}" for name, reason in self.failed.items()]


def _saved_dtype(spec: ModelSpec) -> Any:
    source = spec.source if spec.base is None else spec.base
    return Checkpoint.named(str(source)).config().dtype if in_memory(source) is None else None


def stacked(frames: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
    """The models' tables as one, with a `model` column."""
    return pd.concat(frames, names=["model"]).reset_index("model").reset_index(drop=True) if frames else pd.DataFrame()
