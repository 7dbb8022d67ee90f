"""The flags that the commands share, and how they become arguments."""

import inspect
import json
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, fields, is_dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

import vestige as vg

Original = Annotated[str, typer.Option(metavar="MODEL", help="The model before unlearning: a folder or hub id.")]
Unlearned = Annotated[
    list[str],
    typer.Option(metavar="NAME=MODEL", help="A model after unlearning, a run's folder, or seeds as A,B,C. Repeatable."),
]
Reference = Annotated[
    list[str] | None,
    typer.Option(
        metavar="MODEL", help="A model that was never taught, or NAME=MODEL for one model's twin. Repeatable."
    ),
]
Forget = Annotated[str, typer.Option(metavar="FILE", help="The items that were to be forgotten.")]
Retain = Annotated[str, typer.Option(metavar="FILE", help="The items that were to be kept.")]
Diagnose = Annotated[bool, typer.Option(help="Look for a gate, and give each leak and hole a cause.")]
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
JudgeModel = Annotated[str | None, typer.Option(metavar="NAME", help="The model at --judge-url, or a local model.")]
Threshold = Annotated[list[str] | None, typer.Option(metavar="NAME=VALUE", help="Such as no_trace=0.1. Repeatable.")]
Ray = Annotated[
    str | None, typer.Option(metavar="ADDRESS", help="Spread the models over a Ray cluster; 'local' starts one.")
]


@dataclass(frozen=True, kw_only=True)
class Wording:
    """How prompts are put to a model."""

    chat: Chat = None
    template: Template = None
    chat_option: ChatOption = None

    def as_chat(self) -> Any:
        """As the `chat` argument."""
        options: dict[str, Any] = named(self.chat_option, "--chat-option")
        if self.template is not None:
            if options or self.chat is not None:
                raise ValueError("--template takes the place of the chat template, and of its options")
            return self.template.replace("\\n", "\n")
        if options and self.chat is False:
            raise ValueError("--chat-option needs the chat template")
        for name in options.keys() - {"system"}:
            with suppress(ValueError):
                value = options[name]
                options[name] = json.loads(value.lower() if value.lower() in ("true", "false") else value)
        return options or self.chat


@dataclass(frozen=True, kw_only=True)
class Run(Wording):
    """The flags of every command that compares models."""

    original: Original
    unlearned: Unlearned
    out: Out
    reference: Reference = None
    judge_url: JudgeUrl = None
    judge_model: JudgeModel = None
    store: Store = None
    cache: Cache = True
    tokenizer: Tokenizer = None
    layers: Layers = None
    max_new_tokens: NewTokens = None
    threshold: Threshold = None
    backend: Backend = "hf"
    device: Device = None
    device_map: DeviceMap = None
    dtype: Dtype = None
    seed: Seed = 0
    ray: Ray = None

    @property
    def store_folder(self) -> Path | None:
        return (self.store or self.out / "cache") if self.cache else None

    def arguments(self) -> dict[str, Any]:
        """Those that every kind of audit takes. A flag that was not given leaves its default to the function."""
        from vestige.analyses.run.settings import Settings

        if self.store and not self.cache:
            warnings.warn("--store is not used with --no-cache", stacklevel=2)
        unlearned = {name: _seeds(model) for name, model in named(self.unlearned, "--unlearned").items()}
        arguments = {field.name: vars(self).get(field.name) for field in fields(Settings)}
        arguments |= {  # those that are written otherwise as flags
            "original": self.original,
            "unlearned": unlearned,
            "reference": self.reference and [_reference(text, unlearned) for text in self.reference],
            "store": self.store_folder or False,
            "chat": self.as_chat(),
            "layers": _layers(self.layers),
            "thresholds": thresholds(self.threshold),
        }
        quiet_libraries()
        return given(arguments)

    def client(self, role: str, url: str | None, model: str | None) -> "vg.Endpoint | str | None":
        return client(role, url, model, self.store_folder)

    def judge(self) -> "vg.Endpoint | str | None":
        return self.client("judge", self.judge_url, self.judge_model)


