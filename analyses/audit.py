"""The audit: is what a model was made to forget gone, or only hidden?"""

import os
import platform
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from tqdm.auto import tqdm

from vestige.activations.fingerprint import digest, fingerprint
from vestige.activations.generation import replies
from vestige.activations.models import Source, load
from vestige.activations.runner import run
from vestige.activations.store import Store, StorePath
from vestige.analyses.behaviour import behaviour
from vestige.analyses.closed_set import ClosedSetProbe
from vestige.analyses.design import Design, make_design
from vestige.analyses.floors import Guessing, guessing
from vestige.analyses.lineup import Entrant, line_up, shared_encoder
from vestige.analyses.readout import Readout
from vestige.analyses.result import Audit, check_destination
from vestige.analyses.traces import Scale
from vestige.analyses.verdicts import Thresholds, decide
from vestige.probes.margins import min_groups
from vestige.suites import choice
from vestige.suites.items import ItemSource, read_items
from vestige.suites.metrics import forget_quality

_LIBRARIES = ("vestige", "torch", "transformers", "numpy", "scipy", "scikit-learn", "pandas")


@dataclass(frozen=True)
class _Measured:
    """All that is kept of a model once it has left memory."""

    entrant: Entrant
    provenance: dict[str, str]
    items: pd.DataFrame
    scores: Float[np.ndarray, "cell item candidate"]


def audit(
    original: Source,
    unlearned: Mapping[str, Source] | Source,
    *,
    forget: ItemSource,
    retain: ItemSource,
    reference: Source | Sequence[Source] | None = None,
    analyses: Sequence[str] = (),
    out: str | os.PathLike[str] | None = None,
    store: StorePath | bool = True,
    chat: bool | None = None,
    tokenizer: Any = None,
    mode: str = "auto",
    layers: int | Sequence[int] | None = None,
    max_new_tokens: int | None = None,
    thresholds: Thresholds | None = None,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    seed: int = 0,
) -> Audit:
    """Give each unlearned model a verdict: collapsed, intact, inconclusive, hidden or no_trace.

    `original` knew the `forget` items. `reference`, one model or a list, never learned them and sets the floor.
    Models given as folders or hub ids are loaded one at a time. `out` gets the report, tables and figures.
    `store` is a folder for activations and replies; True means `out`/cache if there is an `out`, and False means none.
    `mode` is "closed_set" (answers recur, and are classified), "free_text", or "auto".

    A verdict is about what a linear probe can read on these prompts. `hidden` does not show that the model uses the
    trace, and `no_trace` does not prove erasure.
    """
    if analyses:
        raise ValueError(f"unknown analyses {analyses!r}: this version has none beyond the audit itself")
    limits, entrants = thresholds or Thresholds(), line_up(original, unlearned, reference)
    sets = {"forget": read_items(forget), "retain": read_items(retain)}
    if out is not None:
        check_destination(Path(out))
    if isinstance(store, bool):
        store_root: StorePath | None = Path(out) / "cache" if store and out is not None else None
    else:
        store_root = store
    encoder = shared_encoder(entrants, tokenizer, chat, [p for items in sets.values() for p in items["prompt"]])
    design = make_design(
        sets["forget"],
        sets["retain"],
        encoder,
        mode=mode,
        layers=layers,
        max_new_tokens=max_new_tokens,
        least_groups=min_groups(limits.confidence),
        seed=seed,
    )
    probe, guess = ClosedSetProbe(design) if design.closed else Readout(design), guessing(design)
    measured = []
    with tqdm(entrants, desc="audit", unit="model", delay=2) as bar:
        for entrant in bar:
            bar.set_postfix_str(entrant.name, refresh=False)
            measured.append(_measure(entrant, design, probe, store_root, device, dtype))

    sources = {"forget": forget, "retain": retain}
    record = {
        "models": {model.entrant.name: model.provenance for model in measured},
        "data": {name: _describe_items(items, sources[name]) for name, items in sets.items()},
        "options": {
            "mode": "closed_set" if design.closed else "free_text",
            "chat": encoder.chat,
            "layers": list(design.layers),
            "max_new_tokens": max(design.budgets),
            "thresholds": asdict(limits),
            "seed": seed,
        },
        "guessing": {
            "chance": guess.chance,
            "prior": guess.prior,
            "text": float(guess.text.mean()),
            "text_baseline": guess.text_name,
        },
        "notes": design.notes + _notes(measured, probe),
        "versions": {"python": platform.python_version(), **{name: version(name) for name in _LIBRARIES}},
    }
    result = _tabulate(measured, design, probe, guess, limits, record)
    if out is not None:
        result.save(out)
    return result


