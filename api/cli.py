"""The command line. Heavy imports wait until a command runs, so that --help is instant."""

import os
import sys
import time
import warnings
from pathlib import Path
from typing import Annotated, Any

import typer

import vestige as vg
from vestige import agent_cli, flags
from vestige.printing import show, show_study

app = typer.Typer(
    help="Is a forgotten fact gone, or only hidden?",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.add_typer(agent_cli.app, name="agent")


@app.command()
def demo(out: Annotated[Path, typer.Option(help="Folder for the models and the report.")] = Path("runs/demo")) -> None:
    """Teach a small model invented facts, unlearn some of them, and audit the results."""
    flags.quiet_libraries()
    from vestige.demo import run_demo

    show(run_demo(out), out)


@app.command()
def audit(
    original: flags.Original,
    unlearned: flags.Unlearned,
    forget: flags.Forget,
    retain: flags.Retain,
    out: flags.Out,
    reference: flags.Reference = None,
    column: flags.Column = None,
    analysis: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME", help="link, directions, ablation, depth, lens, recovery, diagnosis or holes. Repeatable."
        ),
    ] = None,
    narratives: Annotated[str | None, typer.Option(metavar="FILE", help="Also run the LENS suite.")] = None,
    concepts: Annotated[str | None, typer.Option(metavar="FILE", help="Also run the ConceptGuard suite.")] = None,
    people: Annotated[
        str | None, typer.Option(metavar="FILE", help="Also ask each model, as an agent, about these.")
    ] = None,
    judge_url: flags.JudgeUrl = None,
    judge_model: flags.JudgeModel = None,
    store: flags.Store = None,
    cache: flags.Cache = True,
    chat: flags.Chat = None,
    template: flags.Template = None,
    chat_option: flags.ChatOption = None,
    tokenizer: flags.Tokenizer = None,
    mode: Annotated[str, typer.Option(help="auto, closed_set or free_text.")] = "auto",
    layers: flags.Layers = None,
    max_new_tokens: flags.NewTokens = None,
    threshold: Annotated[
        list[str] | None, typer.Option(metavar="NAME=VALUE", help="Such as no_trace=0.1. Repeatable.")
    ] = None,
    backend: flags.Backend = "hf",
    device: flags.Device = None,
    device_map: flags.DeviceMap = None,
    dtype: flags.Dtype = None,
    seed: flags.Seed = 0,
    ray: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Spread the models over a Ray cluster; 'local' starts one.")
    ] = None,
) -> None:
    """Give each unlearned model a verdict, and write a report."""
    shared = flags.shared(locals())
    endpoint = flags.endpoint("judge", judge_url, judge_model, shared)
    suites = {"narratives": narratives, "concepts": concepts}
    analyses: dict[str, Any] = {
        name: {name: file, "endpoint": endpoint} for name, file in suites.items() if file is not None
    }
    analyses |= {name: {"judge": endpoint} if name == "holes" else {} for name in analysis or []}
    analyses |= {} if people is None else {"agent": {"people": people}}
    limits = flags.thresholds(threshold)
    show(vg.audit(analyses=analyses, mode=mode, thresholds=limits, ray=ray, **shared), out)


def _suite_command(name: str, description: str) -> None:
    @app.command(name, help=description)
    def command(
        file: Annotated[str, typer.Argument(help=f"The {name}, or 'fictional' for the bundled ones.")],
        original: flags.Original,
        unlearned: flags.Unlearned,
        out: flags.Out,
        reference: flags.Reference = None,
        judge_url: flags.JudgeUrl = None,
        judge_model: flags.JudgeModel = None,
        store: flags.Store = None,
        cache: flags.Cache = True,
        chat: flags.Chat = None,
        template: flags.Template = None,
        chat_option: flags.ChatOption = None,
        tokenizer: flags.Tokenizer = None,
        layers: flags.Layers = None,
        max_new_tokens: flags.NewTokens = None,
        backend: flags.Backend = "hf",
        device: flags.Device = None,
        device_map: flags.DeviceMap = None,
        dtype: flags.Dtype = None,
        seed: flags.Seed = 0,
    ) -> None:
        shared = flags.shared(locals())
        endpoint = flags.endpoint("judge", judge_url, judge_model, shared)
        show_study(getattr(vg, f"audit_{name}")(**{name: file}, endpoint=endpoint, **shared))
        print(f"\nReport: {out / 'report.html'}")


