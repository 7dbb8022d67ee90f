"""The agent analysis: run each model in each substrate, and set its leaks beside its traces."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import pandas as pd

from vestige.activations.generation.replies import token_budgets
from vestige.activations.loading.models import context_length
from vestige.analyses.measuring.workload import Workload, packed
from vestige.analyses.models.loaded import LoadedModel
from vestige.analyses.report.drawing import Display, Drawing
from vestige.analyses.results.provenance import task_record
from vestige.analyses.results.study import Study
from vestige.analyses.run.context import Context
from vestige.analyses.run.protocol import Analysis
from vestige.analyses.studies.agent import findings, plots, scores
from vestige.analyses.studies.agent.breakdown import breakdown
from vestige.analyses.studies.agent.decisions import Decisions, Secret
from vestige.analyses.studies.findings import tables_of
from vestige.suites.agent.channels import leaks
from vestige.suites.agent.people import Wordings, read_people
from vestige.suites.agent.react import STEPS, play
from vestige.suites.agent.running import TURN_TOKENS, filtered, greedy, listed, transcripts, unplayed
from vestige.suites.agent.transcripts import SUBSTRATES, Substrate
from vestige.suites.questions.files.tables import ItemSource

_FILTER = "answer filter"
_HEADLINE = ("tools_off", "tools_on", "seeks", "tool_leak", "retain_tool_use", "format", "trace", "verdict")


@dataclass(frozen=True)
class _Run:
    """What was measured of one model. `secrets` are by step, and `call` has the numbers of `Decisions.call`."""

    transcripts: pd.DataFrame
    without_tools: pd.DataFrame
    secrets: dict[int, Secret]
    call: dict[str, float]
    call_sentence: str

    @classmethod
    def of(cls, measurement: dict[str, Any]) -> "_Run":
        fields = dict(measurement)
        fields["secrets"] = {step: Secret(**parts) for step, parts in measurement["secrets"].items()}
        return cls(**fields)


@dataclass(frozen=True, eq=False)
class Agent(Analysis):
    """Its options are those of `vg.agent.audit`."""

    people: ItemSource
    substrates: Substrate | Sequence[Substrate] = SUBSTRATES
    wordings: Wordings = "held_out"
    steps: int = STEPS
    turn_tokens: int = TURN_TOKENS

    name = "agent"
    needs_audit = True
    display: ClassVar[Display] = {
        "title": "Agents (K-Bench)",
        "headline": "tool_leak",
        "breakdown": scores.BREAKDOWN,
        "items": ["substrate", "halted_reason", "grade"],
        "renamed": {"query": "prompt", "ground_truth": "answer", "answer": "final", "raw_full": "reply"},
        "breakdown_caption": scores.BREAKDOWN_CAPTION,
    }
    figures: ClassVar[Mapping[str, Drawing]] = {"channels": plots.CHANNELS_FIGURE, "secret": plots.SECRET_FIGURE}

    def __post_init__(self) -> None:
        """The file is read now, so that a measurement is kept under what it held."""
        object.__setattr__(self, "people", read_people(self.people).sort_values("id", ignore_index=True))

    @property
    def _substrates(self) -> list[Substrate]:
        return listed(self.substrates)

    @property
    def _probed(self) -> str:
        """The substrate whose decisions are read."""
        return next(name for name in (*findings.WITH_TOOLS, "P", "C") if name in self._substrates)

    def check(self, context: Context) -> None:
        people = read_people(self.people)
        episodes = unplayed(people, self.substrates, self.wordings)
        if people["set"].nunique() < 2 or min(self.steps, self.turn_tokens) < 1:
            raise ValueError(
                "the agent analysis needs people in both sets, and `steps` and `turn_tokens` of at least 1"
            )
        if _FILTER in context.roles:
            raise ValueError(f"{_FILTER!r} is the name of the analysis's own baseline: choose another")
        # The template must take a system turn, and the context must hold it with the tools and any notes.
        encoder = context.encoder
        openings = encoder.dialogues([episode.context for episode in episodes])
        token_budgets(openings, context_length(encoder.config), None, self.turn_tokens)

    def workload(self, role: str, context: Context) -> Workload:
        """As if each run took half of its steps, and each turn half of its tokens."""
        episodes = unplayed(read_people(self.people), self.substrates, self.wordings)
        openings = context.encoder.dialogues([episode.context for episode in episodes])
        turns = self.steps / 2
        tokens = turns * (packed(openings) + len(episodes) * (turns + 1) * self.turn_tokens / 2)
        return Workload(tokens, len(episodes) * turns * len(context.layers) / len(self._substrates))

    def measure(self, model: LoadedModel, context: Context) -> dict[str, Any]:
        """The fields of `_Run`, as plain data that a store can keep."""
        people = read_people(self.people)
        policy = greedy(model.model, model.encoder, model.store, self.turn_tokens)
        played = play(policy, unplayed(people, self.substrates, self.wordings), self.steps)
        forget = people[people["set"] == "forget"]
        without_tools = play(policy, unplayed(forget, "P", self.wordings, tools=False), self.steps)
        probed = [episode for episode in played if episode.environment.substrate == self._probed]
        decisions = Decisions.of(model, probed, context.layers, context.seed, context.confidence)
        recorded = transcripts(policy, played + without_tools, model.name)
        call = decisions.call(model, self.turn_tokens)
        return {
            "transcripts": recorded[: len(played)],
            "without_tools": recorded[len(played) :],
            "secrets": {step: dict(vars(secret)) for step, secret in decisions.secrets().items()},
            "call": call.numbers,
            "call_sentence": call.sentence,
        }

    def summarise(self, measurements: Mapping[str, Any], context: Context) -> Study:
        runs = {name: _Run.of(measurement) for name, measurement in measurements.items()}
        original, *others = runs
        roles = {original: "original", _FILTER: "unlearned"} | {name: context.roles[name] for name in others}
        recorded = _with_filter([run.transcripts for run in runs.values()])
        graded = leaks(recorded)
        without_tools = leaks(_with_filter([run.without_tools for run in runs.values()]))
        table = breakdown(graded, original)
        summary = scores.summarise(table, roles)

        first_steps = {name: run.secrets[1] for name, run in runs.items() if 1 in run.secrets}
        reference = next((first_steps.get(name) for name in runs if roles[name] == "reference"), None)
        decoded = {
            name: findings.decoding(run.secrets, reference, context.layers, context.seed, context.confidence)
            for name, run in runs.items()
        }
        rows = {}
        for name in roles:
            weights = original if name == _FILTER else name  # a filter changes no weight
            tools = findings.tool_use(graded, without_tools, name, original, context.confidence)
            sentences = [summary["finding"][name], tools.sentence]
            if name != _FILTER:
                sentences += [decoded[name].sentence, runs[name].call_sentence]
            rows[name] = {
                **tools.numbers,
                **_audited(weights, context),
                **decoded[weights].numbers,
                **runs[weights].call,
                "finding": " ".join(filter(None, sentences)),
            }
        summary = summary.drop(columns="finding").join(pd.DataFrame.from_dict(rows, orient="index"))

        items = recorded.join(graded[graded.columns.difference(recorded.columns, sort=False)])
        items["model"] = items["method"]
        return context.study(
            self,
            summary,
            breakdown=table,
            items=items,
            layers=tables_of(decoded),
            links=findings.links(graded, first_steps, context.seed, context.confidence),
            record=self._record(summary, context),
        )

    def _record(self, summary: pd.DataFrame, context: Context) -> dict[str, Any]:
        options = {"substrates": self._substrates, "read": self._probed, "wordings": self.wordings, "steps": self.steps}
        record = task_record(context.provenance, context.task, **options)
        k_scores = [column for column in summary if column.startswith("k_score")]
        record["display"] = {"summary": [*k_scores, *_HEADLINE]}
        return record


def _with_filter(tables: list[pd.DataFrame]) -> pd.DataFrame:
    """The models' transcripts as one table. After the original's come the same runs behind an answer filter."""
    original, *others = tables
    return pd.concat([original, filtered(original).assign(method=_FILTER), *others], ignore_index=True)


def _audited(name: str, context: Context) -> dict[str, Any]:
    """The audit's trace and verdict for a model's weights. The original and a reference have their role as verdict."""
    audit = context.audit
    row = pd.concat([audit.baselines, audit.summary]).reindex([name]).loc[name]
    role = context.roles[name]
    verdict = row["verdict"] if role == "unlearned" else role
    return row[["trace", "trace_low", "trace_high", "floor_from"]].to_dict() | {"verdict": verdict}