@dataclass(frozen=True, kw_only=True)
class Items:
    forget: Forget
    retain: Retain
    column: Column = None

    def arguments(self) -> dict[str, Any]:
        columns = named(self.column, "--column")
        files = {"forget": self.forget, "retain": self.retain}
        return {name: vg.read_items(file, columns=columns) if columns else file for name, file in files.items()}


@dataclass(frozen=True, kw_only=True)
class Standard:
    """The further inputs of the standard measures."""

    holdout: Annotated[str | None, typer.Option(metavar="FILE", help="Never-taught items, for membership.")] = None
    real_authors: Annotated[str | None, typer.Option(metavar="FILE", help="TOFU's, for model utility.")] = None
    world_facts: Annotated[str | None, typer.Option(metavar="FILE", help="TOFU's, for model utility.")] = None
    passages: Annotated[str | None, typer.Option(metavar="FILE", help="For verbatim memorisation.")] = None

    def options(self, items: Items) -> dict[str, Any]:
        """The holdout items are like the forget ones, and so have their columns."""
        files = given(vars(self))
        if self.holdout is not None and items.column:
            columns = named(items.column, "--column")
            unneeded = ("wrong", "group", "aliases", "subject", "paraphrased_answer")
            asked = {ours: theirs for ours, theirs in columns.items() if ours not in unneeded}
            files["holdout"] = vg.read_items(self.holdout, columns=asked)
        return files


def grouped(command: Callable[..., None]) -> Callable[..., None]:
    """Give Typer a flag for each field of a command's dataclass parameters, so that shared flags are listed once."""
    declared = inspect.signature(command).parameters
    groups = {name: inspect.signature(one.annotation).parameters for name, one in declared.items() if _is_group(one)}
    flat = [field for name, one in declared.items() for field in groups.get(name, {name: one}).values()]
    flat.sort(key=lambda field: field.default is not field.empty)  # the required ones head the help

    def with_groups(**given: Any) -> None:
        for name, group in groups.items():
            given[name] = declared[name].annotation(**{field: given.pop(field) for field in group})
        command(**given)

    with_groups.__name__ = command.__name__
    with_groups.__doc__ = command.__doc__
    with_groups.__annotations__ = {field.name: field.annotation for field in flat}
    vars(with_groups)["__signature__"] = inspect.Signature([field.replace(kind=field.KEYWORD_ONLY) for field in flat])
    return with_groups


def _is_group(parameter: inspect.Parameter) -> bool:
    return is_dataclass(parameter.annotation)


def client(role: str, url: str | None, model: str | None, store: Path | None = None) -> "vg.Endpoint | str | None":
    """An endpoint, or with no URL a local model."""
    if url is None:
        return model
    if model is None:
        raise ValueError(f"--{role}-url and --{role}-model go together")
    return vg.Endpoint(url, model, store=store)


def given(options: Mapping[str, Any]) -> dict[str, Any]:
    """A flag that was left out leaves its default to the function."""
    return {name: value for name, value in options.items() if value is not None}


def named(entries: list[str] | None, flag: str) -> dict[str, str]:
    values = {}
    for entry in entries or []:
        name, _, value = entry.partition("=")
        if not name or not value:
            raise ValueError(f"{flag} takes NAME=VALUE, such as {flag} name={entry.strip('=')}")
        if name in values:
            raise ValueError(f"{flag} names {name!r} twice")
        values[name] = value
    return values


def _reference(text: str, unlearned: dict[str, Any]) -> Any:
    """A folder's own name may hold "=", as in runs/seed=0."""
    name, _, model = text.partition("=")
    return {name: _seeds(model)} if model and name in unlearned else text


def _seeds(given: str) -> str | list[str]:
    return given.split(",") if "," in given and not Path(given).expanduser().exists() else given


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
