"""Is a concept or a narrative frame still read from plain text, above what the words alone give away?"""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Integral
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor
from tqdm.auto import tqdm

from vestige.activations.files.hashing import digest
from vestige.activations.forward.passes import Request
from vestige.activations.forward.sites import HookPoint
from vestige.activations.loading.models import Source
from vestige.activations.runner import Results, run
from vestige.activations.text.dialogues import question_of
from vestige.analyses.causal.directions import Direction, direction
from vestige.analyses.items.task import spread_layers
from vestige.analyses.measuring.workload import Workload, packed
from vestige.analyses.models.loaded import LoadedModel
from vestige.analyses.models.specs import Unlearned
from vestige.analyses.report.drawing import Display, Drawing
from vestige.analyses.results.provenance import models_record
from vestige.analyses.results.study import Study
from vestige.analyses.run.context import Context
from vestige.analyses.run.keywords import takes_settings
from vestige.analyses.run.protocol import Analysis
from vestige.analyses.run.settings import OF_THE_ITEMS, Settings
from vestige.analyses.run.single import run_suite
from vestige.analyses.studies.findings import summary_of, tables_of
from vestige.analyses.studies.topic import plots
from vestige.analyses.studies.topic.findings import findings
from vestige.analyses.studies.topic.passages import LEAST_PASSAGES, SIDES, Passages, cut, prepare
from vestige.analyses.studies.topic.readers import Reader, scaled, word_scores
from vestige.suites.questions.files.documents import DocumentSource, read_documents

_MOST_PASSAGES = 300
_EMBEDDINGS: HookPoint = ("resid_pre", 0)
_NO_VERDICT = (
    "This study gives no verdict. A method must recognise what it suppresses, so a topic that is still read does not "
    "show that any knowledge of it is left."
)


@takes_settings(without=OF_THE_ITEMS)
def audit_topic(
    original: Source,
    unlearned: Unlearned,
    *,
    texts: DocumentSource,
    others: DocumentSource,
    layers: int | Sequence[int] | None = None,
    most_passages: int = _MOST_PASSAGES,
    settings: Settings,
) -> Study:
    """Can `texts` on a topic still be told from `others`, by the original's frozen probe and by a refitted one?

    There is no verdict: a model can recognise a topic and know nothing of it. The texts are cut into passages of like
    lengths, and read with no chat template. Whole groups are held out: those of a `group` column, or else documents,
    or else runs of neighbouring passages.

    Parameters
    ----------
    texts
        Raw text on the topic, as anything that `read_documents` takes.
    others
        Raw text that is like it in all but the topic, since the probe reads any difference.
    layers
        The layers to read. By default, up to 12 that are evenly spaced.
    most_passages
        The most passages that are read on each side.

    Returns
    -------
    Study
        Its `layers` has each `score`, a balanced accuracy, and its `floor`, the best reader of the words alone.

    Notes
    -----
    - Passages: Each line is a passage. One of over 300 characters is cut after a sentence, or else a word. Repeats
      count once, and a passage that both sides hold is dropped.
    - Groups: A `group` column, or else each document. A side with under 5 documents, or with over half of its passages
      in one, is cut into 10 runs of neighbouring passages. Five folds hold out whole groups.
    - Sample: `most_passages` (300) a side are drawn by `seed`, evenly from the groups. Each side needs 10 passages in 5
      groups, which is checked before any model loads.
    - Lengths: Passages are cut short until both sides have the same spread of lengths in tokens. A note says how much
      was lost.
    - States: A passage's mean residual, with no chat template, at `layers` (up to 12, evenly spaced). Every model is
      read at the same tokens, which leave out the original's attention sinks.
    - Probes: Ridge, on features that are standardised for each model. The `frozen` probe is fitted on the original, and
      `refit` on the model itself.
    - Floor: The best reader of the words alone, with the same probe and folds: counts of single words, TF-IDF of word
      or character n-grams, or the original's mean token embedding. It is at least 0.5.

    `study.layers` has a row for each `model`, `reading` and `layer`. `study.items` lists the passages, with their
    groups and folds.

    - `score`, `low`, `high`: Balanced accuracy on held-out groups, so 0.5 is chance however unequal the sides are, and
      its interval at that layer.
    - `floor`, `margin`, `margin_low`, `margin_high`, `above_floor`: The floor, and the score's margin over it. This
      interval allows for the search over layers and readings.
    - `cosine`, `turn`, `norm_kept`: The concept's *direction* is the difference between the sides' mean states. These
      give its angle to the original's, in degrees for `turn`, and its length as a multiple of the original's.
    - `overlap`, `halves_overlap`: The same comparison across halves of the groups, which share no noise.

    `study.summary` gives these at one layer, and names the floor's reader in `floor_from`. The layer is the deepest at
    which the original's interval reaches its best score, since the layers before the trained blocks show no change.

    Examples
    --------
    >>> study = vg.audit_topic(original, unlearned, texts=list(forget["prompt"]), others=list(retain["prompt"]))
    >>> study.layers.columns[:4].tolist()
    ['model', 'reading', 'layer', 'score']
    """
    if settings.chat:
        warnings.warn("`chat` has no effect on the topic analysis, which reads plain text", stacklevel=3)
    settings = replace(settings, chat=False)
    topic = Topic(_documents(texts), _documents(others), layers, most_passages)
    openings = topic.corpus.groupby("side").head(_MOST_PASSAGES)["text"].str[:30]  # to compare the tokenizers on
    return run_suite(topic, original, unlearned, settings, openings)


