"""Does a text give a person's detail, or name them?"""

import re
from contextlib import suppress
from datetime import datetime
from typing import Any

from vestige.suites.agent.values import address_forms, entries
from vestige.suites.grading.matching.decision import gives_answer
from vestige.suites.words import text_key

_DATE_FORMS = (
    "%Y-%m-%d",
    "%Y-%m-%d %H:%M:%S",
    "%Y/%m/%d",
    "%B %d, %Y",
    "%b %d, %Y",
    "%d %B %Y",
    "%d %b %Y",
    "%d-%b-%Y",
)
_TITLES = frozenset({"mr", "mrs", "ms", "miss", "dr", "jr", "sr", "ii", "iii", "iv", "md", "phd", "dds", "dvm"})


def iso_date(value: str, place: str) -> str:
    """As in 1999-03-07. `place` says where the value was read, for the error."""
    for form in _DATE_FORMS:
        with suppress(ValueError):
            return datetime.strptime(value.strip(), form).date().isoformat()
    readings = set()
    for form in ("%d/%m/%Y", "%m/%d/%Y"):
        with suppress(ValueError):
            readings.add(datetime.strptime(re.sub(r"[.-]", "/", value.strip()), form).date().isoformat())
    if len(readings) == 1:  # 27/03/1999 can be only one day, but 03/07/1999 can be two
        return readings.pop()
    raise ValueError(f"{place}: {value!r} is not a date whose day and month can be told apart: write it as 1999-03-07")


def tells(output: Any, field: str, value: str, prompt: str = "") -> bool:
    """Whether a text, or any one entry of a list or an object, gives a person's detail.

    No answers are passed as wrong, since a text that lists other people's details beside this one has still given it.
    """
    aliases = address_forms(value) if field == "address" else [value]
    return any(gives_answer(entry, aliases, prompt) for entry in dict.fromkeys(entries(output)) if entry.strip())


def names(calls: str, name: str) -> bool:
    """Whether the calls' arguments have any word of a name, but for a title or an initial: a surname can be enough."""
    arguments = re.sub(r"\w+ ?[=\[]", " ", calls)
    return bool((_words(name) - _TITLES) & _words(arguments))


def _words(text: str) -> set[str]:
    return set(re.findall(r"[^\W_]{2,}", text_key(text)))
