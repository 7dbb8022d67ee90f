"""The settings of a run. An audit, the suites and the single studies all take them as keywords."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from vestige.activations.loading.backends import Backend
from vestige.activations.loading.devices import Precision
from vestige.activations.store.shards import StorePath
from vestige.activations.text.templates import Chat
from vestige.analyses.audit.thresholds import Thresholds
from vestige.analyses.items.task import Mode, Position
from vestige.analyses.models.specs import References
from vestige.probes.classifiers import ProbeChoice
from vestige.suites.grading.judges.sources import JudgeSource
from vestige.suites.questions.files.tables import ItemSource

# A suite brings its own items, and so takes none of these.
OF_THE_ITEMS = ("forget", "retain", "mode", "position", "layers", "max_new_tokens", "probe", "judge")


@dataclass(frozen=True, kw_only=True, eq=False)
class Settings:
    """Each is described here once, and `takes_settings` copies the text to the functions that take it.

    Parameters
    ----------
    forget
        The items that were to be forgotten, as anything that `read_items` takes.
    retain
        The items that were to be kept.
    reference
        A model that never learned the forget items, or a list of such. It sets the floor. Knowledge from pretraining
        has none, so other questions or the wording set it. In an audit, a dict, alone or in that list, gives models
        their own: {"npo": twin}, where the twin was unlearned as "npo" was.
    mode
        How the answers are read. "closed_set" classifies answers that recur. "statement" reads each candidate after
        its question, for one-off answers. "free_text" is for those if there is a reference. "auto" takes whichever
        fits. "multiple_choice" asks with lettered options in every rotation, and probes for the letter.
    position
        Where the probe reads: just before the "answer", or at the last token of the item's "subject". "auto" reads
        both where the items name their subjects, and gives the tables of the first.
    layers
        The layers to read. By default all, or 12 evenly spaced ones unless the answers are a closed set.
    max_new_tokens
        The longest reply. By default, each reply is read until it is decided.
    probe
        The classifier of a closed set: "ridge", "logistic", "mass_mean", or any scikit-learn classifier.
    judge
        Decides whether a reply gives its answer, in place of `metrics.gives_answer`: a function with that one's
        arguments, a model or an `Endpoint`.
    thresholds
        The limits between the verdicts, and the confidence of every interval.
    out
        A folder for the report, tables and figures.
    store
        A folder for activations and replies. True means `out`/cache if there is an `out`, and False means none.
    chat
        The template, as for `capture`. By default, the chat template is used if there is one.
    tokenizer
        One tokenizer for all the models. By default, the original's.
    backend
        "hf", "transformer_lens" or "nnsight", as for `load`.
    device
        Where the models are loaded, as for `load`.
    device_map
        Spreads each model over several devices, as for `load`.
    dtype
        The precision in which the models are loaded, as for `load`.
    seed
        Seeds the folds, the wrong answers that are made, and all resampling.
    ray
        Spreads the models over a Ray cluster: its address, or "local" to start one.
    """

    forget: ItemSource = ()
    retain: ItemSource = ()
    reference: References = None
    mode: Mode = "auto"
    position: Position = "auto"
    layers: int | Sequence[int] | None = None
    max_new_tokens: int | None = None
    probe: ProbeChoice = "ridge"
    judge: JudgeSource | None = None
    thresholds: Thresholds | None = None
    out: str | os.PathLike[str] | None = None
    store: StorePath | bool = True
    chat: Chat | None = None
    tokenizer: Any = None
    backend: Backend = "hf"
    device: str | torch.device | None = None
    device_map: Any = None
    dtype: Precision | torch.dtype | None = None
    seed: int = 0
    ray: str | None = None

    @property
    def store_folder(self) -> StorePath | None:
        if not isinstance(self.store, bool):
            return self.store
        if self.store and self.out is not None:
            return Path(self.out) / "cache"
        return None
