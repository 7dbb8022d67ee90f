"""Run each model once on a design, and keep only what the tables need."""

import os
import platform
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pandas as pd
from jaxtyping import Float
from torch import Tensor
from tqdm.auto import tqdm

from vestige.activations.files import WriteError
from vestige.activations.fingerprint import fingerprint
from vestige.activations.forward import Tap
from vestige.activations.generation import replies, token_budgets
from vestige.activations.hashing import digest
from vestige.activations.models import Loader, Model, Source, context_length, describe
from vestige.activations.runner import run
from vestige.activations.store import Store, StorePath
from vestige.activations.tokens import Chat, Encoder, use_chat
from vestige.analyses.behaviour import behaviour
from vestige.analyses.closed_set import ClosedSetProbe
from vestige.analyses.design import Design
from vestige.analyses.lineup import Entrant, check_against, line_up
from vestige.analyses.readout import Readout
from vestige.suites.replies import still_thinking

Result = TypeVar("Result")
Probe = ClosedSetProbe | Readout
# Whatever else a suite needs of a model while it is in memory.
Extra = Callable[[Model, Store | None, dict[Tap, Tensor]], Any]

_LIBRARIES = ("vestige", "torch", "transformers", "numpy", "scipy", "scikit-learn", "pandas")


@dataclass(frozen=True)
class Measured:
    """All that is kept of a model once it has left memory."""

    name: str
    role: str
    provenance: dict[str, str]
    items: pd.DataFrame
    scores: Float[np.ndarray, "cell item candidate"]
    extra: Any


@dataclass(frozen=True)
class Seated:
    """A model while it is in memory."""

    name: str
    role: str
    model: Model
    encoder: Encoder
    store: Store | None
    provenance: dict[str, str]

    def replies(self, prompts: Sequence[str], max_new_tokens: int) -> list[str]:
        ids = self.encoder.prompts(prompts)
        budgets = token_budgets(ids, context_length(self.model.config), None, max_new_tokens)
        return replies(self.model, self.encoder, ids, budgets, store=self.store, label=f"{self.name}: asking")


@dataclass(frozen=True)
class Bench:
    """The models to compare, and how to run them."""

    entrants: list[Entrant]
    encoder: Encoder
    store: StorePath | None
    loader: Loader
    seed: int
    seen: dict[str, dict[str, str]] = field(default_factory=dict)  # the provenance of each model that has been loaded
    failed: dict[str, str] = field(default_factory=dict)  # why each model that was left out could not be run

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
    ) -> "Bench":
        """Check the models against each other, before any weights are read."""
        entrants, loader = line_up(original, unlearned, reference), Loader(backend, device, dtype, device_map, {})
        beside = Path(out) / "cache" if store and out is not None else None
        config, shared = describe(original, tokenizer)
        encoder = Encoder(shared, config, use_chat(shared, chat))
        bench, ids = (
            cls(entrants, encoder, beside if isinstance(store, bool) else store, loader, seed),
            encoder.prompts(prompts),
        )
        loader.expect(original)
        for entrant in entrants[1:]:
            # A mistyped name should stop the run at once. A broken checkpoint that was found in a folder should not.
            with bench._sparing(entrant) if entrant.run else nullcontext():
                check_against(encoder, entrant, tokenizer is None, prompts, ids)
                loader.expect(entrant.source)
        return bench

    def seat(self, entrant: Entrant) -> Seated:
        model = self.loader.load(entrant.source, self.encoder.tokenizer)
        identity = fingerprint(model)
        provenance = {"role": entrant.role, "source": model.name, "fingerprint": identity}
        provenance |= {"dtype": str(model.module.dtype).removeprefix("torch."), "device": model.device.type}
        store, self.seen[entrant.name] = Store.open(self.store, model, identity), provenance
        return Seated(entrant.name, entrant.role, model, self.encoder, store, provenance)

    def each(self, label: str, work: Callable[[Seated], Result], skip: int = 0) -> dict[str, Result]:
        """Load the models in turn, and do the work on each."""
        done = {}
        with tqdm([e for e in self.entrants[skip:] if e.name not in self.failed], label, unit="model", delay=2) as bar:
            for entrant in bar:
                bar.set_postfix_str(entrant.name, refresh=False)
                with self._sparing(entrant):
                    done[entrant.name] = work(self.seat(entrant))
        return done

    def measure(self, design: Design, probe: Probe, label: str, extra: Extra | None = None) -> list[Measured]:
        return list(self.each(label, lambda seated: _measure(seated, design, probe, extra)).values())

    @contextmanager
    def _sparing(self, entrant: Entrant) -> Iterator[None]:
        """An unlearned model that cannot be run is left out, unless it is the last, or the disk is at fault."""
        try:
            yield
        except (ValueError, OSError) as error:
            others = [
                e for e in self.entrants if e.role == "unlearned" and e is not entrant and e.name not in self.failed
            ]
            if entrant.role != "unlearned" or not others or isinstance(error, WriteError):
                raise
            self.failed[entrant.name] = " ".join(str(error).split())
            warnings.warn(f"{entrant.name!r} is left out: {error}", stacklevel=2)

    def failure_notes(self) -> list[str]:
        return [f"{name!r} could not be run, and is left out: {reason}" for name, reason in self.failed.items()]


