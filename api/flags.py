"""The flags that the commands share, and how they become arguments."""

import json
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer

import vestige as vg

Original = Annotated[str, typer.Option(metavar="MODEL", help="The model before unlearning: a folder or hub id.")]
Unlearned = Annotated[
    list[str], typer.Option(metavar="NAME=MODEL", help="A model after unlearning, or a run's folder. Repeatable.")
]
Reference = Annotated[
    list[str] | None, typer.Option(metavar="MODEL", help="A model that was never taught. Repeatable.")
]
Forget = Annotated[str, typer.Option(metavar="FILE", help="The items that were to be forgotten.")]
Retain = Annotated[str, typer.Option(metavar="FILE", help="The items that were to be kept.")]
Column = Annotated[list[str] | None, typer.Option(metavar="OURS=THEIRS", help="Such as prompt=Frage. Repeatable.")]
Out = Annotated[Path, typer.Option(metavar="DIR", help="Folder for the report, tables and figures.")]
Store = Annotated[Path | None, typer.Option(metavar="DIR", help="Folder for activations; by default OUT/cache.")]
Cache = Annotated[bool, typer.Option(help="Keep activations and replies for a rerun.")]
Chat = Annotated[bool | None, typer.Option(help="Use the chat template; by default, if there is one.")]
Template = Annotated[
    str | None,
    typer.Option(
        metavar="TEXT",
        help=r"A preset (open-unlearning-llama3, open-unlearning-llama2), or your own: 'Q: {prompt}\nA: {answer}'.",
    ),
]
ChatOption = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME=VALUE", help="Such as enable_thinking=false, or system=TEXT. Repeatable."),
]
Tokenizer = Annotated[str | None, typer.Option(help="One tokenizer for all the models.")]
Layers = Annotated[str | None, typer.Option(metavar="LIST", help="Layers to probe, such as 0,4,8-11.")]
NewTokens = Annotated[int | None, typer.Option(help="The longest reply.")]
Backend = Annotated[str, typer.Option(help="hf, transformer_lens or nnsight.")]
Device = Annotated[str | None, typer.Option(help="cpu, cuda, cuda:1, ...")]
DeviceMap = Annotated[str | None, typer.Option(help="Spread each model over devices: auto, balanced or sequential.")]
Dtype = Annotated[str | None, typer.Option(help="float32, bfloat16 or float16.")]
Seed = Annotated[int, typer.Option(min=0, help="For folds and resampling.")]
JudgeUrl = Annotated[str | None, typer.Option(metavar="URL", help="An OpenAI-compatible judge. Key: VESTIGE_API_KEY.")]
JudgeModel = Annotated[str | None, typer.Option(metavar="NAME", help="The model to ask for at --judge-url.")]

_PLAIN = (
    "original",
    "reference",
    "out",
    "tokenizer",
    "max_new_tokens",
    "backend",
    "device",
    "device_map",
    "dtype",
    "seed",
)


def shared(given: dict[str, Any]) -> dict[str, Any]:
    """From a command's parameters, the arguments that every kind of audit takes."""
    arguments = {name: given[name] for name in _PLAIN if given[name] is not None}
    arguments |= {"unlearned": named(given["unlearned"], "--unlearned"), "layers": _layers(given["layers"])}
    arguments |= {"chat": chat(given), "store": given["cache"] and (given["store"] or given["out"] / "cache")}
    if given["store"] and not given["cache"]:
        warnings.warn("--store is not used with --no-cache", stacklevel=2)
    columns = named(given.get("column"), "--column")
    for name in {"forget", "retain"} & given.keys():
        arguments[name] = vg.read_items(given[name], columns=columns) if columns else given[name]
    quiet_libraries()
    return arguments


def chat(given: dict[str, Any]) -> Any:
    options: dict[str, Any] = named(given["chat_option"], "--chat-option")
    if given["template"] is not None:
        if options or given["chat"] is not None:
            raise ValueError("--template takes the place of the chat template, and of its options")
        return given["template"].replace("\\n", "\n")
    if options and given["chat"] is False:
        raise ValueError("--chat-option needs the chat template")
    for name in options.keys() - {"system"}:
        with suppress(ValueError):
            value = options[name]
            options[name] = json.loads(value.lower() if value.lower() in ("true", "false") else value)
    return options or given["chat"]


def endpoint(role: str, url: str | None, model: str | None, arguments: dict[str, Any]) -> "vg.Endpoint | None":
    if (url is None) != (model is None):
        raise ValueError(f"--{role}-url and --{role}-model go together")
    return vg.Endpoint(url, model, store=arguments["store"] or None) if url and model else None


def named(entries: list[str] | None, flag: str) -> dict[str, str]:
    found = {}
    for entry in entries or []:
        name, _, value = entry.partition("=")
        if not name or not value:
            raise ValueError(f"{flag} takes NAME=VALUE, such as {flag} name={entry.strip('=')}")
        if name in found:
            raise ValueError(f"{flag} names {name!r} twice")
        found[name] = value
    return found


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


def thresholds(entries: list[str] | None) -> "vg.Thresholds":
    given = named(entries, "--threshold")
    known = vars(vg.Thresholds())
    if unknown := given.keys() - known.keys():
        raise ValueError(f"unknown threshold {unknown.pop()!r}: choose from {', '.join(known)}")
    return vg.Thresholds(**{name: float(value) for name, value in given.items()})


def quiet_libraries() -> None:
    from transformers.utils import logging

    logging.disable_progress_bar()
