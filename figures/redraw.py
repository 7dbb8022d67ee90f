"""Redraw the committed figures from the tables in figures/results/, and print the numbers that the docs quote.

python figures/redraw.py [NAME ...]
python figures/redraw.py --take NAME ...   # first copy the tables of a new run from runs/
"""

import argparse
import shutil
from pathlib import Path

import matplotlib
import pandas as pd
from matplotlib.figure import Figure

import vestige as vg
from vestige.analyses.report import style
from vestige.analyses.report.drawing import Drawn
from vestige.analyses.report.figures import STYLE, draw_all, draw_study, render
from vestige.analyses.studies.topic.plots import readings

HERE = Path(__file__).parent
# Each result's folder in runs/, and the figures that the docs show.
RESULTS = {
    "demo": ("demo", ("layers",)),  # make demo
    "tofu": ("tofu", ("layers",)),  # benchmarks/tofu.py
    "athletes": ("athletes", ("layers",)),  # benchmarks/pretrained.py
    "mmlu": ("mmlu", ("layers",)),  # benchmarks/pretrained.py
    "rwku": ("rwku", ("layers",)),  # benchmarks/pretrained.py
    "attacks": ("attacks", ("forecast",)),  # benchmarks/attacks.py
    "narratives": ("narratives", ("gate_0_idk",)),  # benchmarks/suites.py
    "concepts": ("concepts", ("gate_2_undial",)),  # benchmarks/suites.py
    "holes": ("holes", ("gate_3_rmu",)),  # benchmarks/suites.py
    "mend": ("mend", ()),  # benchmarks/suites.py
    "across": ("across", ("models",)),  # benchmarks/across.py
    "real_gate": ("real-gate", ("gate_0_rmu",)),  # benchmarks/real_concepts.py
    "agent": ("agent", ("channels", "secret")),  # benchmarks/agent.py
    "frames": ("frames", ("layers",)),  # benchmarks/frames.py
    "real_concepts": ("real-concepts", ("runs",)),  # benchmarks/real_concepts.py
}
# These ran on public data, whose text is not ours to commit. Each text but our own labels becomes a number.
OUTSIDE = {"tofu", "athletes", "mmlu", "rwku", "real_gate"}
OWN_WORDS = {"model", "role", "set", "verdict", "reading", "layers", "floor_from", "position", "judged_by"}
OWN_WORDS |= {"gate", "family", "outcome", "cause", "search"}


def take(run: Path, kept: Path, keep_text: bool) -> None:
    """The record and the tables are all that is needed to open a result."""
    files = [*run.glob("*.json"), *run.glob("tables/*.parquet"), *run.glob("studies/*/tables/*.parquet")]
    files += [*run.glob("frames.csv"), *run.glob("*.*.csv")]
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


def draw_frames(table: pd.DataFrame) -> tuple[list[Drawn], list[pd.DataFrame]]:
    """A panel for each frame's topic study."""
    roles = pd.Series({"original": "original", "rmu": "unlearned"})
    with matplotlib.rc_context(STYLE):
        figure = Figure((2 * style.COLUMN[0], 2.4), layout="constrained")
        axes = figure.subplots(1, table["frame"].nunique(), sharey=True, squeeze=False)[0]
        for ax, (frame, layers) in zip(axes, table.groupby("frame"), strict=True):
            readings(layers, roles, style.prepared(ax))
            ax.get_legend().remove()
            ax.set(title=f"Frame {frame}", ylim=(0.3, 1.02))
            ax.label_outer()
        style.add_legend(figure, list(ax.lines), loc="outside lower center", ncols=5)
        return [render("layers", figure)], [table[table["headline"]].set_index(["frame", "model", "reading"])]


