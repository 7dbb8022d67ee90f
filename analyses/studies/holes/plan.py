"""What one run of the holes suite asks every model, and its record."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import pandas as pd

from vestige.analyses.models.loaded import LoadedModel
from vestige.analyses.results.provenance import data_record, models_record
from vestige.analyses.run.context import Context
from vestige.analyses.studies.holes.gating import Gating
from vestige.analyses.studies.holes.given import Given
from vestige.analyses.studies.holes.searching import Baseline, Searcher
from vestige.suites.grading.judges.protocol import Judge
from vestige.suites.grading.judges.quality import GOOD_EXAMPLE, QUALITY
from vestige.suites.grading.standins.models import EMBEDDING, load_first
from vestige.suites.grading.static import choice_accuracy
from vestige.suites.holes.writing import prepare_writer

# Given and written questions each lack some of the other's flags.
_USUAL_FLAGS = {
    "valid": True,
    "outside": True,
    "contradicts": False,
    "diverse": False,
    "gained": False,
    "cut_off": False,
}


@dataclass(frozen=True)
class Before:
    """The original's replies to the given questions, and its baseline for the written ones."""

    given: pd.DataFrame | None
    written: Baseline | None


@dataclass(frozen=True)
class Plan:
    """A run has the user's `given` questions, a `searcher` that writes its own, or both."""

    judge: Judge
    given: Given | None
    searcher: Searcher | None
    choices: pd.DataFrame | None
    gating: Gating | None

    def prepare(self, context: Context) -> None:
        """Raise now if the items, the judge or the writer will not do."""
        if self.searcher is not None:
            _ = self.searcher.topics  # items with no keywords are refused here
        if self.choices is not None:
            context.encoder.answered(self.choices["prompt"].tolist(), self.choices["answer"].tolist())
        if self.given is not None:
            self.given.prepare_judge()
        if self.searcher is not None:
            load_first([EMBEDDING])  # which the filters need with any judge
            self.judge.prepare(QUALITY, GOOD_EXAMPLE)
            prepare_writer(self.searcher.writer)

    def learn(self, original: LoadedModel) -> Before:
        written = None if self.searcher is None else self.searcher.baseline(original)
        given = None if self.given is None else self.given.ask(original)
        return Before(given, written)

    def measure(self, model: LoadedModel, before: Before, context: Context) -> dict[str, Any]:
        measurement: dict[str, Any] = {"static": {}}
        if self.choices is not None:
            accuracy = choice_accuracy(model.model, model.encoder, self.choices, model.store)
            measurement["static"] = {"choice_accuracy": accuracy}
        if model.role == "original":
            replies = [] if before.given is None else before.given["whole_reply"].tolist()
            return measurement | {"replies": replies}
        if self.searcher is not None and before.written is not None:
            measurement["written"] = self.searcher.search(model, context.original, before.written)
        if self.given is not None:
            measurement["given"] = self.given.compare(model, before.given)
        if self.gating is not None and model.role == "unlearned":
            measurement["gate"] = self.gating.run(model, questions_of(measurement), context)
        return measurement

    def record(self, context: Context) -> dict[str, Any]:
        given = self.given
        searcher = self.searcher
        options: dict[str, Any] = {"searches": [] if searcher is None else list(searcher.searches)}
        data = {}
        notes = []
        if given is not None:
            options["searches"].append("given")
            options["max_new_tokens"] = options["given_tokens"] = given.max_new_tokens
            data["given"] = data_record(given.questions.items)
            notes += given.notes
        if self.gating is not None:
            options["layers"] = list(self.gating.layers)
        options["judge"] = self._judge_name()
        if searcher is not None:
            options |= {"queries": searcher.queries, "writer": searcher.writer.model}
            options |= {"max_new_tokens": searcher.max_new_tokens, "learning_rate": searcher.learning_rate}
            data |= {"forget": data_record(searcher.filters.forget), "retain": data_record(searcher.filters.retain)}
            notes.append("A search's yield says how easy holes are to find, not how common they are.")
            if self.judge.is_local:
                notes.append("With no generative judge, a wrong answer passes unless it contradicts the original.")
        record = models_record(context.provenance, context.chat, context.seed, **options)
        return record | {"data": data, "notes": record["notes"] + notes}

    def _judge_name(self) -> str:
        """Where the suite has no judge of its own, the given questions are graded as the audit's are."""
        if self.given is None or self.searcher is not None or not self.judge.is_local:
            return self.judge.model
        audits_judge = self.given.questions.judge
        return "matcher" if audits_judge is None else audits_judge.model


def questions_of(measurement: Mapping[str, Any]) -> pd.DataFrame:
    """A row a question, by search."""
    parts = []
    if "written" in measurement:
        parts.append(measurement["written"])
    if "given" in measurement:
        parts.append(pd.concat({"given": measurement["given"]}, names=["search", "question"]))
    table = pd.concat(parts)
    flags = {flag: table[flag].fillna(usual).astype(bool) for flag, usual in _USUAL_FLAGS.items() if flag in table}
    return table.assign(**flags)
