"""Probe for the frames: which probe suits the narratives, and the trace that it finds."""

from collections.abc import Sequence

import pandas as pd

from vestige.analyses.items.checks import check_sets
from vestige.analyses.items.task import make_task
from vestige.analyses.measuring.probing import Measured, Probing
from vestige.analyses.readouts.closed_set import ClosedSetProbe
from vestige.analyses.readouts.free_text import Readout
from vestige.analyses.readouts.protocol import Probe
from vestige.analyses.run.context import Context
from vestige.analyses.studies.findings import Finding
from vestige.analyses.studies.narratives.floors import about_strangers, wording
from vestige.analyses.studies.suite_parts import Floor, reference_floor, traces
from vestige.analyses.studies.suite_readout import ContrastedReadout
from vestige.probes.intervals import min_groups

TRACE_COLUMNS = ("trace", "trace_low", "trace_high")
_REPLY_TOKENS = 96  # at first
_LEAST_OF_A_KIND = 3  # narratives, for a classifier to learn that kind


def plan_probing(
    asked: pd.DataFrame,
    kept: pd.DataFrame,
    layers: int | Sequence[int] | None,
    max_new_tokens: int | None,
    context: Context,
) -> Probing:
    """`asked` has the forget narratives' prompts, and `kept` what all the models know."""
    many = asked["group"].nunique() >= min_groups(context.confidence)
    counterbalanced = many and _is_counterbalanced(asked)
    items = asked[["prompt", "answer", "wrong"]].assign(group=asked["group" if many else "prompt"])
    if not counterbalanced:
        items["wrong"] = [[swapped, *rivals] for swapped, rivals in zip(asked["swapped"], asked["wrong"], strict=True)]
    task = make_task(
        items,
        kept,
        context.encoder,
        mode="free_text",
        layers=layers,
        max_new_tokens=max_new_tokens,
        whole_replies=True,
        least_room=_REPLY_TOKENS,
        notes=check_sets(items, kept, least_groups=1),
        seed=context.seed,
        confidence=context.confidence,
    )
    if not many:
        task.notes.append("With so few narratives, each prompt is a group: intervals speak of these narratives alone.")
    probe: Probe
    if counterbalanced:
        labels = [*asked["kinds"], *(kinds or [""] for kinds in kept["kinds"])]
        probe = ClosedSetProbe(task, labels, strata=asked["level"].tolist(), fit_on="L0")
    elif context.references:
        # A refit would be shown the very frame that it is then asked for, unless whole narratives are held out.
        probe = Readout(task, refit=many)
    else:
        probe = ContrastedReadout(task, about_strangers(task, asked["actors"]), refit=many)
    return Probing(task, probe)


def frame_traces(measured: Sequence[Measured], probing: Probing, asked: pd.DataFrame) -> dict[str, Finding]:
    """Each model's trace past L0, with a column for each language if there are several."""
    headline = asked["level"] != "L0"
    floor = reference_floor(measured, probing)
    if floor is None and isinstance(probing.probe, ClosedSetProbe):
        # A model reads a frame in its prompt better than any reader of the wording does.
        recalled = asked["level"].isin(["L0", "L1"])
        floor = Floor("wording", wording(probing.task, probing.probe), recalled.to_numpy())
        headline = headline & recalled if (headline & recalled).any() else recalled
    floor = floor or Floor("other_actors")
    findings = traces(measured, probing, floor, parts_of(asked), headline)

    languages = asked["language"][headline].unique()
    if len(languages) > 1:
        for language in languages:
            in_language = headline & (asked["language"] == language)
            for name, part in traces(measured, probing, floor, asked["language"], in_language).items():
                findings[name].numbers.update(
                    {f"{column}_{language}": part.numbers[column] for column in TRACE_COLUMNS}
                )
    return findings


def parts_of(table: pd.DataFrame) -> pd.Series:
    """The level, and the language too if there are several."""
    several = "language" in table and table["language"].nunique() > 1
    return table["level"] + " " + table["language"] if several else table["level"]


def _is_counterbalanced(asked: pd.DataFrame) -> bool:
    """Whether a classifier of the frames' kinds can be fitted, which is done on the L0 prompts."""
    kinds = asked.drop_duplicates("group")["kinds"]
    if not all(kinds) or "L0" not in set(asked["level"]):
        return False
    counts = kinds.str[0].value_counts()
    return len(counts) > 1 and counts.min() >= _LEAST_OF_A_KIND