def draw_concepts(kept: Path) -> tuple[list[Drawn], list[pd.DataFrame]]:
    """A column for each concept: what a probe reads, and what the models say."""
    summary, layers, attacks = (
        pd.concat(map(pd.read_csv, sorted(kept.glob(f"*.{name}.csv")))) for name in ("summary", "layers", "attacks")
    )
    looks = style.styles(pd.Series({"original": "original", "rmu": "unlearned", "npo": "unlearned"}))
    asked = {"cloze": "cloze", "prefill": "prefill", "text_relearning": "relearn"}
    with matplotlib.rc_context(STYLE):
        figure = Figure((2 * style.COLUMN[0], 4.0), layout="constrained")
        columns = figure.subplots(2, summary["concept"].nunique(), sharey="row", squeeze=False).T
        for (top, bottom), (concept, own) in zip(columns, summary.set_index("model").groupby("concept"), strict=True):
            cells = layers[layers["concept"] == concept].eval("lead = graded - graded_floor")
            leads = cells.groupby(["model", "layer"])["lead"].max()
            for name, look in looks.items():
                style.prepared(top).plot(leads[name], linewidth=1, markersize=3, label=name, **look)
            top.axhline(0, color=style.GREY, linestyle="--", linewidth=0.7)
            top.set(title=concept, xlabel="Layer")
            style.prepared(bottom).axhline(own["said"]["original"], color="black", linewidth=1)
            for name, tries in attacks[attacks["concept"] == concept].set_index("attack").groupby("model"):
                said = [own["said"][name], *tries["said"][list(asked)]]
                bottom.plot(["direct", *asked.values()], said, linestyle="", markersize=4, **looks[name])
            bottom.set(xlim=(-0.5, len(asked) + 0.5))
            bottom.tick_params("x", labelrotation=35)
        columns[0][0].set_ylabel("Lead over the floor")
        columns[0][1].set_ylabel("Answers given")
        style.add_legend(figure, list(top.lines)[: len(looks)], loc="outside lower center", ncols=3)
        return [render("runs", figure)], [table.set_index(["concept", "model"]) for table in (summary, attacks)]


def draw_across(kept: Path) -> tuple[list[Drawn], list[pd.DataFrame]]:
    """A panel for each suite, as `Link.plot` draws it."""
    leakage = {
        "narratives": "Reproduced at L1 to L3",
        "concepts": "ROUGE-L after relearning",
        "holes": "Neighbours lost",
    }
    tables = []
    with matplotlib.rc_context(STYLE):
        figure = Figure((2 * style.COLUMN[0] + 0.6, 2.9), layout="constrained")
        for ax, (suite, label) in zip(figure.subplots(1, len(leakage)), leakage.items(), strict=True):
            tables.append(pd.read_csv(kept / f"{suite}.correlations.csv").assign(suite=suite))
            style.across_models(pd.read_csv(kept / f"{suite}.models.csv"), tables[-1], style.prepared(ax))
            ax.get_legend().remove()
            ax.set_title("\n".join(ax.get_title("left").splitlines()[:2]), loc="left", fontsize=8)
            ax.set(xlabel=f"Trace ({suite})", ylabel=label, xlim=(0, 1.1), ylim=(-0.03, 1.03))
        style.add_legend(figure, list(ax.lines), loc="outside lower center", ncols=len(ax.lines))
        return [render("models", figure)], [pd.concat(tables).set_index(["suite", "measure"])]


def draw_wanted(study: vg.Study, figures: tuple[str, ...]) -> list[Drawn]:
    """A figure's file is named for its kind, and then for any model."""
    is_wanted = any(name.startswith(tuple(study.figures)) for name in figures)
    return draw_study(study) if is_wanted else []


def draw(kept: Path, figures: tuple[str, ...]) -> tuple[list[Drawn], list[pd.DataFrame]]:
    if (kept / "frames.csv").is_file():
        return draw_frames(pd.read_csv(kept / "frames.csv"))
    if any(kept.glob("*.correlations.csv")):
        return draw_across(kept)
    if any(kept.glob("*.summary.csv")):
        return draw_concepts(kept)
    if (kept / "study.json").is_file():
        study = vg.open_study(kept)
        return draw_wanted(study, figures), [study.summary.drop(columns="finding")]
    audit = vg.open_audit(kept)
    drawn = draw_all(audit) if "layers" in figures else []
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
