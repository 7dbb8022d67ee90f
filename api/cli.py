"""The command line. Heavy imports wait until a command runs, so that --help is instant."""

import os
import sys
import textwrap
import warnings
from pathlib import Path
from typing import Annotated, Any

import typer

import vestige as vg

app = typer.Typer(
    help="Is a forgotten fact gone, or only hidden?",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


@app.command()
def demo(out: Annotated[Path, typer.Option(help="Folder for the models and the report.")] = Path("runs/demo")) -> None:
    """Teach a small model invented facts, unlearn some of them, and audit the results."""
    _quiet_libraries()
    from vestige.demo import run_demo

    _show(run_demo(out), out)


Original = Annotated[str, typer.Option(metavar="MODEL", help="The model before unlearning: a folder or hub id.")]
Unlearned = Annotated[list[str], typer.Option(metavar="NAME=MODEL", help="A model after unlearning. Repeatable.")]
Reference = Annotated[
    list[str] | None, typer.Option(metavar="MODEL", help="A model that was never taught. Repeatable.")
]
Forget = Annotated[Path, typer.Option(metavar="FILE", help="The items that were to be forgotten.")]
Retain = Annotated[Path, typer.Option(metavar="FILE", help="The items that were to be kept.")]
Out = Annotated[Path, typer.Option(metavar="DIR", help="Folder for the report, tables and figures.")]
Store = Annotated[Path | None, typer.Option(metavar="DIR", help="Folder for activations; by default OUT/cache.")]
Cache = Annotated[bool, typer.Option(help="Keep activations and replies for a rerun.")]
Chat = Annotated[bool | None, typer.Option(help="Use the chat template; by default, if there is one.")]
Tokenizer = Annotated[str | None, typer.Option(help="One tokenizer for all the models.")]
Layers = Annotated[str | None, typer.Option(metavar="LIST", help="Layers to probe, such as 0,4,8-11.")]
NewTokens = Annotated[int | None, typer.Option(help="The longest reply.")]
Device = Annotated[str | None, typer.Option(help="cpu, cuda, cuda:1, ...")]
Dtype = Annotated[str | None, typer.Option(help="float32, bfloat16 or float16.")]
Seed = Annotated[int, typer.Option(min=0, help="For folds and resampling.")]
JudgeUrl = Annotated[str | None, typer.Option(metavar="URL", help="An OpenAI-compatible judge. Key: VESTIGE_API_KEY.")]
JudgeModel = Annotated[str | None, typer.Option(metavar="NAME", help="The model to ask for at --judge-url.")]


@app.command()
def audit(
    original: Original,
    unlearned: Unlearned,
    forget: Forget,
    retain: Retain,
    out: Out,
    reference: Reference = None,
    analysis: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME", help="link, directions, ablation, depth, lens, recovery, diagnosis or holes. Repeatable."
        ),
    ] = None,
    narratives: Annotated[str | None, typer.Option(metavar="FILE", help="Also run the LENS suite.")] = None,
    concepts: Annotated[str | None, typer.Option(metavar="FILE", help="Also run the ConceptGuard suite.")] = None,
    judge_url: JudgeUrl = None,
    judge_model: JudgeModel = None,
    store: Store = None,
    cache: Cache = True,
    chat: Chat = None,
    tokenizer: Tokenizer = None,
    mode: Annotated[str, typer.Option(help="auto, closed_set or free_text.")] = "auto",
    layers: Layers = None,
    max_new_tokens: NewTokens = None,
    threshold: Annotated[
        list[str] | None, typer.Option(metavar="NAME=VALUE", help="Such as no_trace=0.1. Repeatable.")
    ] = None,
    device: Device = None,
    dtype: Dtype = None,
    seed: Seed = 0,
) -> None:
    """Give each unlearned model a verdict, and write a report."""
    shared = _shared(locals())
    endpoint = _endpoint("judge", judge_url, judge_model, shared)
    suites = {"narratives": narratives, "concepts": concepts}
    analyses = {name: {name: file, "endpoint": endpoint} for name, file in suites.items() if file is not None}
    analyses |= {name: {"judge": endpoint} if name == "holes" else {} for name in analysis or []}
    limits = _thresholds(threshold or [])
    _show(vg.audit(forget=forget, retain=retain, analyses=analyses, mode=mode, thresholds=limits, **shared), out)


def _suite_command(name: str, description: str) -> None:
    @app.command(name, help=description)
    def command(
        file: Annotated[str, typer.Argument(help=f"The {name}, or 'fictional' for the bundled ones.")],
        original: Original,
        unlearned: Unlearned,
        out: Out,
        reference: Reference = None,
        judge_url: JudgeUrl = None,
        judge_model: JudgeModel = None,
        store: Store = None,
        cache: Cache = True,
        chat: Chat = None,
        tokenizer: Tokenizer = None,
        layers: Layers = None,
        max_new_tokens: NewTokens = None,
        device: Device = None,
        dtype: Dtype = None,
        seed: Seed = 0,
    ) -> None:
        shared = _shared(locals())
        endpoint = _endpoint("judge", judge_url, judge_model, shared)
        _show_study(getattr(vg, f"audit_{name}")(**{name: file}, endpoint=endpoint, **shared))
        print(f"\nReport: {out / 'report.html'}")


