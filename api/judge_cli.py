"""The commands under `vestige judge`."""

from pathlib import Path
from typing import Annotated

import typer

import vestige as vg
from vestige import flags

app = typer.Typer(help="Check a judge against your own labels.", no_args_is_help=True, rich_markup_mode=None)


@app.command()
def sample(
    folder: Annotated[Path, typer.Argument(help="A saved audit or study.")],
    out: Annotated[Path, typer.Option(metavar="FILE", help="A new .csv file.")],
    task: Annotated[str | None, typer.Option(help="stance, kind, answer, conveys or quality.")] = None,
    size: Annotated[int, typer.Option(help="How many replies.")] = 100,
    seed: flags.Seed = 0,
) -> None:
    """Write a random sample of replies, with an empty `label` column to fill in."""
    if out.exists():
        raise ValueError(f"{out} exists, and may hold labels: name a new file")
    result = vg.open_study(folder) if (folder / "study.json").is_file() else vg.open_audit(folder)
    table = vg.to_label(result, task=task, size=size, seed=seed)
    print(f"Wrote {len(table)} replies to {vg.export(table, out)}. Label them, and run `vestige judge check {out}`.")


@app.command()
def check(
    file: Annotated[str, typer.Argument(help="The labelled replies.")],
    judge_url: flags.JudgeUrl = None,
    judge_model: flags.JudgeModel = None,
) -> None:
    """Show how often the judge agrees with the labels, by class."""
    flags.quiet_libraries()
    table = vg.check_judge(file, judge=flags.client("judge", judge_url, judge_model))
    print(table.to_string(float_format="{:.2f}".format))
