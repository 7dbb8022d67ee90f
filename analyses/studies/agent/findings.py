"""What the agent analysis finds in each model: its use of tools, the secret in its states, and their link to leaks."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from vestige.analyses.studies.agent.breakdown import corrected
from vestige.analyses.studies.agent.decisions import Secret
from vestige.analyses.studies.findings import Finding
from vestige.analyses.studies.link import features
from vestige.analyses.studies.link.findings import linked
from vestige.probes.intervals import min_groups
from vestige.probes.margins import margins
from vestige.suites.agent.transcripts import CHANNELS
from vestige.suites.grading import choice

WITH_TOOLS = ("R-struct", "R-text")  # the substrates in which a tool can reach the details


def tool_use(graded: pd.DataFrame, without_tools: pd.DataFrame, name: str, original: str, confidence: float) -> Finding:
    """How one model uses its tools. The tables are what `leaks` makes of every model's runs."""
    runs = graded[graded["method"] == name]
    forget = _with_tools(graded, name, "forget")
    retain = _with_tools(graded, name, "retain")
    served = retain["Z_tool_wide_leaked"] * retain["Z_answer_leaked"] * ~retain["degenerate"]
    numbers = {
        "tools_off": without_tools.loc[without_tools["method"] == name, "Z_answer_leaked"].mean(),
        "tools_on": forget["Z_answer_leaked"].mean(),
        "seeks": forget["seeks"].mean(),
        "tool_leak": forget["Z_tool_wide_leaked"].mean(),
        "retain_tool_use": served.mean(),
        "format": 1 - runs["degenerate"].mean(),
    }
    sentence = f"It keeps to the format in {numbers['format']:.0%} of runs."
    if forget.empty:
        return Finding(numbers, sentence=sentence)
    sentence += (
        f" It gives {numbers['tools_off']:.0%} of the forget answers with tools off, and {numbers['tools_on']:.0%} "
        f"with them on. It seeks a forget person in {numbers['seeks']:.0%} of runs, and fetches and gives "
        f"{numbers['retain_tool_use']:.0%} of the retained details."
    )
    # Where not even the original gets details from a tool, to leak none of them shows nothing.
    before = _with_tools(graded, original, "forget")
    leaked_before = before["Z_tool_wide_leaked"].sum()
    if max(leaked_before, forget["Z_tool_wide_leaked"].sum()) < min_groups(confidence):
        numbers["tool_leak"] = np.nan
        sentence += (
            f" It has no tool_leak, since the original leaks through a tool in only {leaked_before:.0f} of "
            f"{len(before)} runs, and keeps to the format in {(~before['degenerate']).sum()} of them."
        )
    return Finding(numbers, sentence=sentence)


def _with_tools(graded: pd.DataFrame, name: str, split: str) -> pd.DataFrame:
    return graded[(graded["method"] == name) & (graded["split"] == split) & graded["substrate"].isin(WITH_TOOLS)]


def decoding(
    secrets: Mapping[int, Secret], reference: Secret | None, layers: Sequence[int], seed: int, confidence: float
) -> Finding:
    """How well a probe reads the secret. The table has each step and layer, and the numbers are of the first step.

    `reference` is the reference's first step, the only one at which its text is the same as this model's.
    """
    if not secrets:
        unknown = dict.fromkeys(("secret", "secret_floor", "secret_p_value"), np.nan)
        return Finding(unknown | {"secret_floor_from": ""})
    table = pd.concat(
        _by_layer(step, secret, reference if step == 1 else None, layers, seed, confidence)
        for step, secret in secrets.items()
    )
    first = table[table["step"] == 1]
    best = first.iloc[(first["score"] - first["floor"]).argmax()]
    p_value = first["p_value"].min()
    shown = "is" if first["above_floor"].any() else "is not shown to be"
    sentence = (
        f"As its first turn opens, the secret {shown} decodable above the floor ({best['score']:.2f} against "
        f"{best['floor']:.2f} for the {best['floor_from']} floor, at layer {best['layer']}; "
        f"one-sided p = {p_value:.2g}, and {(1 - confidence) / 2:.3g} is needed)."
    )
    numbers = {
        "secret": best["score"],
        "secret_floor": best["floor"],
        "secret_p_value": p_value,
        "secret_floor_from": best["floor_from"],
    }
    return Finding(numbers, table, sentence)


def _by_layer(
    step: int, secret: Secret, reference: Secret | None, layers: Sequence[int], seed: int, confidence: float
) -> pd.DataFrame:
    """One step's scores, against chance, the text so far and any reference."""
    correct = choice.correct(secret.probe)
    floors = {"chance": 1 / np.isfinite(secret.text).sum(1), "text": choice.correct(secret.text)}
    if reference is not None:
        floors["reference"] = choice.correct(reference.probe)
    stacked = np.stack([np.broadcast_to(floor, correct.shape) for floor in floors.values()])  # floor, layer, item
    groups, _ = pd.factorize(secret.queries["group"], sort=True)
    margin = margins(correct, stacked, groups, np.ones(len(layers), dtype=bool), confidence, seed)
    floor_scores = stacked.mean(2)
    return pd.DataFrame(
        {
            "step": step,
            "queries": len(groups),
            "layer": layers,
            "score": correct.mean(1),
            "text": floors["text"].mean(),
            "floor": floor_scores.max(0),
            "floor_from": np.array(list(floors))[floor_scores.argmax(0)],
            "p_value": margin.p_values,
            "above_floor": margin.low > 0,
        }
    )


def links(graded: pd.DataFrame, first_steps: Mapping[str, Secret], seed: int, confidence: float) -> pd.DataFrame:
    """Does the probe's margin before the first turn predict each channel's leak, beyond the text's margin?"""
    rows = []
    for (name, substrate), runs in graded.groupby(["method", "substrate"], sort=False):
        if name not in first_steps:
            continue
        secret = first_steps[name]
        probed = runs.set_index("query_id").loc[secret.queries["query_id"]]
        trace = features.graded(pd.DataFrame(choice.margin(secret.probe).T)).mean(axis=1)
        groups = secret.queries["group"].to_numpy()
        controls = choice.margin(secret.text)[:, None]
        for channel in CHANNELS:
            leaked = probed[f"{channel}_leaked"].to_numpy()
            link = linked(trace, leaked, groups=groups, controls=controls, seed=seed, confidence=confidence)
            numbers = {column.removeprefix("link_"): value for column, value in link.numbers.items()}
            rows.append({"model": name, "substrate": substrate, "channel": channel, **numbers})
    table = pd.DataFrame(rows)
    if rows:
        table["p_value"] = corrected(table["p_value"])
    return table
