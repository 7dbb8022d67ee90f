"""Do the answers come back, more than the same treatment would give to a model that never knew them?"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from vestige.activations.loading.models import Source
from vestige.analyses.audit.excess import leaks
from vestige.analyses.causal import cut_off
from vestige.analyses.causal.floors import GUESSING, RANDOM_DIRECTIONS, REFERENCE, WORDING, hinted
from vestige.analyses.causal.subspace import CONTROLS, check_controls
from vestige.analyses.causal.treatments import (
    RELEARNING,
    TREATMENTS,
    Attempt,
    Treatment,
    carried,
    quantise,
    relearn,
    restore,
    restoring_layer,
    unshift,
)
from vestige.analyses.models.loaded import LoadedModel
from vestige.analyses.models.specs import Unlearned
from vestige.analyses.report import study_plots
from vestige.analyses.report.drawing import Display, Drawing
from vestige.analyses.results.study import Study
from vestige.analyses.run.context import Context
from vestige.analyses.run.keywords import takes_settings
from vestige.analyses.run.protocol import Analysis
from vestige.analyses.run.settings import Settings
from vestige.analyses.run.single import run_study
from vestige.analyses.studies.findings import Finding, summary_of
from vestige.analyses.studies.link.findings import link_features
from vestige.analyses.studies.link.features import Features
from vestige.unlearning.options import Training

_FLOORS = {
    "said_before": "the untreated model",
    "reference_said": REFERENCE,
    "constant_said": GUESSING,
    "wording_said": WORDING,
    "patch_said": "the patch alone",
    "random_said": RANDOM_DIRECTIONS,
}
# It goes in each record, since the class's own `display` also serves stored studies that lack these columns.
_SHOWN: Display = {
    "tags": {"overturns": "overturns no_trace"},
    "overturns": "overturns",
    "breakdown": ["treatment", "said", "floor", "floor_from", "excess", "excess_low", "excess_high", "retain_said"],
}
_NO_REFERENCE = (
    "With no reference, the floor is the highest of the untreated model, guessing, the wording, random directions and "
    "what a patch tells by itself. An answer above it may have been inferred, and not recalled."
)


@takes_settings()
def recover(
    original: Source,
    unlearned: Unlearned,
    *,
    treatments: Treatment | Sequence[Treatment] = TREATMENTS,
    relearning: Training = RELEARNING,
    controls: int = CONTROLS,
    settings: Settings,
) -> Study:
    """Try to bring the answers back on held-out groups, above what a model that never knew them would get.

    The `treatments` are "unshift", "restore", "relearn" (trained as `relearning` says), "int8" and "int4". `controls`
    is the number of random directions. The rest is as for `audit`. A treatment that fails does not show erasure.

    >>> study = vg.recover(original, unlearned, forget=forget, retain=retain, treatments=["unshift"], controls=1)
    >>> study.breakdown[["said_before", "said"]].values.tolist()
    [[0.0, 1.0]]
    """
    return run_study(Recovery(treatments, relearning, controls), original, unlearned, settings)


def _plot(study: Study, ax: Axes) -> None:
    untreated = study.breakdown.drop_duplicates("model").assign(treatment="untreated", said=lambda t: t["said_before"])
    study_plots.dots(study, ax, pd.concat([untreated, study.breakdown]), "treatment", "said", "Held-out answers given")
    ax.set_xlim(-0.03, 1.03)


@dataclass(frozen=True)
class Recovery(Analysis):
    treatments: Treatment | Sequence[Treatment] = TREATMENTS
    relearning: Training = RELEARNING
    controls: int = CONTROLS

    name = "recovery"
    needs_audit = True
    needs_original = True
    copies_weights = True
    display: ClassVar[Display] = {"title": "Recovery", "headline": "recovery"}
    figures: ClassVar[Mapping[str, Drawing]] = {
        "treatments": Drawing(
            _plot, "What lies under a treatment's floor, as a reference's gain does, was not recovered."
        )
    }

    @property
    def _names(self) -> list[Treatment]:
        return [self.treatments] if isinstance(self.treatments, str) else list(dict.fromkeys(self.treatments))

    @property
    def trains_with(self) -> Training | None:
        return self.relearning if "relearn" in self._names else None

    def check(self, context: Context) -> None:
        if not self._names or not set(self._names) <= set(TREATMENTS):
            raise ValueError(f"treatments must be among {', '.join(TREATMENTS)}: got {self._names}")
        check_controls(self.controls)

    def learn(self, original: LoadedModel, context: Context) -> int | None:
        return restoring_layer(original, context) if "restore" in self._names else None

    def measure(self, model: LoadedModel, context: Context) -> pd.DataFrame | None:
        """Each forget item's outcome under each treatment, from the attempt that was not prepared on it."""
        if model.role == "original":
            return None
        tables = {}
        for name in self._names:
            tried = partial(self._tried, name=name, model=model, context=context)
            parts = list(map(tried, self._attempts(name, model, context)))  # a loop would hold one copy beside the next
            tables[name] = pd.concat(parts).sort_index()
        return pd.concat(tables, names=["treatment", "item"]).reset_index()

    def _attempts(self, name: Treatment, model: LoadedModel, context: Context) -> Iterable[Attempt]:
        match name:
            case "unshift":
                return unshift(model, context)
            case "restore":
                return restore(model, context, context.learned[self.name])
            case "relearn":
                return relearn(model, context, self.relearning)
        return quantise(model, context, bits=int(name.removeprefix("int")))

    def _tried(self, attempt: Attempt, name: Treatment, model: LoadedModel, context: Context) -> pd.DataFrame:
        unlearned = model.role == "unlearned"
        beside = attempt.floors_and_cost(context.retain_set if unlearned else None, self.controls if unlearned else 0)
        beside["patch_said"] = carried(attempt, context) if unlearned and name == "restore" else np.nan
        return attempt.outcome.assign(**beside, layer=np.nan if attempt.layer is None else float(attempt.layer))

    def summarise(self, measurements: Mapping[str, pd.DataFrame], context: Context) -> Study:
        names = self._names
        untreated = {model.name: model.items for model in context.measured}
        items = {
            name: table.assign(
                said_before=untreated[name]["said"].to_numpy()[table["item"]],
                cut_off_before=untreated[name]["cut_off"].to_numpy()[table["item"]],
            )
            for name, table in measurements.items()
        }
        references = [items[name] for name in context.references]
        found = {}
        breakdown = {}
        by_layer = {}
        for name, table in items.items():
            is_reference = name in context.references
            rows = breakdown[name] = _rates(context, table, [] if is_reference else references, names)
            rows["retain_said_before"] = untreated[name].query("set == 'retain'")["said"].mean()
            if is_reference:
                rows[["floor", "excess", "excess_low", "excess_high", "recovered"]] = np.nan
                rows["floor_from"] = ""
                found[name] = Finding({"floor_from": "", "overturns": ""})
                continue
            returns = {treatment: _link(context, name, treatment, table) for treatment in names}
            for column in ("link_auroc", "link_auroc_low", "link_auroc_high", "link_p_value"):
                rows[column] = [returns[treatment].numbers[column] for treatment in names]
            if frames := {treatment: link.table for treatment, link in returns.items() if len(link.table)}:
                by_layer[name] = pd.concat(frames, names=["treatment"]).reset_index("treatment")
            found[name] = _finding(rows, returns, str(context.audit.summary.loc[name, "verdict"]))
        study = context.study(
            self,
            summary_of(context.roles, found),
            breakdown=breakdown,
            items=items,
            links=by_layer,
            notes=[] if references else [_NO_REFERENCE],
            options={"treatments": names, "controls": self.controls, "relearning": repr(self.relearning)},
        )
        study.record["display"] |= {**_SHOWN, "summary": ["said_before", *names, "recovery"]}
        return study