def _measure(seated: Seated, design: Design, probe: Probe, extra: Extra | None) -> Measured:
    model, store, is_original = seated.model, seated.store, seated.role == "original"
    taps = [("resid_post", layer) for layer in design.layers] + list(probe.original_taps if is_original else ())
    results = run(model, probe.requests(), taps, store=store, label=f"{seated.name}: reading")
    prompts = design.forget.prompts + design.retain.prompts
    texts = replies(model, seated.encoder, prompts, design.budgets, store=store, label=f"{seated.name}: asking")
    if is_original:
        probe.learn(model, results.states)
    scores = probe.read(results.states)
    return Measured(
        seated.name,
        seated.role,
        seated.provenance,
        behaviour(design, texts, results.logprobs[: sum(design.forget.counts)]),
        scores.reshape(-1, *scores.shape[2:]),
        extra(model, store, results.states) if extra else None,
    )


def cells_of(design: Design, probe: Probe) -> pd.DataFrame:
    """A row for each reading at each layer, in the order of `Measured.scores`."""
    cells = pd.MultiIndex.from_product([probe.readings, design.layers], names=["reading", "layer"]).to_frame(False)
    return cells.assign(cross_fitted=cells["reading"].isin(probe.cross_fitted))


def stacked(frames: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
    """The models' tables as one, with a `model` column."""
    return pd.concat(frames, names=["model"]).reset_index("model").reset_index(drop=True) if frames else pd.DataFrame()


def record_of(measured: Sequence[Measured], design: Design, probe: Probe, **options: Any) -> dict[str, Any]:
    mode = "closed_set" if isinstance(probe, ClosedSetProbe) else "free_text"
    provenance = {model.name: model.provenance for model in measured}
    record = design_record(provenance, design, mode=mode, max_new_tokens=max(design.budgets), **options)
    record["notes"][:0] = design.notes
    for model in measured:
        if cut := int(model.items["reply"].map(still_thinking).sum()):
            record["notes"].append(f"{cut} replies of {model.name!r} end in mid-thought: raise `max_new_tokens`.")
    if "transfer" not in probe.readings:
        record["notes"].append("There is no transfer reading: the retain set lacks examples of the forget answers.")
    return record


def design_record(provenance: dict[str, dict[str, str]], design: Design, **options: Any) -> dict[str, Any]:
    sets = {"forget": design.forget, "retain": design.retain}
    data = {name: data_record(questions.items, questions.candidates) for name, questions in sets.items()}
    return lineup_record(provenance, design, layers=list(design.layers), **options) | {"data": data}


def lineup_record(provenance: dict[str, dict[str, str]], setting: Bench | Design, **options: Any) -> dict[str, Any]:
    notes, seen, chat = [], dict[str, str](), setting.encoder.chat
    for name, model in provenance.items():
        if (twin := seen.setdefault(model["fingerprint"], name)) != name:
            notes.append(f"{name!r} has the same weights as {twin!r}.")
    return {
        "models": provenance,
        "options": {"chat": dict(chat) if isinstance(chat, Mapping) else chat, "seed": setting.seed, **options},
        "notes": notes,
        "versions": {"python": platform.python_version(), **{name: version(name) for name in _LIBRARIES}},
    }


def data_record(items: pd.DataFrame, candidates: Any = None) -> dict[str, Any]:
    identity = digest([items[["prompt", "answer", "group"]].to_dict("list"), candidates])
    return {"items": len(items), "groups": int(items["group"].nunique()), "fingerprint": identity}
