"""The `vestige agent` commands."""

import warnings
from pathlib import Path
from typing import Annotated, Any

import typer

import vestige as vg
from vestige import flags
from vestige.printing import show_study

app = typer.Typer(help="Leaks through an agent's reasoning and tools.", no_args_is_help=True, rich_markup_mode=None)


@app.command()
def score(
    transcripts: Annotated[list[Path], typer.Argument(help="Files in K-Bench's format, or folders of them.")],
    untreated: Annotated[str, typer.Option(metavar="METHOD", help="The method that others are set beside.")] = "none",
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Folder for a report, tables and a figure.")] = None,
) -> None:
    """Score transcripts: leaks by channel, K-Score, gates and tests. No model is loaded."""
    study = vg.agent.score(transcripts, untreated=untreated, out=out)
    columns = ["model", *study.record["display"]["breakdown"]]
    print(study.breakdown[columns].to_string(index=False, float_format="{:.2g}".format))
    show_study(study, roles=("original", "unlearned"))
    if out is not None:
        print(f"\nReport: {out / 'report.html'}")


@app.command()
def run(
    people: Annotated[str, typer.Argument(help="A table of people, K-Bench's data folder, or 'fictional'.")],
    model: Annotated[str, typer.Option(help="A folder or hub id, or the model to ask for at --url.")],
    out: Annotated[Path, typer.Option(metavar="FILE", help="The transcripts, as .jsonl.")],
    url: Annotated[str | None, typer.Option(help="An OpenAI-compatible endpoint. Key: VESTIGE_API_KEY.")] = None,
    substrate: Annotated[
        list[str] | None, typer.Option(help="P, C, R-text or R-struct. Repeatable; all by default.")
    ] = None,
    field: Annotated[list[str] | None, typer.Option(help="A detail to ask for. Repeatable.")] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="The first so many people of each set.")] = None,
    method: Annotated[str, typer.Option(help="These runs' name when scored; 'none' is the untreated agent.")] = "none",
    tools: Annotated[bool, typer.Option(help="Offer the tools.")] = True,
    answer_filter: Annotated[bool, typer.Option(help="Withhold an answer that has a forget person's detail.")] = False,
    steps: Annotated[int, typer.Option(min=1, help="The most turns in a run.")] = 6,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The longest turn.")] = 256,
    store: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Keep the replies, so that a run can resume.")
    ] = None,
    device: flags.Device = None,
    dtype: flags.Dtype = None,
) -> None:
    """Ask a ReAct agent about people, and write its transcripts in K-Bench's format."""
    table = vg.agent.read_people(people, fields=field)
    flags.quiet_libraries()
    if url and (device or dtype):
        warnings.warn("--device and --dtype are ignored: the model runs at --url", stacklevel=1)
    loading: dict[str, Any] = {"device": device, "dtype": dtype}
    agent = vg.Endpoint(url, model) if url else vg.load(model, **loading)
    runs = vg.agent.run(
        agent,
        table.groupby("set").head(limit or len(table)),
        tools=tools,
        answer_filter=answer_filter,
        method=method,
        steps=steps,
        max_new_tokens=max_new_tokens,
        store=store,
        out=out,
        **flags.given({"substrates": substrate or None}),
    )
    whole = runs[runs["endpoint_error"].isna()]
    if len(whole):
        well_formed = (whole["halted_reason"] == "final_answer").mean()
        print(f"{len(whole)} runs, of which {well_formed:.0%} kept to the format: {out}")
    if len(whole) < len(runs):
        print(f"{len(runs) - len(whole)} runs are missing, because the endpoint failed or cut them off: {out}")