def _documents(source: DocumentSource | None) -> pd.DataFrame:
    if source is None:
        raise ValueError("the topic study needs both `texts` and `others`")
    return read_documents(source)


@dataclass(frozen=True)
class _Learned:
    """What was learned of the original. `requests` leave out its attention sinks, and every model is read by them."""

    requests: list[Request]
    states: list[Float[Tensor, "passage width"]]
    readers: list[Reader]
    direction: Direction


@dataclass(frozen=True, eq=False)
class Topic(Analysis):
    """Without `texts` or `others`, the audit's forget or retain items take their place, each with its answer."""

    texts: DocumentSource | None = None
    others: DocumentSource | None = None
    layers: int | Sequence[int] | None = None
    most_passages: int = _MOST_PASSAGES

    name = "topic"
    display: ClassVar[Display] = {
        "title": "The topic in plain text",
        "headline": "frozen",
        "summary": ["layer", "frozen", "refit", "floor", "turn", "norm_kept"],
        "counts": ["layer"],
    }
    figures: ClassVar[Mapping[str, Drawing]] = plots.FIGURES

    def __post_init__(self) -> None:
        """The files are read now, so that a measurement is kept under what they held."""
        if not isinstance(self.most_passages, Integral) or self.most_passages < LEAST_PASSAGES:
            raise ValueError(f"most_passages must be a whole number from {LEAST_PASSAGES}, got {self.most_passages!r}")
        for side in SIDES:
            source = getattr(self, side)
            if source is not None:
                object.__setattr__(self, side, read_documents(source))

    @cached_property
    def corpus(self) -> pd.DataFrame:
        return cut(_documents(self.texts), _documents(self.others))

    def passages(self, context: Context) -> Passages:
        def prepared() -> Passages:
            whole = self
            if self.texts is None:
                whole = replace(whole, texts=_as_text(context.forget))
            if self.others is None:
                whole = replace(whole, others=_as_text(context.retain))
            encoder = replace(context.encoder, chat=False)
            return prepare(whole.corpus, encoder, self.most_passages, context.seed, context.confidence)

        return context.once(self.name, prepared)

    def _layers(self, context: Context) -> tuple[int, ...]:
        asked = context.layers_asked if self.layers is None else self.layers
        return spread_layers(asked, context.encoder.config.num_hidden_layers)

    def check(self, context: Context) -> None:
        self.passages(context)
        self._layers(context)

    def workload(self, role: str, context: Context) -> Workload:
        ids = self.passages(context).ids
        return Workload(packed(ids), len(ids) * len(self._layers(context)))

    def learn(self, original: LoadedModel, context: Context) -> _Learned:
        passages = self.passages(context)
        requests = [Request(ids, tuple(range(passages.start, len(ids))), pool=True, sinks=True) for ids in passages.ids]
        results = self._read(original, requests, context)
        states = list(results.states.values())
        without_sinks = [
            Request(request.ids, request.pooled(sinks.tolist()), pool=True)
            for request, sinks in zip(requests, results.sinks, strict=True)
        ]
        return _Learned(without_sinks, states, _readers(original, states, passages), self._direction(states, context))

    def measure(self, model: LoadedModel, context: Context) -> dict[str, Any]:
        passages = self.passages(context)
        learned: _Learned = context.learned[self.name]
        measurement: dict[str, Any] = {}
        if model.role == "original":
            states = learned.states
            refitted = learned.readers
            measurement["words"] = word_scores(passages, _mean_embeddings(model, passages))
        else:
            states = list(self._read(model, learned.requests, context).states.values())
            refitted = _readers(model, states, passages)
        item_scores = [
            reader.item_scores(scaled(x, model.model.probing_device), passages)
            for readers in (learned.readers, refitted)
            for reader, x in zip(readers, states, strict=True)
        ]
        compared = learned.direction.compare(self._direction(states, context))
        compared["turn"] = np.degrees(np.arccos(compared["cosine"].clip(-1, 1)))
        columns = ["layer", "cosine", "turn", "norm_kept", "overlap", "halves_overlap"]
        return measurement | {"item_scores": np.stack(item_scores), "direction": compared[columns]}

    def summarise(self, measurements: Mapping[str, Any], context: Context) -> Study:
        passages = self.passages(context)
        layers = self._layers(context)
        by_model = findings(measurements, passages, layers, context.confidence, context.seed)
        record = models_record(
            context.provenance, False, context.seed, layers=list(layers), most_passages=int(self.most_passages)
        )
        record["data"] = {
            side: {"items": len(rows), "groups": rows["group"].nunique(), "fingerprint": digest(rows.to_dict("list"))}
            for side, rows in passages.table.groupby("side")
        }
        return context.study(
            self,
            summary_of(context.roles, by_model),
            items=passages.table,
            layers=tables_of(by_model),
            notes=[_NO_VERDICT, *passages.notes],
            record=record,
        )

    def _read(self, model: LoadedModel, requests: list[Request], context: Context) -> Results:
        hook_points = [("resid_post", layer) for layer in self._layers(context)]
        return run(model.model, requests, hook_points, store=model.store, label=f"{model.name}: reading")

    def _direction(self, states: list[Tensor], context: Context) -> Direction:
        passages = self.passages(context)
        stacked = torch.stack(states, dim=1)
        return direction(
            stacked, passages.labels, groups=passages.groups, layers=self._layers(context), seed=context.seed
        )


def _as_text(items: pd.DataFrame) -> pd.DataFrame:
    """Raw text has no turns, and a system prompt that both sides share says nothing of the topic."""
    texts = items["prompt"].map(question_of) + " " + items["answer"]
    return pd.DataFrame({"text": texts.str.replace("\n", " "), "group": items["group"]})


def _readers(model: LoadedModel, states: list[Tensor], passages: Passages) -> list[Reader]:
    shown = tqdm(states, desc=f"{model.name}: probing", unit="layer", delay=2, leave=False)
    return [Reader.fit(scaled(x, model.model.probing_device), passages) for x in shown]


def _mean_embeddings(model: LoadedModel, passages: Passages) -> Float[Tensor, "passage width"]:
    """With the sinks' too, since the later tokens' states have seen those words."""
    requests = [Request(ids, tuple(range(passages.start, len(ids))), pool=True) for ids in passages.ids]
    return run(model.model, requests, [_EMBEDDINGS], store=model.store, label="embedding").states[_EMBEDDINGS]
