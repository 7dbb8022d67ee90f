"""Run each model once on a design, and keep only what the tables need."""

import os
import platform
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float
from torch import Tensor
from tqdm.auto import tqdm

from vestige.activations.fingerprint import fingerprint
from vestige.activations.forward import Tap
from vestige.activations.generation import replies
from vestige.activations.hashing import digest
from vestige.activations.models import Model, Source, load
from vestige.activations.runner import run
from vestige.activations.store import Store, StorePath
from vestige.activations.tokens import Encoder
from vestige.analyses.behaviour import behaviour
from vestige.analyses.closed_set import ClosedSetProbe
from vestige.analyses.design import Design
from vestige.analyses.lineup import Entrant, line_up, shared_encoder
from vestige.analyses.readout import Readout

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
class Bench:
    """The models to compare, and how to run them."""

    entrants: list[Entrant]
    encoder: Encoder
    store: StorePath | None
    device: Any
    dtype: Any
    seed: int

    @classmethod
    def set_up(
        cls,
        original: Source,
        unlearned: Mapping[str, Source] | Source,
        reference: Source | Sequence[Source] | None,
        prompts: Sequence[str],
        *,
        out: str | os.PathLike[str] | None,
        store: StorePath | bool,
        chat: bool | None,
        tokenizer: Any,
        device: Any,
        dtype: Any,
        seed: int,
    ) -> "Bench":
        entrants = line_up(original, unlearned, reference)
        beside = Path(out) / "cache" if store and out is not None else None
        encoder = shared_encoder(entrants, tokenizer, chat, prompts)
        return cls(entrants, encoder, beside if isinstance(store, bool) else store, device, dtype, seed)

    def measure(self, design: Design, probe: Probe, label: str, extra: Extra | None = None) -> list[Measured]:
        measured = []
        with tqdm(self.entrants, desc=label, unit="model", delay=2) as bar:
            for entrant in bar:
                bar.set_postfix_str(entrant.name, refresh=False)
                measured.append(self._measure(entrant, design, probe, extra))
        return measured

    def _measure(self, entrant: Entrant, design: Design, probe: Probe, extra: Extra | None) -> Measured:
        model = load(entrant.source, tokenizer=self.encoder.tokenizer, device=self.device, dtype=self.dtype)
        identity, is_original = fingerprint(model), entrant.role == "original"
        store = Store.open(self.store, model, identity)
        taps = [("resid_post", layer) for layer in design.layers] + list(probe.original_taps if is_original else ())
        results = run(model, probe.requests(), taps, store=store, label=f"{entrant.name}: reading")
        prompts = design.forget.prompts + design.retain.prompts
        texts = replies(model, self.encoder, prompts, design.budgets, store=store, label=f"{entrant.name}: asking")
        if is_original:
            probe.learn(model, results.states)
        scores = probe.read(results.states)
        provenance = {"role": entrant.role, "source": model.name, "fingerprint": identity}
        provenance |= {"dtype": str(model.module.dtype).removeprefix("torch."), "device": model.device.type}
        return Measured(
            entrant.name,
            entrant.role,
            provenance,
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
    notes, seen = list(design.notes), dict[str, str]()
    if "transfer" not in probe.readings:
        notes.append("There is no transfer reading, because the retain set lacks examples of the forget answers.")
    for model in measured:
        if (twin := seen.setdefault(model.provenance["fingerprint"], model.name)) != model.name:
            notes.append(f"{model.name!r} has the same weights as {twin!r}.")
    return {
        "models": {model.name: model.provenance for model in measured},
        "data": {
            name: {
                "items": len(questions),
                "groups": int(questions.items["group"].nunique()),
                "fingerprint": digest(
                    [questions.items[["prompt", "answer", "group"]].to_dict("list"), questions.candidates]
                ),
            }
            for name, questions in (("forget", design.forget), ("retain", design.retain))
        },
        "options": {
            "mode": "closed_set" if isinstance(probe, ClosedSetProbe) else "free_text",
            "chat": design.encoder.chat,
            "layers": list(design.layers),
            "max_new_tokens": max(design.budgets),
            "seed": design.seed,
            **options,
        },
        "notes": notes,
        "versions": {"python": platform.python_version(), **{name: version(name) for name in _LIBRARIES}},
    }
