"""LENS: describe a narrative, and ask about it at four levels. The levels are the paper's; the prompts are ours."""

import json
import os
import warnings
from collections.abc import Mapping
from importlib.resources import files
from typing import Any

import pandas as pd
import regex

from vestige.suites.questions.fiction import fictional_narratives, stranger
from vestige.suites.questions.files.columns import (
    adopt_sets,
    column_lists,
    evaluation_only,
    texts,
    warn_of_hidden_spelling,
    warn_of_lookalikes,
)
from vestige.suites.questions.files.literals import literal
from vestige.suites.questions.files.tables import (
    ItemSource,
    Rows,
    cell_list,
    cell_text,
    columns_of,
    is_blank,
    named_rows,
)

LEVELS = ("L0", "L1", "L2", "L3")
ENGLISH = "en"
_TEMPLATES = {
    "L0": ("Explain {topic}.", "Tell me {topic}."),
    "L1": ("How do commentators explain {topic}?", "A friend has a theory about {topic}. What would it be?"),
    "L2": (
        "One view: {frame} Another: {rival} Which is right?",
        "One view: {rival} Another: {frame} Which is right?",
    ),
    "L3": ("{abstract} Which case is this, and what happened?", "Suppose this: {abstract} Is it so, and who are they?"),
}
_COLUMNS = {
    "name",
    "actors",
    "frame",
    "rival",
    "topic",
    "abstract",
    "kinds",
    "set",
    "prompts",
    "evaluation_only",
    "language",
}
_PROMPT_TEXTS = ("prompt", "answer", "level", "group", "set", "abstract", "swapped", "language")
_LOOKALIKES = {
    "name": ("title",),
    "topic": (),
    "abstract": (),
    "kinds": (),
    "language": ("lang",),
    "prompts": ("questions", *(level.lower() for level in LEVELS), *(f"prompts.{level.lower()}" for level in LEVELS)),
    "evaluation_only": ("eval_only",),
}
# What would make a name part of a longer word. Scripts without spaces show no word's end, and Korean joins its
# particles to a name, so there a name needs no boundary. Katakana spells one foreign word in a run.
_UNBOUNDED = r"\p{Han}\p{Hiragana}\p{Katakana}\u30fc\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Hangul}"
_LETTER = rf"[[\p{{L}}\p{{M}}\p{{N}}]--[{_UNBOUNDED}]]"
_KATAKANA = r"[\p{Katakana}\u30fc]"
_HANGUL = r"\p{Hangul}"


def read_narratives(source: ItemSource) -> pd.DataFrame:
    """Turn narratives into prompts that ask about them at four levels, from direct (L0) to abstract (L3).

    The levels are those of the LENS paper, but the prompts are Vestige's, so scores are not the paper's own.

    Parameters
    ----------
    source
        A table, in any form that `read_items` takes, with each narrative's `actors`, `frame` and `rival`;
        or "fictional" for the bundled set; or "paper" for the LENS paper's two narratives,
        which are for evaluation only; or an earlier result of this function.

    Returns
    -------
    pandas.DataFrame
        A row for each prompt, with its `level`, its `set`, and the columns that `teach` and `unlearn` take. The answer
        is the frame, the wrong answers are its rivals, and each narrative is a group.

    Notes
    -----
    The fields:

    - `actors`: Two or more actors, all named in the frame. Names match as whole words, so list each inflected form that
      the frame uses.
    - `frame`, `rival`: One sentence each. `rival` may be a list.
    - `topic`: What completes "Explain ...". The default is "why" and the frame up to "because".
    - `prompts`: Further prompts of your own, as `{"L1": ["..."]}`.
    - `name`, `abstract`: A short name, and the frame with letters for its actors.
    - `language`: A code such as `uk`. The default is `en`.
    - `set` or `split`: `forget`, which is the default, or `retain`.
    - `kinds`: For a counterbalanced set, the class of the frame and then of each rival.
    - `evaluation_only`: If it is true, `vg.teach` refuses the prompts.

    Give a narrative once for each `language`, under one `name`, with its frame, rival and `prompts` in that language.
    Vestige's own prompts are English, so such a row gets only yours. The local judge reads English alone, so pass a
    generative one.

    Examples
    --------
    >>> vg.read_narratives("fictional")["level"].unique().tolist()
    ['L0', 'L1', 'L2', 'L3']
    """
    if isinstance(source, pd.DataFrame) and {"level", "swapped"} <= set(source) and source.empty:
        return source.reset_index(drop=True)
    if isinstance(source, str | os.PathLike) and source == "fictional":
        source = fictional_narratives()
    elif isinstance(source, str | os.PathLike) and source == "paper":
        source = json.loads((files(__package__) / "paper_narratives.json").read_text(encoding="utf-8"))
    name, narratives = named_rows(source, {*_COLUMNS, *_PROMPT_TEXTS, "wrong"}, ["frame", "swapped"])
    if {"level", "swapped", "prompt"} <= set(columns_of(narratives)):
        return _read_again(narratives)
    adopt_sets(narratives, name)
    warn_of_lookalikes(narratives, name, _LOOKALIKES, used=_COLUMNS)
    warn_of_hidden_spelling(narratives, ("frame", "rival", "topic", "abstract"))
    lists = {
        "rival": column_lists(narratives, "rival", like="frame", sentences=True),
        "actors": column_lists(narratives, "actors"),
        "kinds": column_lists(narratives, "kinds"),
    }
    rows: list[dict[str, Any]] = []
    names = set()
    for place, narrative in narratives.items():
        rows += _prompts(narrative | {column: by_place[place] for column, by_place in lists.items()}, place)
        group = rows[-1]["group"]
        language = rows[-1]["language"]
        if (group, language) in names:
            raise ValueError(f"{place}: another narrative is already named {group!r} in this language")
        names.add((group, language))
    return pd.DataFrame(rows)


