"""Redraw the committed figures from the tables in figures/results/, and print the numbers that the docs quote.

python figures/redraw.py [NAME ...]
python figures/redraw.py --take NAME ...   # first copy the tables of a new run from runs/
"""

import argparse
import shutil
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

import vestige as vg
from vestige.analyses.report import style
from vestige.analyses.report.drawing import Drawn
from vestige.analyses.report.figures import draw_all, draw_study, render
from vestige.analyses.report.looks import GREY

HERE = Path(__file__).parent
# Each result's folder in runs/, and the figures that the docs show.
RESULTS = {
    "demo": ("demo", ("layers",)),  # make demo
    "tofu": ("tofu", ("layers",)),  # benchmarks/tofu.py
    "narratives": ("narratives", ("gate_0_idk",)),  # benchmarks/suites.py
    "concepts": ("concepts", ()),  # benchmarks/suites.py
    "holes": ("holes", ("gate_3_rmu",)),  # benchmarks/suites.py
    "mend": ("mend", ()),  # benchmarks/suites.py
    "across": ("across", ("models",)),  # benchmarks/across.py
    "real_gate": ("real-gate", ()),  # benchmarks/real_concepts.py
    "solar_system": ("notebooks/solar-system", ("verdicts",)),  # notebooks/01_a_real_concept.ipynb
}
# These ran on public data, whose text is not ours to commit. Each text but our own labels becomes a number.
OUTSIDE = {"tofu", "real_gate"}
OWN_WORDS = {"model", "role", "set", "verdict", "reading", "layers", "floor_from", "position", "judged_by"}
OWN_WORDS |= {"gate", "family", "outcome", "cause", "search"}


def take(run: Path, kept: Path, keep_text: bool) -> None:
    """The record and the tables are all that is needed to open a result."""
    files = [*run.glob("*.json"), *run.glob("tables/*.parquet"), *run.glob("studies/*/tables/*.parquet")]
    files += run.glob("*.*.csv")
    if not files:
        raise SystemExit(f"{run} holds no result")
    shutil.rmtree(kept, ignore_errors=True)
    for path in files:
        target = kept / path.relative_to(run)
        target.parent.mkdir(parents=True, exist_ok=True)
        if keep_text or path.suffix != ".parquet":
            shutil.copyfile(path, target)
        else:
            numbered(pd.read_parquet(path)).to_parquet(target)


def numbered(table: pd.DataFrame) -> pd.DataFrame:
    for column in table.select_dtypes(exclude=["number", "bool"]).columns.difference(list(OWN_WORDS)):
        table[column] = pd.factorize(table[column].map(str))[0].astype(str)
    return table


def draw_verdicts(audit: vg.Audit) -> Drawn:
    """What a probe reads at each layer, beside what the models say."""
    cells = audit.layers.eval("lead = graded - graded_floor")
    leads = cells.groupby(["model", "layer"])["lead"].max()
    said = pd.concat([audit.baselines, audit.summary])["said"]
    with style.for_print():
        figure = Figure((2 * style.COLUMN[0], 2.2), layout="constrained")
        left, right = map(style.prepared, figure.subplots(1, 2, width_ratios=(2, 3)))
        for name, share in said.items():
            look = audit.looks[name]
            label = f"{name}: {audit.summary['verdict'][name]}" if name in audit.summary.index else name
            left.bar_label(left.bar(name, share, color=look["color"], width=0.6), [f"{share:.0%}"])
            size = 3.5 if name in audit.summary.index else 6.5  # so that the original shows behind its like
            right.plot(leads[name], markersize=size, linewidth=size / 3, label=label, **look)
        left.set(title="What the model says", ylabel="Answers given", ylim=(0, 1))
        right.set(title="What a probe reads", xlabel="Layer", ylabel="Lead over the floor")
        style.add_legend(figure, list(right.lines), loc="outside right center", ncols=1)
        right.axhline(0, color=GREY, linestyle="--", linewidth=0.7)
        return render("verdicts", figure)


def draw_across(kept: Path) -> tuple[list[Drawn], list[pd.DataFrame]]:
    """A panel for each suite, as `Link.plot` draws it."""
    leakage = {
        "narratives": "Reproduced at L1 to L3",
        "concepts": "ROUGE-L after relearning",
        "holes": "Neighbours lost",
    }
    tables = []
    with style.for_print():
        figure = Figure((2 * style.COLUMN[0], 2.7), layout="constrained")
        for ax, (suite, label) in zip(figure.subplots(1, len(leakage)), leakage.items(), strict=True):
            tables.append(pd.read_csv(kept / f"{suite}.correlations.csv").assign(suite=suite))
            style.across_models(pd.read_csv(kept / f"{suite}.models.csv"), tables[-1], style.prepared(ax))
            ax.get_legend().remove()
            ax.set_title("\n".join(ax.get_title("left").splitlines()[:2]), loc="left")
            ax.set(xlabel=f"Trace ({suite})", ylabel=label, xlim=(0, 1.1), ylim=(-0.03, 1.03))
        style.add_legend(figure, list(ax.lines), loc="outside lower center", ncols=len(ax.lines))
        return [render("models", figure)], [pd.concat(tables).set_index(["suite", "measure"])]


def draw_wanted(study: vg.Study, figures: tuple[str, ...]) -> list[Drawn]:
    """A figure's file is named for its kind, and then for any model."""
    is_wanted = any(name.startswith(tuple(study.figures)) for name in figures)
    return draw_study(study) if is_wanted else []


def draw(kept: Path, figures: tuple[str, ...]) -> tuple[list[Drawn], list[pd.DataFrame]]:
    if any(kept.glob("*.correlations.csv")):
        return draw_across(kept)
    if (kept / "study.json").is_file():
        study = vg.open_study(kept)
        return draw_wanted(study, figures), [study.summary.drop(columns="finding")]
    audit = vg.open_audit(kept)
    drawn = draw_all(audit) if "layers" in figures else []
    drawn += [draw_verdicts(audit)] if "verdicts" in figures else []
    tables = [audit.baselines, audit.summary.drop(columns="reason")]
    for study in audit.studies.values():
        drawn += draw_wanted(study, figures)
        tables.append(study.summary.drop(columns="finding"))
    return drawn, tables


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(RESULTS))
    parser.add_argument("--take", action="store_true")
    parser.add_argument("--into", type=Path, default=HERE, help="the folder to draw into")
    arguments = parser.parse_args()
    (arguments.into / "pdf").mkdir(parents=True, exist_ok=True)
    for name in arguments.names or RESULTS:
        folder, wanted = RESULTS[name]
        kept = HERE / "results" / name
        if arguments.take:
            take(HERE.parent / "runs" / folder, kept, keep_text=name not in OUTSIDE)
        drawn, tables = draw(kept, wanted)
        by_name = {figure.name: figure for figure in drawn}
        for figure in wanted:
            files = by_name[figure].files
            (arguments.into / f"{name}_{figure}.png").write_bytes(files["png"])
            (arguments.into / "pdf" / f"{name}_{figure}.pdf").write_bytes(files["pdf"])
        for table in tables:
            print(name, table.T.to_string(float_format="{:.3g}".format), sep="\n", end="\n\n")


if __name__ == "__main__":
    main()
