"""A result's record: which models, data, options and libraries it came from."""

import platform
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from typing import Any

import pandas as pd

from vestige.activations.fingerprint import HOOKED
from vestige.activations.hashing import digest
from vestige.analyses.audit.measuring import Measured, Probe
from vestige.analyses.items.design import Design
from vestige.analyses.models.pool import ModelPool
from vestige.analyses.readouts.closed_set import ClosedSetProbe
from vestige.suites.replies import still_thinking

_LIBRARIES = ("vestige", "torch", "transformers", "numpy", "scipy", "scikit-learn", "pandas")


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


def lineup_record(provenance: dict[str, dict[str, str]], setting: ModelPool | Design, **options: Any) -> dict[str, Any]:
    notes = []
    seen = dict[str, str]()
    chat = setting.encoder.chat
    for name, model in provenance.items():
        if (twin := seen.setdefault(model["fingerprint"], name)) != name:
            notes.append(f"{name!r} has the same weights as {twin!r}.")
        if model["fingerprint"].endswith(HOOKED):
            notes.append(f"{name!r} ran with hooks that its fingerprint does not cover, and nothing of it was cached.")
        if "notes" in model:
            notes.append(model["notes"])
    notes += _dtype_notes(provenance)
    return {
        "models": provenance,
        "options": {"chat": dict(chat) if isinstance(chat, Mapping) else chat, "seed": setting.seed, **options},
        "notes": notes,
        "versions": {"python": platform.python_version(), **{name: version(name) for name in _LIBRARIES}},
    }


def _dtype_notes(provenance: dict[str, dict[str, str]]) -> list[str]:
    """Rounding alone moves the states of every layer, which looks like a change that unlearning made."""
    original = next((model for model in provenance.values() if model["role"] == "original"), None)
    if original is None:
        return []
    notes = []
    for name, model in provenance.items():
        saved, saved_original = (one.get("saved_as", one["dtype"]) for one in (model, original))
        if model["dtype"] != original["dtype"]:
            notes.append(
                f"{name!r} ran in {model['dtype']} and the original in {original['dtype']}, so rounding alone shifts "
                "every layer. Pass dtype='float32' to compare them in one dtype."
            )
        elif saved != saved_original and model["role"] == "unlearned":
            notes.append(
                f"{name!r} was saved in the dtype {saved} and the original in {saved_original}. Unless the finer "
                "was made from the coarser, rounding alone shifts every layer."
            )
    return notes


def data_record(items: pd.DataFrame, candidates: Any = None) -> dict[str, Any]:
    identity = digest([items[["prompt", "answer", "group"]].to_dict("list"), candidates])
    return {"items": len(items), "groups": int(items["group"].nunique()), "fingerprint": identity}