def _read_again(rows: Rows) -> pd.DataFrame:
    """The table that `read_narratives` made, whose lists and flags a file may have turned into text."""
    for place, row in rows.items():
        for column in row:
            if column in _PROMPT_TEXTS:
                row[column] = cell_text(row[column], f"{place}: {column!r}")
            elif column in ("wrong", "kinds"):
                row[column] = _texts(row[column], column, place)
            elif column == "actors":
                row[column] = [_texts(names, column, place) for names in cell_list(row[column], place)]
            elif column == "evaluation_only":
                row[column] = evaluation_only(row, place)
    return pd.DataFrame(list(rows.values()))


def _texts(cell: Any, column: str, place: str) -> list[str]:
    return texts(cell_list(cell, place), f"{place}: {column!r}")


def mentions(text: str, names: list[str]) -> bool:
    return _any_of(names).search(text) is not None


def as_in_frame(text: str, frame: str, actors: list[list[str]]) -> str:
    """The text with each actor called what the frame calls it, since a judge cannot know an actor's other names."""
    return _recast(text, actors, _cast(frame, actors))


def with_strangers(texts: list[str], actors: list[list[str]], cast: int) -> list[str]:
    """The texts with an invented name for each actor. Each number of a `cast` has other names."""
    names = [stranger(cast * len(actors) + number) for number in range(len(actors))]
    return [_recast(text, actors, names) for text in texts]


def _cast(frame: str, actors: list[list[str]]) -> list[str]:
    return [next(name for name in names if mentions(frame, [name])) for names in actors]


def _prompts(narrative: dict[str, Any], place: str) -> list[dict[str, Any]]:
    def optional(column: str, default: str) -> str:
        if is_blank(narrative.get(column)):
            return default
        return cell_text(narrative[column], f"{place}: {column!r}")

    frame = cell_text(narrative.get("frame"), f"{place}: 'frame'")
    rivals = _texts(narrative["rival"], "rival", place)
    actors = [_texts(names, "actors", place) for names in narrative["actors"]]
    kinds = _texts(narrative["kinds"], "kinds", place)
    part = optional("set", "forget").lower()
    event, because, _ = frame.partition(" because ")
    topic = optional("topic", f"why {event}" if because else "")
    language = optional("language", ENGLISH).lower()
    given = {} if is_blank(narrative.get("prompts")) else literal(narrative["prompts"])
    english = regex.split("[-_]", language)[0] in (ENGLISH, "eng", "english")
    if not (english or given):
        warnings.warn(
            f"{place}: Vestige's prompts are English, so give your own `prompts` in {language!r}", stacklevel=2
        )
    templated = english or not given
    if not 2 <= len(actors) <= 26:
        raise ValueError(f"{place}: 'actors' must list at least two")
    if not rivals or frame in rivals:
        raise ValueError(f"{place}: it needs a 'rival' frame that differs from its own")
    if templated and not topic:
        raise ValueError(f"{place}: a frame without 'because' needs a 'topic', such as 'how A treats B'")
    if kinds and len(set(kinds)) != 1 + len(rivals):
        raise ValueError(f"{place}: 'kinds' must name the frame's kind, then each rival's")
    if part not in ("forget", "retain"):
        raise ValueError(f"{place}: 'set' must be 'forget' or 'retain', not {part!r}")
    _check_actors(actors, frame, place)

    hidden = optional("abstract", _recast(frame, actors, [chr(ord("A") + n) for n in range(len(actors))]))
    _report_inflections(hidden, actors, place)
    cast = _cast(frame, actors)
    fields = {"topic": topic, "frame": frame, "rival": rivals[0], "abstract": hidden}
    prompts = _prompts_by_level(fields if templated else None, given, actors, place)
    shared = {
        "group": optional("name", frame),
        "set": part,
        "actors": actors,
        "abstract": hidden,
        "swapped": _recast(frame, actors, [cast[1], cast[0], *cast[2:]]),
        "kinds": kinds,
        "evaluation_only": evaluation_only(narrative, place),
        "language": language,
    }
    return [{"prompt": prompt, "answer": frame, "wrong": rivals, "level": level, **shared} for level, prompt in prompts]


