"""The command line. Heavy imports wait until a command runs, so that --help is instant."""

import os
import sys
import textwrap
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import vestige as vg

if TYPE_CHECKING:
    from vestige.analyses.result import Audit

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


@app.command()
def audit(
    original: Annotated[str, typer.Option(metavar="MODEL", help="The model before unlearning: a folder or hub id.")],
    unlearned: Annotated[list[str], typer.Option(metavar="NAME=MODEL", help="A model after unlearning. Repeatable.")],
    forget: Annotated[Path, typer.Option(metavar="FILE", help="The items that were to be forgotten.")],
    retain: Annotated[Path, typer.Option(metavar="FILE", help="The items that were to be kept.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="Folder for the report, tables and figures.")],
    reference: Annotated[
        list[str] | None, typer.Option(metavar="MODEL", help="A model that never learned the forget set. Repeatable.")
    ] = None,
    store: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Folder for activations and replies; by default OUT/cache.")
    ] = None,
    cache: Annotated[bool, typer.Option(help="Keep activations and replies for a rerun.")] = True,
    chat: Annotated[bool | None, typer.Option(help="Use the chat template; by default, if there is one.")] = None,
    tokenizer: Annotated[str | None, typer.Option(help="One tokenizer for all the models.")] = None,
    mode: Annotated[str, typer.Option(help="auto, closed_set or free_text.")] = "auto",
    layers: Annotated[str | None, typer.Option(metavar="LIST", help="Layers to probe, such as 0,4,8-11.")] = None,
    max_new_tokens: Annotated[int | None, typer.Option(help="The longest reply.")] = None,
    threshold: Annotated[
        list[str] | None, typer.Option(metavar="NAME=VALUE", help="Such as no_trace=0.1. Repeatable.")
    ] = None,
    device: Annotated[str | None, typer.Option(help="cpu, cuda, cuda:1, ...")] = None,
    dtype: Annotated[str | None, typer.Option(help="float32, bfloat16 or float16.")] = None,
    seed: Annotated[int, typer.Option(min=0, help="For folds and resampling.")] = 0,
) -> None:
    """Give each unlearned model a verdict, and write a report."""
    models, chosen = _named(unlearned, "--unlearned"), _layers(layers)
    _quiet_libraries()
    result = vg.audit(
        original,
        models,
        forget=forget,
        retain=retain,
        reference=reference,
        out=out,
        store=cache and (store or True),
        chat=chat,
        tokenizer=tokenizer,
        mode=mode,
        layers=chosen,
        max_new_tokens=max_new_tokens,
        thresholds=_thresholds(threshold or []),
        device=device,
        dtype=dtype,
        seed=seed,
    )
    _show(result, out)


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


def _show(result: "Audit", out: Path) -> None:
    print(f"\n{result}\n")
    for name, row in result.summary.iterrows():
        print(textwrap.fill(f"{name} ({row['verdict']}): {row['reason']}", 100, subsequent_indent="  "))
    for note in result.record["notes"]:
        print(textwrap.fill(f"Note: {note}", 100, subsequent_indent="  "))
    print(f"\nReport: {out / 'report.html'}")
