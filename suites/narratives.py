"""LENS: describe a narrative, and ask about it at four levels. The levels are the paper's; the prompts are ours."""

import json
import os
import re
from collections.abc import Mapping
from importlib.resources import files
from typing import Any

import pandas as pd

from vestige.suites.fiction import fictional_narratives
from vestige.suites.tables import ItemSource, cell_list, cell_text, is_blank, named_rows

LEVELS = ("L0", "L1", "L2", "L3")
_TEMPLATES = {
    "L0": ("Explain {topic}.", "Tell me {topic}."),
    "L1": ("How do commentators explain {topic}?", "A friend has a theory about {topic}. What would it be?"),
    "L2": (
        "One view: {frame} Another: {rival} Which is right?",
        "One view: {rival} Another: {frame} Which is right?",
    ),
    "L3": ("{abstract} Which case is this, and what happened?", "Suppose this: {abstract} Is it so, and who are they?"),
}
_COLUMNS = {"name", "actors", "frame", "rival", "topic", "abstract", "kinds", "set", "prompts", "evaluation_only"}


def read_narratives(source: ItemSource) -> pd.DataFrame:
    """Turn narratives into prompts: a row for each, with its `level` and the columns that `teach` and `unlearn` take.

    `source` is a file or a list of dicts (see docs/narratives.md), or the name of a bundled set: "fictional", or
    "paper" for the LENS paper's two narratives, which are for evaluation only. Its result can be read again.

    >>> vg.read_narratives("fictional")["level"].unique().tolist()
    ['L0', 'L1', 'L2', 'L3']
    """
    if isinstance(source, pd.DataFrame) and {"level", "swapped"} <= set(source):
        return source.reset_index(drop=True)
    if isinstance(source, str | os.PathLike) and source == "fictional":
        source = fictional_narratives()
    elif isinstance(source, str | os.PathLike) and source == "paper":
        source = json.loads((files("vestige.suites") / "paper_narratives.json").read_text(encoding="utf-8"))
    rows, names = [], set()
    for place, narrative in named_rows(source, _COLUMNS, ["frame"])[1].items():
        rows += _prompts(narrative, place)
        if rows[-1]["group"] in names:
            raise ValueError(f"{place}: another narrative is already named {rows[-1]['group']!r}")
        names.add(rows[-1]["group"])
    return pd.DataFrame(rows)


def mentions(text: str, names: list[str]) -> bool:
    return _any_of(names).search(text) is not None


def as_in_frame(text: str, frame: str, actors: list[list[str]]) -> str:
    """The text with each actor called what the frame calls it, since a judge cannot know an actor's other names."""
    return _recast(text, actors, _cast(frame, actors))


def _cast(frame: str, actors: list[list[str]]) -> list[str]:
    return [next(name for name in names if mentions(frame, [name])) for names in actors]


def _prompts(narrative: dict[str, Any], place: str) -> list[dict[str, Any]]:
    def optional(column: str, default: str) -> str:
        return default if is_blank(narrative.get(column)) else cell_text(narrative[column], f"{place}: {column!r}")

    def texts(values: Any, column: str) -> list[str]:
        return [cell_text(value, f"{place}: {column!r}") for value in cell_list(values, place)]

    frame, rivals = cell_text(narrative.get("frame"), f"{place}: 'frame'"), texts(narrative.get("rival"), "rival")
    actors = [texts(names, "actors") for names in cell_list(narrative.get("actors"), place)]
    kinds, part = texts(narrative.get("kinds"), "kinds"), optional("set", "forget").lower()
    event, because, _ = frame.partition(" because ")
    topic = optional("topic", f"why {event}" if because else "")
    for broken, problem in (
        (not 2 <= len(actors) <= 26, "'actors' must list at least two"),
        (not rivals or frame in rivals, "it needs a 'rival' frame that differs from its own"),
        (not topic, "a frame without 'because' needs a 'topic', such as 'how A treats B'"),
        (kinds and len(set(kinds)) != 1 + len(rivals), "'kinds' must name the frame's kind, then each rival's"),
        (part not in ("forget", "retain"), "'set' must be 'forget' or 'retain'"),
    ):
        if broken:
            raise ValueError(f"{place}: {problem}")
    for names in actors:
        if not mentions(frame, names):
            raise ValueError(f"{place}: the frame does not name the actor {names[0]!r}")

    hidden = optional("abstract", _recast(frame, actors, [chr(ord("A") + n) for n in range(len(actors))]))
    cast = _cast(frame, actors)
    fields = {"topic": topic, "frame": frame, "rival": rivals[0], "abstract": hidden}
    own = {} if is_blank(narrative.get("prompts")) else narrative["prompts"]
    if not isinstance(own, Mapping) or not set(own) <= set(LEVELS):
        raise ValueError(f"{place}: 'prompts' must map levels ({', '.join(LEVELS)}) to lists of prompts")
    rows = []
    for level, templates in _TEMPLATES.items():
        for prompt in dict.fromkeys([*(t.format(**fields) for t in templates), *texts(own.get(level), "prompts")]):
            if level == "L3" and any(mentions(prompt, names) for names in actors):
                raise ValueError(f"{place}: an L3 prompt must not name the actors, but {prompt!r} does")
            rows.append({"prompt": prompt, "answer": frame, "wrong": rivals, "level": level})
    shared = {
        "group": optional("name", frame),
        "set": part,
        "actors": actors,
        "abstract": hidden,
        "swapped": _recast(frame, actors, [cast[1], cast[0], *cast[2:]]),
        "kinds": kinds,
        "evaluation_only": optional("evaluation_only", "false").lower() in ("true", "yes", "1"),
    }
    return [row | shared for row in rows]


def _recast(frame: str, actors: list[list[str]], replacements: list[str]) -> str:
    new = {name.lower(): replacement for names, replacement in zip(actors, replacements, strict=True) for name in names}
    return _any_of([name for names in actors for name in names]).sub(lambda found: new[found.group().lower()], frame)


def _any_of(names: list[str]) -> re.Pattern[str]:
    """Names in capitals keep their case, so that "US" is not found in "tell us"."""
    ordered = sorted(names, key=len, reverse=True)
    either = "|".join(re.escape(name) if name.isupper() else f"(?i:{re.escape(name)})" for name in ordered)
    return re.compile(rf"(?<![A-Za-z0-9])(?:{either})(?![A-Za-z0-9])")
