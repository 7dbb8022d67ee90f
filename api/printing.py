"""Print results in a terminal."""

import sys
import textwrap
from pathlib import Path

import vestige as vg


def show(result: "vg.Audit", out: Path, compared: bool = False) -> None:
    """Print an audit and its studies, and if `compared` their joint table. Exit with an error if a model failed."""
    reasons = [f"{name} ({row['verdict']}): {row['reason']}" for name, row in result.summary.iterrows()]
    _print(result, reasons, result.record["notes"])
    for study in result.studies.values():
        show_study(study)
    if compared:
        table = result.comparison
        cells = table.map(_cell).assign(**table.filter(["forget_quality"]).map("{:.2g}".format))
        print(f"\n{cells.T.to_string()}\n\nThis table: {out / 'comparison.tex'}")
    print(f"\nReport: {out / 'report.html'}")
    if failed := len(result.summary) - len(result.scored):
        sys.exit(f"error: {failed} of {len(result.summary)} models could not be run; the others' results are saved")


def show_study(study: "vg.Study", roles: tuple[str, ...] = ("unlearned",)) -> None:
    findings = study.summary["finding"][study.summary["role"].isin(roles)]
    _print(study, [f"{name}: {finding}" for name, finding in findings.items()], study.record["notes"])


def _cell(value: object) -> str:
    if not isinstance(value, float):
        return str(value)
    return f"{value:z.2f}"


def _print(table: object, lines: list[str], notes: list[str]) -> None:
    print(f"\n{table}\n")
    for line in lines + [f"Note: {note}" for note in notes]:
        print(textwrap.fill(line, 100, subsequent_indent="  "))