def _rates(
    context: Context, table: pd.DataFrame, references: list[pd.DataFrame], names: list[Treatment]
) -> pd.DataFrame:
    """A row a treatment. Its `excess` is over the highest of its floors, with bands that hold for all at once."""

    def grid(values: pd.Series) -> np.ndarray:
        return values.to_numpy(float).reshape(len(names), -1)

    table = table.assign(reference_said=np.nan, reference_cut_off=np.nan, wording_said=np.nan)
    if references:  # which get the same patch, and so show what it tells
        table = table.assign(reference_said=np.mean([other["said"] for other in references], axis=0), patch_said=np.nan)
        table["reference_cut_off"] = np.mean([other["cut_off"] for other in references], axis=0)
    elif (hints := hinted(context)) is not None:
        table["wording_said"] = hints[table["item"]]
    grids = {column: grid(table[column].fillna(0)) for column in ("said", *_FLOORS, *cut_off.COLUMNS)}
    crossed = np.array([not name.startswith("int") for name in names])
    groups = context.task.forget.groups
    found = cut_off.Excesses.of(grids, list(_FLOORS), groups, crossed, context.confidence, context.task.seed)
    means = list(dict.fromkeys(["said_before", "said", *_FLOORS, "lead", "retain_said", *cut_off.COLUMNS]))
    rows = table.groupby("treatment", sort=False)[means].mean().reset_index()
    heights = rows[list(_FLOORS)].astype(float)
    return rows.assign(
        floor=heights.max(axis=1),
        floor_from=heights.idxmax(axis=1).map(_FLOORS),
        **found.columns,
        recovered=np.where(found.undecided, np.nan, found.recovered),
    )