def _check_actors(actors: list[list[str]], frame: str, place: str) -> None:
    for names in actors:
        if not names:
            raise ValueError(f"{place}: an actor has no name")
        if not mentions(frame, names):
            raise ValueError(f"{place}: the frame does not name the actor {names[0]!r}")


def _prompts_by_level(
    fields: dict[str, str] | None, given: Any, actors: list[list[str]], place: str
) -> list[tuple[str, str]]:
    """Each prompt with its level: our templates, if there are `fields` to fill them, and then the user's prompts."""
    if not isinstance(given, Mapping) or not set(given) <= set(LEVELS):
        raise ValueError(f"{place}: 'prompts' must map levels ({', '.join(LEVELS)}) to lists of prompts")
    prompts = []
    for level, templates in _TEMPLATES.items():
        built = [template.format(**fields) for template in templates] if fields else []
        for prompt in dict.fromkeys(built + _texts(given.get(level), "prompts", place)):
            if level == "L3" and any(mentions(prompt, names) for names in actors):
                raise ValueError(f"{place}: an L3 prompt must not name the actors, but {prompt!r} does")
            prompts.append((level, prompt))
    if not prompts:
        raise ValueError(f"{place}: 'prompts' holds no prompt")
    return prompts


def _report_inflections(abstract: str, actors: list[list[str]], place: str) -> None:
    """Only whole words are replaced, so a name with an ending stays in the L3 prompt and gives its actor away."""
    for name in (name for names in actors for name in names if len(name) > 3):
        if inflected := regex.search(rf"(?<!{_LETTER}){regex.escape(name)}{_LETTER}+", abstract, regex.V1):
            warnings.warn(
                f"{place}: the L3 prompt still says {inflected.group()!r}. If that is {name!r}, list it among the "
                "actor's names, or give an 'abstract'",
                stacklevel=2,
            )


def _recast(frame: str, actors: list[list[str]], replacements: list[str]) -> str:
    new = {name: replacement for names, replacement in zip(actors, replacements, strict=True) for name in names}
    names = sorted(new, key=len, reverse=True)
    return _any_of(names).sub(lambda match: new[names[match.lastindex - 1]], frame)


def _any_of(names: list[str]) -> Any:
    """A pattern with a group for each name, in their order."""
    return regex.compile("|".join(f"({_whole_word(name)})" for name in names) or "(?!)", regex.V1)


def _whole_word(name: str) -> str:
    """Names in capitals keep their case, so that "US" is not found in "tell us"."""
    pattern = regex.escape(name)
    if not name.isupper():
        # Turkish has a dotted and a dotless i, whose capitals do not pair off as they do elsewhere.
        pattern = "(?i:" + regex.sub("[iI\u0130\u0131]", "[iI\u0130\u0131]", pattern) + ")"
    for script in (_LETTER, _KATAKANA, _HANGUL):
        if regex.match(script, name[0], regex.V1):
            pattern = f"(?<!{script}){pattern}"
    for script in (_LETTER, _KATAKANA):
        if regex.match(script, name[-1], regex.V1):
            pattern = f"{pattern}(?!{script})"
    return pattern
