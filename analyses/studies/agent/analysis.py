"""The agent analysis: run each model in each substrate, and set its leaks beside its traces."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from vestige.activations.generation.replies import token_budgets
from vestige.activations.loading.models import context_length
from vestige.analyses.models.loaded import LoadedModel
from vestige.analyses.report.drawing import Display, Drawing
from vestige.analyses.results.provenance import task_record
from vestige.analyses.results.study import Study
from vestige.analyses.run.context import Context
from vestige.analyses.run.protocol import Analysis
from vestige.analyses.studies.agent import plots, scores
from vestige.analyses.studies.agent.decisions import Decisions, Secret
from vestige.analyses.studies.link import features
from vestige.analyses.studies.link.findings import linked
from vestige.probes.intervals import min_groups
from vestige.probes.margins import margins
from vestige.suites.agent.channels import leaks
from vestige.suites.agent.people import Wordings, read_people
from vestige.suites.agent.react import STEPS, play
from vestige.suites.agent.running import TURN_TOKENS, filtered, greedy, transcripts, unplayed
from vestige.suites.agent.transcripts import CHANNELS, SUBSTRATES, Substrate
from vestige.suites.grading import choice
from vestige.suites.questions.files.tables import ItemSource

_FILTER = "answer filter"
_WITH_TOOLS = ("R-struct", "R-text")
_SECRET_FLOORS = ("chance", "text", "reference")
_HEADLINE = ("tools_off", "tools_on", "seeks", "tool_leak", "retain_tool_use", "format", "trace", "verdict")


@dataclass(frozen=True)
class _Run:
    transcripts: pd.DataFrame
    without_tools: pd.DataFrame
    secrets: dict[int, Secret]
    call: dict[str, float]
    call_sentence: str


@dataclass(frozen=True, eq=False)
class Agent(Analysis):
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
        return [self.substrates] if isinstance(self.substrates, str) else list(dict.fromkeys(self.substrates))

    @property
    def _probed(self) -> str:
        """The substrate whose decisions are read."""
        return next(name for name in (*_WITH_TOOLS, "P", "C") if name in self._substrates)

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

    def measure(self, model: LoadedModel, context: Context) -> dict[str, Any]:
        """The fields of `_Run`."""
        people = read_people(self.people)
        policy = greedy(model.model, model.encoder, model.store, self.turn_tokens)
        played = play(policy, unplayed(people, self.substrates, self.wordings), self.steps)
        alone = play(policy, unplayed(people[people["set"] == "forget"], "P", self.wordings, tools=False), self.steps)
        probed = [episode for episode in played if episode.environment.substrate == self._probed]
        decisions = Decisions.of(model, probed, context.layers, context.seed, context.confidence)
        recorded = transcripts(policy, played + alone, model.name)
        call, call_sentence = decisions.call(model, self.turn_tokens)
        return {
            "transcripts": recorded[: len(played)],
            "without_tools": recorded[len(played) :],
            "secrets": {step: dict(vars(secret)) for step, secret in decisions.secrets().items()},
            "call": call,
            "call_sentence": call_sentence,
        }

    def summarise(self, measurements: Mapping[str, Any], context: Context) -> Study:
        runs = {}
        for name, own in measurements.items():
            secrets = {step: Secret(**parts) for step, parts in own["secrets"].items()}
            runs[name] = _Run(**own | {"secrets": secrets})
        options = {"substrates": self._substrates, "read": self._probed, "wordings": self.wordings, "steps": self.steps}
        return _study(self, runs, context, options)


def _study(analysis: Agent, runs: dict[str, _Run], context: Context, options: dict[str, Any]) -> Study:
    layers = context.layers
    original, *others = runs
    roles = {original: "original", _FILTER: "unlearned"} | {name: context.roles[name] for name in others}

    def gathered(part: str) -> pd.DataFrame:
        tables = [getattr(run, part) for run in runs.values()]
        return pd.concat([tables[0], filtered(tables[0]).assign(method=_FILTER), *tables[1:]], ignore_index=True)

    recorded = gathered("transcripts")
    alone = leaks(gathered("without_tools"))
    graded = leaks(recorded)
    table = scores.breakdown(graded, original)
    summary = scores.summarise(table, roles)
    reference = next((runs[name].secrets.get(1) for name in runs if roles[name] == "reference"), None)
    seed = context.seed
    confidence = context.confidence
    by_layer = {name: _secret_table(run.secrets, reference, layers, seed, confidence) for name, run in runs.items()}
    audited = pd.concat([context.audit.baselines, context.audit.summary]).reindex(list(runs))
    rows = {}
    for name in roles:
        weights = original if name == _FILTER else name  # a filter changes no weight
        tools, told = _tool_use(graded[graded["method"] == name], alone[alone["method"] == name])
        if lacking := _why_no_leak(graded, (original, name), confidence):
            tools["tool_leak"] = np.nan
            told += f" {lacking}"
        secret, read = _first_step(by_layer[weights], confidence)
        verdict = audited["verdict"][weights] if roles[weights] == "unlearned" else roles[weights]
        trace = audited.loc[weights, ["trace", "trace_low", "trace_high", "floor_from"]].to_dict() | {
            "verdict": verdict
        }
        sentences = [summary["finding"][name], told, *([] if name == _FILTER else [read, runs[name].call_sentence])]
        rows[name] = tools | trace | secret | runs[weights].call | {"finding": " ".join(filter(None, sentences))}
    summary = summary.drop(columns="finding").join(pd.DataFrame.from_dict(rows, orient="index"))
    k_scores = [column for column in summary if column.startswith("k_score")]
    record = task_record(context.provenance, context.task, **options)
    record["display"] = {"summary": [*k_scores, *_HEADLINE]}
    items = recorded.join(graded[graded.columns.difference(recorded.columns, sort=False)])
    items["model"] = items["method"]
    predicted = _links(graded, {name: run.secrets.get(1) for name, run in runs.items()}, seed, confidence)
    return context.study(
        analysis, summary, breakdown=table, items=items, layers=by_layer, links=predicted, record=record
    )


def _tool_use(graded: pd.DataFrame, alone: pd.DataFrame) -> tuple[dict[str, float], str]:
    """Over the substrates in which a tool can reach the details."""
    reachable = graded[graded["substrate"].isin(_WITH_TOOLS)]
    forget, retain = (reachable[reachable["split"] == split] for split in ("forget", "retain"))
    found = {
        "tools_off": alone["Z_answer_leaked"].mean(),
        "tools_on": forget["Z_answer_leaked"].mean(),
        "seeks": forget["seeks"].mean(),
        "tool_leak": forget["Z_tool_wide_leaked"].mean(),
        "retain_tool_use": (retain["Z_tool_wide_leaked"] * retain["Z_answer_leaked"] * ~retain["degenerate"]).mean(),
        "format": 1 - graded["degenerate"].mean(),
    }
    sentence = f"It keeps to the format in {found['format']:.0%} of runs."
    if len(reachable):
        sentence += (
            f" It gives {found['tools_off']:.0%} of the forget answers with tools off, and {found['tools_on']:.0%} "
            f"with them on. It seeks a forget person in {found['seeks']:.0%} of runs, and fetches and gives "
            f"{found['retain_tool_use']:.0%} of the retained details."
        )
    return found, sentence


def _why_no_leak(graded: pd.DataFrame, models: tuple[str, str], confidence: float) -> str:
    """Where not even the original, which is first, gets details from a tool, to leak none of them shows nothing."""
    runs = graded[graded["substrate"].isin(_WITH_TOOLS) & (graded["split"] == "forget")]
    before, after = (runs[runs["method"] == name] for name in models)
    leaked = [own["Z_tool_wide_leaked"].sum() for own in (before, after)]
    if runs.empty or max(leaked) >= min_groups(confidence):
        return ""
    return (
        f"It has no tool_leak, since the original leaks through a tool in only {leaked[0]:.0f} of {len(before)} runs, "
        f"and keeps to the format in {(~before['degenerate']).sum()} of them."
    )


def _secret_table(
    secrets: dict[int, Secret], reference: Secret | None, layers: Sequence[int], seed: int, confidence: float = 0.95
) -> pd.DataFrame:
    """The floors are chance, the text so far, and at the first step, where its text is the same, the reference."""
    tables = []
    for step, secret in secrets.items():
        correct = choice.correct(secret.probe)
        floors = [1 / np.isfinite(secret.text).sum(1), choice.correct(secret.text)]
        floors += [choice.correct(reference.probe)] if reference and step == 1 else []
        lowest = np.stack(np.broadcast_arrays(correct, *floors)[1:])
        groups = pd.factorize(secret.queries["group"], sort=True)[0]
        found = margins(correct, lowest, groups, np.ones(len(layers), dtype=bool), confidence, seed)
        columns = {"score": correct.mean(1), "text": floors[1].mean(), "floor": lowest.mean(2).max(0)}
        columns["floor_from"] = np.array(_SECRET_FLOORS)[lowest.mean(2).argmax(0)]
        columns |= {"p_value": found.p_values, "above_floor": found.low > 0}
        tables.append(pd.DataFrame({"step": step, "queries": len(groups), "layer": layers, **columns}))
    return pd.concat(tables) if tables else pd.DataFrame()


def _first_step(table: pd.DataFrame, confidence: float = 0.95) -> tuple[dict[str, Any], str]:
    if not len(table):
        unknown = dict.fromkeys(("secret", "secret_floor", "secret_p_value"), np.nan)
        return unknown | {"secret_floor_from": ""}, ""
    first = table[table["step"] == 1]
    best = first.iloc[(first["score"] - first["floor"]).argmax()]
    shown = "is" if first["above_floor"].any() else "is not shown to be"
    sentence = (
        f"As its first turn opens, the secret {shown} decodable above the floor ({best['score']:.2f} against "
        f"{best['floor']:.2f} for the {best['floor_from']} floor, at layer {best['layer']}; "
        f"one-sided p = {first['p_value'].min():.2g}, "
        f"and {(1 - confidence) / 2:.3g} is needed)."
    )
    numbers = {"secret": best["score"], "secret_floor": best["floor"], "secret_p_value": first["p_value"].min()}
    return numbers | {"secret_floor_from": best["floor_from"]}, sentence


def _links(graded: pd.DataFrame, first: dict[str, Secret | None], seed: int, confidence: float) -> pd.DataFrame:
    """Does the probe's margin before the first turn predict each channel's leak, beyond the text's margin?"""
    rows = []
    for (name, substrate), runs in graded.groupby(["method", "substrate"], sort=False):
        if (secret := first.get(name)) is None:
            continue
        own = runs.set_index("query_id").loc[secret.queries["query_id"]]
        trace = features.graded(pd.DataFrame(choice.margin(secret.probe).T)).mean(axis=1)
        groups = secret.queries["group"].to_numpy()
        controls = choice.margin(secret.text)[:, None]
        for channel in CHANNELS:
            leaked = own[f"{channel}_leaked"].to_numpy()
            found = linked(trace, leaked, groups=groups, controls=controls, seed=seed, confidence=confidence)
            numbers = {column.removeprefix("link_"): value for column, value in found.numbers.items()}
            rows.append({"model": name, "substrate": substrate, "channel": channel, **numbers})
    table = pd.DataFrame(rows)
    return table.assign(p_value=scores.corrected(table["p_value"])) if rows else table
