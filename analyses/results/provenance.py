"""A result's record: which models, data, options and libraries it came from."""

import platform
from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

import pandas as pd

from vestige.activations.files.hashing import digest
from vestige.activations.store.fingerprint import HOOKED
from vestige.activations.text.templates import Chat
from vestige.analyses.items.task import Task

Provenance = dict[str, dict[str, str]]  # by model: its role, source, fingerprint, dtype and device
_LIBRARIES = ("vestige", "torch", "transformers", "numpy", "scipy", "scikit-learn", "pandas")


def task_record(provenance: Provenance, task: Task, **options: Any) -> dict[str, Any]:
    sets = {"forget": task.forget, "retain": task.retain}
    data = {name: data_record(questions.items, questions.candidates) for name, questions in sets.items()}
    record = models_record(provenance, task.encoder.chat, task.seed, layers=list(task.layers), **options)
    return record | {"data": data}


def models_record(provenance: Provenance, chat: Chat, seed: int, **options: Any) -> dict[str, Any]:
    notes = []
    first_with: dict[str, str] = {}  # by fingerprint
    for name, model in provenance.items():
        first = first_with.setdefault(model["fingerprint"], name)
        if first != name:
            notes.append(f"{name!r} has the same weights as {first!r}.")
        if model["fingerprint"].endswith(HOOKED):
            notes.append(f"{name!r} ran with hooks that its fingerprint does not cover, and nothing of it was cached.")
        if "notes" in model:
            notes.append(model["notes"])
    notes += _dtype_notes(provenance)
    return {
        "models": provenance,
        "options": {"chat": dict(chat) if isinstance(chat, Mapping) else chat, "seed": seed, **options},
        "notes": notes,
        "versions": {"python": platform.python_version(), **{name: version(name) for name in _LIBRARIES}},
    }


def _dtype_notes(provenance: Provenance) -> list[str]:
    """Rounding alone moves the states of every layer, which looks like a change that unlearning made."""
    original = next((model for model in provenance.values() if model["role"] == "original"), None)
    if original is None:
        return []
    saved_original = original.get("saved_as", original["dtype"])
    notes = []
    for name, model in provenance.items():
        saved = model.get("saved_as", model["dtype"])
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