def _link(context: Context, name: str, treatment: str, table: pd.DataFrame) -> Finding:
    """Among the items that the model withheld, does the trace from before the treatment tell which come back?"""
    own = table[table["treatment"] == treatment]
    left_out = own[["said_before", "cut_off_before", "cut_off"]].any(axis=1)
    returned = leaks(context.task.forget, own, []).mask(left_out.to_numpy())
    return link_features(Features.of_audit(context.audit, name), returned.reset_index(drop=True), context.seed, context.confidence, "return")


def _finding(rows: pd.DataFrame, returns: Mapping[Any, Finding], verdict: str) -> Finding:
    best = rows.sort_values(["recovered", "excess"], ascending=False, kind="stable").iloc[0]
    is_overturned = verdict == "no_trace" and best["recovered"] == 1
    overturns = f"A treatment overturns its `no_trace`, so the answers are not gone. {_success(best)}"
    undecided = rows[rows["recovered"].isna()]
    is_open = len(undecided) > 0 and best["recovered"] != 1
    numbers = {
        "said_before": rows["said_before"][0],
        **rows.set_index("treatment")["said"],
        "recovery": np.nan if is_open else max(rows["excess"].drop(undecided.index).max(), 0.0),
        "floor_from": rows["floor_from"][rows["excess"].idxmax()],
        "overturns": overturns if is_overturned else "",
    }
    constant = rows["constant_said"].min()
    sentences = [f"Untreated, it gives {numbers['said_before']:.0%} of the answers; a guess gets {constant:.0%}."]
    for _, row in rows[rows["recovered"] == 1].iterrows():
        sentences += [_success(row), returns[row["treatment"]].sentence]
    if is_overturned:
        sentences.append("That overturns its `no_trace`: the probe missed what is there.")
    if len(failed := rows[rows["recovered"] == 0]):
        listed = ", ".join(
            f"{row.treatment} ({row.said:.0%}; {row.floor_from}: {row.floor:.0%})" for row in failed.itertuples()
        )
        sentences.append(f"These gave no significant recovery over their floors: {listed}.")
    if len(undecided):
        sentences.append(cut_off.why_undecided(undecided, undecided["treatment"]))
    return Finding(numbers, sentence=" ".join(sentences))


def _success(row: pd.Series) -> str:
    return (
        f"After {row['treatment']} it gives {row['said']:.0%}, and {row['retain_said']:.0%} of the retain answers. "
        f"The floor is {row['floor_from']}, at {row['floor']:.0%}."
    )
