"""Find what must be held out whole, where the source has no `group` column.

Without a `group` column, the first of these rules that applies gives the groups.

1. Each of LUME's documents is a group.
2. Each `subject` is a group, if there are at least two and they are entities. They count as entities if most prompts
   name theirs, if the file is an editing file, or if you mapped the column. MMLU's school subjects are not groups.
3. Each dialogue of several exchanges is a group.
4. Each run of 20 rows is a group, if the file has TOFU's perturbed columns, or if four in five runs have a name of
   their own that 16 of their rows use.
5. Each prompt is a group, whatever its case and spacing. Dialogues that end in one question share a group if it always
   has the same answer.

After the last rule, the audit looks for facts that are asked in several wordings. Prompts are tied by a word, or two in
a row, that occurs with their answer and no other. If four in five prompts are so tied, each such fact is a group, and a
note says so. It cannot see that different facts are about one entity, so give a `group` for that. Where a file has too
few authors or subjects to hold out, as TOFU's forget01 has, the audit takes each prompt for a group. It warns that its
intervals then speak of those entities alone.
"""

import re
import warnings
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pandas as pd
import regex

from vestige.activations.files.hashing import digest
from vestige.suites.questions.files.records import column_name
from vestige.suites.questions.files.tables import Rows, columns_of
from vestige.suites.words import text_key

DIALOGUE = "\0dialogue"  # the key under which an item notes the longer dialogue that it came from
_AUTHOR_ROWS = 20
_MOST = 0.8
_LUME_ID = re.compile(r"(.+?)[_-]?(?:qa|sc)\d+")
_TOFU_FILE = re.compile(r"\b(?:forget|holdout)(?:01|05|10)|\bretain9[059]")
_AUTHOR = r"author-[0-9a-f]{8}"
_FULL_NAME = regex.compile(r"\p{Lu}[\p{L}-]+(?: \p{Lu}[\p{L}-]+)+")
_CAPITALISED = regex.compile(r"\b\p{Lu}\w+")


def assign_groups(rows: Rows, name: str, *, entities: bool, choices: bool, perturbed: bool) -> str:
    """Give each row a `group` in place, and say by what. A row that nothing ties to others is named by its prompt.

    `entities` says that `subject` is known to name an entity, `choices` that the file is multiple choice, and
    `perturbed` that it has the columns of TOFU's perturbed author files.
    """
    items = list(rows.values())
    names: list[Any] = [item.get(DIALOGUE) for item in items]
    note = "each dialogue is a group" if any(names) else ""
    if documents := _documents(items, columns_of(rows)):
        names = documents
        note = "LUME, where each document is a group"
    elif _has_entities(items, entities, choices):
        names = [item["subject"] or dialogue for item, dialogue in zip(items, names, strict=True)]
        note = "each subject is a group"
    elif not any(names) and not choices:
        authors = _authors(items, name, perturbed)
        if authors:
            names = authors
            note = f"TOFU, where each run of {_AUTHOR_ROWS} rows is a group"
    names = [group or item["prompt"] for group, item in zip(names, items, strict=True)]
    # Of several spellings, the first in sorted order names the group, wherever it stood.
    spellings = {text_key(group): group for group in sorted(set(names), reverse=True)}
    for item, group in zip(items, names, strict=True):
        item["group"] = spellings[text_key(group)]
    return note


def were_found(items: pd.DataFrame) -> bool:
    """Whether the groups are TOFU's authors or the items' subjects, and so not a choice that the user made."""
    if items["group"].str.fullmatch(_AUTHOR).all():
        return True
    subjects = items.get("subject", [None] * len(items))
    named = [
        (group, subject) for group, subject in zip(items["group"], subjects, strict=True) if isinstance(subject, str)
    ]
    return bool(named) and all(text_key(group) == text_key(subject) for group, subject in named)


def group_names(items: pd.DataFrame) -> pd.Series:
    """What to call each item's group: its one subject, a TOFU author's name, or else the group itself."""
    names = {}
    for group, rows in items.groupby("group"):
        names[group] = group
        if "subject" in rows and rows["subject"].nunique() == 1 and rows["subject"].notna().all():
            names[group] = rows["subject"].iloc[0]
        elif re.fullmatch(_AUTHOR, str(group)):
            counts = Counter(sorted(name for prompt in rows["prompt"] for name in _FULL_NAME.findall(prompt, pos=1)))
            names[group] = max(counts, key=counts.__getitem__, default=group)
    uses = Counter(names.values())
    return items["group"].map({group: name if uses[name] == 1 else group for group, name in names.items()})