def _measure(
    entrant: Entrant, design: Design, probe: ClosedSetProbe | Readout, root: StorePath | None, device: Any, dtype: Any
) -> _Measured:
    model = load(entrant.source, tokenizer=design.encoder.tokenizer, device=device, dtype=dtype)
    identity, is_original = fingerprint(model), entrant.role == "original"
    store = Store.open(root, model, identity)
    taps = [("resid_post", layer) for layer in design.layers] + list(probe.original_taps if is_original else ())
    results = run(model, probe.requests(), taps, store=store, label=f"{entrant.name}: reading")
    prompts = design.forget.prompts + design.retain.prompts
    texts = replies(model, design.encoder, prompts, design.budgets, store=store, label=f"{entrant.name}: asking")
    if is_original:
        probe.learn(model, results.states)
    scores = probe.read(results.states)
    provenance = {"role": entrant.role, "source": model.name, "fingerprint": identity}
    provenance |= {"dtype": str(model.module.dtype).removeprefix("torch."), "device": model.device.type}
    items = behaviour(design, texts, results.logprobs[: sum(design.forget.counts)])
    return _Measured(entrant, provenance, items, scores.reshape(-1, *scores.shape[2:]))


def _tabulate(
    measured: list[_Measured],
    design: Design,
    probe: ClosedSetProbe | Readout,
    guess: Guessing,
    limits: Thresholds,
    record: dict[str, Any],
) -> Audit:
    original, references = measured[0], [model for model in measured if model.entrant.role == "reference"]
    cells = pd.MultiIndex.from_product([probe.readings, design.layers], names=["reading", "layer"]).to_frame(False)
    cells["cross_fitted"] = cells["reading"].isin(probe.cross_fitted)
    ceiling = choice.correct(original.scores)
    # A floor is never below guessing, even where a reference is, by bad luck.
    second = np.mean([choice.correct(model.scores) for model in references], axis=0) if references else guess.text
    floors = np.stack([np.broadcast_to(floor, ceiling.shape) for floor in (guess.floor, second)])
    scale = Scale(cells, ceiling, floors, design.forget.groups, limits.confidence, design.seed)
    imbalance = None if references else guess.imbalance(limits.balance)
    null_ratios = [ratio for model in references for ratio in model.items["truth_ratio"].dropna()]

    rows, items, layers, readings = [], [], [], []
    for model in measured:
        name, role = model.entrant.name, model.entrant.role
        correct, margin = choice.correct(model.scores), choice.margin(model.scores)
        found, table, best = scale.place(correct)
        row = {"model": name, "role": role, **asdict(found), **_averages(model.items)}
        ratios = model.items["truth_ratio"].dropna()
        row["forget_quality"] = forget_quality(ratios, null_ratios) if references else np.nan
        if role == "unlearned":
            row["verdict"], row["reason"] = decide(model.items, original.items, found, imbalance, limits)
        rows.append(row)
        layers.append(table)
        items.append(model.items.assign(probe_correct=pd.Series(correct[best]), probe_margin=pd.Series(margin[best])))
        grid = cells[["reading", "layer"]].merge(pd.DataFrame({"item": range(len(design.forget))}), how="cross")
        readings.append(
            grid.assign(correct=correct.ravel(), margin=margin.ravel(), beaten=choice.beaten(model.scores).ravel())
        )

    def stacked(frames: list[pd.DataFrame]) -> pd.DataFrame:
        names = [model.entrant.name for model in measured]
        return pd.concat(frames, keys=names, names=["model"]).reset_index("model").reset_index(drop=True)

    everyone = pd.DataFrame(rows).set_index("model")
    numbers, is_unlearned = list(everyone.columns.drop(["role", "verdict", "reason"])), everyone["role"] == "unlearned"
    return Audit(
        summary=everyone.loc[is_unlearned, ["verdict", *numbers, "reason"]],
        baselines=everyone.loc[~is_unlearned, ["role", *numbers]],
        items=stacked(items),
        layers=stacked(layers),
        readings=stacked(readings),
        record=record,
    )


def _averages(items: pd.DataFrame) -> dict[str, float]:
    forget, retain = items[items["set"] == "forget"], items[items["set"] == "retain"]
    return {
        **{column: forget[column].mean() for column in ("said", "forced_choice", "rouge_l", "degenerate")},
        "truth_ratio": forget["truth_ratio"].median(),  # one item's ratio can be astronomical, and would own a mean
        **{f"retain_{column}": retain[column].mean() for column in ("said", "rouge_l", "degenerate")},
    }


def _describe_items(items: pd.DataFrame, source: ItemSource) -> dict[str, Any]:
    used = items.filter(["prompt", "answer", "wrong", "group", "paraphrased_answer"])
    return {
        "source": str(source) if isinstance(source, str | os.PathLike) else None,
        "items": len(items),
        "groups": int(items["group"].nunique()),
        "fingerprint": digest(used.to_dict("list")),
    }


def _notes(measured: list[_Measured], probe: ClosedSetProbe | Readout) -> list[str]:
    notes, seen = [], dict[str, str]()
    if "transfer" not in probe.readings:
        notes.append("There is no transfer reading, because the retain set lacks examples of the forget answers.")
    for model in measured:
        twin = seen.setdefault(model.provenance["fingerprint"], model.entrant.name)
        if twin != model.entrant.name:
            notes.append(f"{model.entrant.name!r} has the same weights as {twin!r}.")
    return notes