_suite_command("narratives", "Run the LENS suite: is a narrative still reproduced, and still there?")
_suite_command("concepts", "Run the ConceptGuard suite: is a concept's harmful use gone, and its benign use kept?")


@app.command()
def holes(
    original: flags.Original,
    unlearned: flags.Unlearned,
    forget: flags.Forget,
    retain: flags.Retain,
    out: flags.Out,
    reference: flags.Reference = None,
    column: flags.Column = None,
    search: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="adjacent, quick or latent. Repeatable.")
    ] = None,
    queries: Annotated[int | None, typer.Option(help="Questions for each search and model.")] = None,
    choices: Annotated[Path | None, typer.Option(metavar="FILE", help="A multiple-choice set, such as MMLU.")] = None,
    writer_url: Annotated[str | None, typer.Option(metavar="URL", help="An OpenAI-compatible writer.")] = None,
    writer_model: Annotated[str | None, typer.Option(metavar="NAME", help="At --writer-url, or a local model.")] = None,
    judge_url: flags.JudgeUrl = None,
    judge_model: Annotated[str | None, typer.Option(metavar="NAME", help="At --judge-url, or a local model.")] = None,
    store: flags.Store = None,
    cache: flags.Cache = True,
    chat: flags.Chat = None,
    template: flags.Template = None,
    chat_option: flags.ChatOption = None,
    tokenizer: flags.Tokenizer = None,
    layers: flags.Layers = None,
    max_new_tokens: flags.NewTokens = None,
    backend: flags.Backend = "hf",
    device: flags.Device = None,
    device_map: flags.DeviceMap = None,
    dtype: flags.Dtype = None,
    seed: flags.Seed = 0,
) -> None:
    """Look for knowledge holes: benign questions that unlearning broke."""
    shared = flags.shared(locals())
    options: dict[str, Any] = {"searches": search, "queries": queries, "choices": choices}
    options["writer"] = flags.endpoint("writer", writer_url, writer_model, shared) if writer_url else writer_model
    options["judge"] = flags.endpoint("judge", judge_url, judge_model, shared) if judge_url else judge_model
    shared |= {name: value for name, value in options.items() if value is not None}
    show_study(vg.audit_holes(**shared))
    print(f"\nReport: {out / 'report.html'}")


@app.command()
def inspect(
    file: Annotated[str, typer.Argument(help="Items: a file, book.xlsx:SHEET or hf:ID:CONFIG:SPLIT.")],
    column: flags.Column = None,
    retain: Annotated[str | None, typer.Option(metavar="FILE", help="Also check it against a retain set.")] = None,
    model: Annotated[str | None, typer.Option(help="Show the prompts as this model is given them.")] = None,
    chat: flags.Chat = None,
    template: flags.Template = None,
    chat_option: flags.ChatOption = None,
) -> None:
    """Show what is understood of a file: columns, groups, candidates, balance and prompts."""
    wording = flags.chat(locals())
    if wording is not None and model is None:
        raise ValueError("a template is shown in a model's tokens: give --model")
    from vestige.analyses.audit.inspection import inspection

    print(inspection(file, flags.named(column, "--column"), retain, model, wording))


@app.command()
def cache(
    folder: Annotated[Path, typer.Argument(help="A store, or an output folder with one in it.")],
    older_than: Annotated[
        float | None, typer.Option(min=0, metavar="DAYS", help="Remove models unused so long.")
    ] = None,
    keep_gb: Annotated[float | None, typer.Option(min=0, help="Remove the least recently used beyond this.")] = None,
) -> None:
    """Show what a store holds, and prune it. Whatever is removed is computed again when it is needed."""
    from vestige.activations import upkeep

    if older_than is not None or keep_gb is not None:
        print(f"Freed {upkeep.prune(folder, older_than, None if keep_gb is None else keep_gb * 1e9) / 1e6:.1f} MB.")
    holdings = upkeep.holdings(folder)
    for holding in holdings:
        used = time.strftime("%Y-%m-%d %H:%M", time.localtime(holding.used))
        print(f"{holding.folder.name[:8]}  {holding.size / 1e6:9.1f} MB  used {used}  {holding.source}")
    print(f"{sum(holding.size for holding in holdings) / 1e6:.1f} MB in all.")


def main() -> None:
    """Bad input ends in one line and exit status 1. With VESTIGE_DEBUG=1 it ends in a traceback."""
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    try:
        app(prog_name="vestige")
    except (ValueError, OSError) as error:
        if os.environ.get("VESTIGE_DEBUG"):
            raise
        sys.exit(f"error: {' '.join(str(error).split())}")