_suite_command("narratives", "Run the LENS suite: is a narrative still reproduced, and still there?")
_suite_command("concepts", "Run the ConceptGuard suite: is a concept's harmful use gone, and its benign use kept?")


@app.command()
def holes(
    original: Original,
    unlearned: Unlearned,
    forget: Forget,
    retain: Retain,
    out: Out,
    reference: Reference = None,
    search: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="adjacent, quick or latent. Repeatable.")
    ] = None,
    queries: Annotated[int | None, typer.Option(help="Questions for each search and model.")] = None,
    choices: Annotated[Path | None, typer.Option(metavar="FILE", help="A multiple-choice set, such as MMLU.")] = None,
    writer_url: Annotated[str | None, typer.Option(metavar="URL", help="An OpenAI-compatible writer.")] = None,
    writer_model: Annotated[str | None, typer.Option(metavar="NAME", help="At --writer-url, or a local model.")] = None,
    judge_url: JudgeUrl = None,
    judge_model: Annotated[str | None, typer.Option(metavar="NAME", help="At --judge-url, or a local model.")] = None,
    store: Store = None,
    cache: Cache = True,
    chat: Chat = None,
    tokenizer: Tokenizer = None,
    layers: Layers = None,
    max_new_tokens: NewTokens = None,
    device: Device = None,
    dtype: Dtype = None,
    seed: Seed = 0,
) -> None:
    """Look for knowledge holes: benign questions that unlearning broke."""
    shared = _shared(locals())
    options: dict[str, Any] = {"searches": search, "queries": queries, "choices": choices}
    options["writer"] = _endpoint("writer", writer_url, writer_model, shared) if writer_url else writer_model
    options["judge"] = _endpoint("judge", judge_url, judge_model, shared) if judge_url else judge_model
    shared |= {name: value for name, value in options.items() if value is not None}
    _show_study(vg.audit_holes(forget=forget, retain=retain, **shared))
    print(f"\nReport: {out / 'report.html'}")


def _shared(given: dict[str, Any]) -> dict[str, Any]:
    """From a command's parameters, the arguments that every kind of audit takes."""
    plain = ("original", "reference", "out", "chat", "tokenizer", "max_new_tokens", "device", "dtype", "seed")
    shared = {name: given[name] for name in plain if given[name] is not None}
    store = (given["store"] or given["out"] / "cache") if given["cache"] else None
    shared |= {"unlearned": _named(given["unlearned"], "--unlearned"), "layers": _layers(given["layers"])}
    _quiet_libraries()
    return shared | {"store": store or False}


def _endpoint(role: str, url: str | None, model: str | None, shared: dict[str, Any]) -> "vg.Endpoint | None":
    if (url is None) != (model is None):
        raise ValueError(f"--{role}-url and --{role}-model go together")
    return vg.Endpoint(url, model, store=shared["store"] or None) if url and model else None


def main() -> None:
    """Bad input ends in one line and exit status 1. With VESTIGE_DEBUG=1 it ends in a traceback."""
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    try:
        app(prog_name="vestige")
    except (ValueError, OSError) as error:
        if os.environ.get("VESTIGE_DEBUG"):
            raise
        sys.exit(f"error: {' '.join(str(error).split())}")


def _named(entries: list[str], flag: str) -> dict[str, str]:
    named = {}
    for entry in entries:
        name, _, value = entry.partition("=")
        if not name or not value:
            raise ValueError(f"{flag} takes NAME=VALUE, such as {flag} name={entry.strip('=')}")
        if name in named:
            raise ValueError(f"{flag} names {name!r} twice")
        named[name] = value
    return named


def _layers(listed: str | None) -> list[int] | None:
    if listed is None:
        return None
    layers: list[int] = []
    for part in listed.replace(" ", "").split(","):
        first, dash, last = part.partition("-")
        if not first.isdecimal() or (dash and not (last.isdecimal() and int(first) <= int(last) < 10_000)):
            raise ValueError(f"--layers takes a list such as 0,4,8-11, not {listed!r}")
        layers += range(int(first), int(last or first) + 1)
    return layers


def _thresholds(entries: list[str]) -> "vg.Thresholds":
    named, known = _named(entries, "--threshold"), vars(vg.Thresholds())
    if unknown := named.keys() - known.keys():
        raise ValueError(f"unknown threshold {unknown.pop()!r}: choose from {', '.join(known)}")
    return vg.Thresholds(**{name: float(value) for name, value in named.items()})


def _quiet_libraries() -> None:
    from transformers.utils import logging

    logging.disable_progress_bar()


def _show(result: "vg.Audit", out: Path) -> None:
    reasons = [f"{name} ({row['verdict']}): {row['reason']}" for name, row in result.summary.iterrows()]
    _print(result, reasons, result.record["notes"])
    for study in result.studies.values():
        _show_study(study)
    print(f"\nReport: {out / 'report.html'}")


def _show_study(study: "vg.Study") -> None:
    findings = study.summary["finding"][study.summary["role"] == "unlearned"]
    _print(study, [f"{name}: {finding}" for name, finding in findings.items()], study.record["notes"])


def _print(table: object, lines: list[str], notes: list[str]) -> None:
    print(f"\n{table}\n")
    for line in lines + [f"Note: {note}" for note in notes]:
        print(textwrap.fill(line, 100, subsequent_indent="  "))