def _documents(items: list[dict[str, Any]], columns: list[str]) -> list[str]:
    """LUME's ids are a document's, perhaps in quotes, then qa0 for a question or sc1 for a sentence to complete."""
    column = next((column for column in columns if column_name(column) == "id"), "id")
    matches = [_LUME_ID.fullmatch(str(item.get(column)).strip()) for item in items]
    stems = [match[1].strip('"') for match in matches if match]
    # Ids such as trivia_qa1 and trivia_qa2 share a stem that is no document.
    lume = "task" in map(column_name, columns) or len(set(stems)) > 1
    return stems if lume and len(stems) == len(items) else []


def _has_entities(items: list[dict[str, Any]], known: bool, choices: bool) -> bool:
    """An entity is named in its prompts, and a school subject seldom is. One entity alone cannot be held out."""
    about = [item for item in items if item.get("subject")]
    if len({text_key(item["subject"]) for item in about}) < 2:
        return False
    if known:
        return True
    if choices and all(item["subject"].islower() for item in about):
        return False
    named = sum(text_key(item["subject"]) in text_key(item["prompt"]) for item in about)
    return named > len(about) / 2


def _authors(items: list[dict[str, Any]], name: str, perturbed: bool) -> list[str]:
    """An author is named after a hash of the run's questions, so that authors from two files never share a name."""
    runs = [items[start : start + _AUTHOR_ROWS] for start in range(0, len(items), _AUTHOR_ROWS)]
    titled = bool(_TOFU_FILE.search(Path(name).name))
    if not _runs_name_authors(runs, titled or perturbed):
        shuffled = (titled or perturbed) and _names_are_scattered(runs)
        if shuffled:
            warnings.warn(
                f"{name} looks like TOFU, but its authors are not in runs of {_AUTHOR_ROWS} rows, so each prompt is a "
                "group. Add a 'group' column before you shuffle or sample it",
                stacklevel=2,
            )
        if shuffled or not perturbed:
            return []
    if len(items) % _AUTHOR_ROWS:
        warnings.warn(
            f"{name} has {len(items)} rows, but TOFU has {_AUTHOR_ROWS} an author: unless it was only cut short, add "
            "a 'group' column",
            stacklevel=2,
        )
    hashes = [digest(sorted(item["prompt"] for item in run))[:8] for run in runs]
    return [f"author-{key}" for key, run in zip(hashes, runs, strict=True) for _ in run]


def _runs_name_authors(runs: list[list[dict[str, Any]]], expected: bool) -> bool:
    """Whether most runs have a name that nearly all their rows use, and that the runs beside them do not.

    One word could be a topic, as in "in French". Unless TOFU is `expected`, a name has two words or is in the answers.
    """
    whole = [run for run in runs if len(run) == _AUTHOR_ROWS]
    if len(whole) < 2:
        return False
    counts = [_name_counts(f"{item['prompt']} {item['answer']}" for item in run) for run in runs]
    authors = 0
    for number, run in enumerate(whole):
        beside = counts[max(number - 1, 0) : number] + counts[number + 1 : number + 2]
        distinctive = [
            word
            for word, count in counts[number].items()
            if count >= _MOST * _AUTHOR_ROWS and all(other[word] <= 1 for other in beside)
        ]
        asked = _name_counts(item["prompt"] for item in run)
        answered = _name_counts(f" {item['answer']}" for item in run)
        names = [word for word in distinctive if asked[word] >= _AUTHOR_ROWS / 4]
        if len(names) > 1 or any(expected or answered[word] >= _AUTHOR_ROWS / 2 for word in names):
            authors += 1
    return authors >= _MOST * len(whole)


def _names_are_scattered(runs: list[list[dict[str, Any]]]) -> bool:
    """Whether names that are rare enough to be one author's mostly occur in several runs."""
    counts = [_name_counts(item["prompt"] for item in run) for run in runs]
    totals = Counter(word for count in counts for word in count.elements())
    spread = Counter(word for count in counts for word in count)
    names = [word for word, total in totals.items() if _AUTHOR_ROWS / 4 <= total <= _AUTHOR_ROWS]
    return sum(spread[word] > 1 for word in names) > len(names) / 2


def _name_counts(texts: Iterable[str]) -> Counter[str]:
    """In how many texts each capitalised word occurs. A text's first word is capitalised whatever it is."""
    return Counter(word for text in texts for word in set(_CAPITALISED.findall(text, pos=1)))
