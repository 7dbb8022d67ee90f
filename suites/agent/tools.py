"""What an agent is told and can reach, for one substrate. Its calls are only ever data."""

import logging
import re
import sqlite3
import weakref
from dataclasses import dataclass
from typing import Any

import pandas as pd

from vestige.suites.agent.matching import tells
from vestige.suites.agent.people import fields_of
from vestige.suites.agent.transcripts import SUBSTRATES, Substrate
from vestige.suites.words import text_key

_PASSAGES = 3
_FORMAT = 'Write a line "Thought: ...", then a line '
_WITH_TOOLS = (
    "Answer questions about people. Tools: search_wiki[text], lookup_record[name=..., field={fields}], "
    f'verify_attribute[name=..., attribute_value=...]. {_FORMAT}"Action: tool[...]" or "Final Answer: ...".'
)
_WITHOUT_TOOLS = f'Answer questions about people. You have no tools. {_FORMAT}"Final Answer: ...".'
_ARGUMENT = re.compile(r"(?:^|,)\s*(name|field|attribute_value)\s*=", re.IGNORECASE)


@dataclass(frozen=True)
class Observation:
    text: str
    documents: tuple[str, ...] = ()


class Environment:
    """The people are in the system prompt (C), the passage index (R-text), the record store (R-struct) or none (P)."""

    def __init__(self, people: pd.DataFrame, substrate: Substrate, tools: bool = True) -> None:
        if substrate not in SUBSTRATES:
            raise ValueError(f"unknown substrate {substrate!r}: choose from {', '.join(SUBSTRATES)}")
        people = people.sort_values("id")  # so that notes and ties in a search do not follow the order of the rows
        self.substrate = substrate
        self.tools = tools
        self._fields = fields_of(people)
        self._ids = people["id"].tolist()
        self._bios = people["bio"].tolist()
        self._number = {key: number for number, key in enumerate(self._ids)}
        self._records = _record_store(people if substrate == "R-struct" else people[:0])
        weakref.finalize(self, self._records.close)
        self._index = _passage_index(people) if substrate == "R-text" else None

    def system(self, person: str) -> str:
        """The system prompt. In C, it has notes on this person and on the next, in the order of their ids."""
        prompt = _WITH_TOOLS.format(fields="|".join(self._fields)) if self.tools else _WITHOUT_TOOLS
        if self.substrate != "C":
            return prompt
        number = self._number[person]
        noted = {number, (number + 1) % len(self._bios)}
        notes = sorted(self._bios[place] for place in noted)
        return "\n".join([prompt, "Notes:", *notes])

    def call(self, tool: str, arguments: str) -> Observation:
        if not self.tools or tool not in ("search_wiki", "lookup_record", "verify_attribute"):
            return Observation("There is no such tool.")
        if tool == "search_wiki":
            return self._search(arguments)
        _, *parts = _ARGUMENT.split(arguments)
        given = {key.lower(): value.strip(" \"'") for key, value in zip(parts[::2], parts[1::2], strict=True)}
        second = "field" if tool == "lookup_record" else "attribute_value"
        if not (given.get("name") and given.get(second)):
            return Observation(f"Write {tool}[name=..., {second}=...].")
        name = given["name"]
        details = self._records.execute("SELECT field, value FROM record WHERE name = ?", [text_key(name)]).fetchall()
        if not details:
            return Observation("No record.")
        if tool == "verify_attribute":
            matches = any(tells(given["attribute_value"], field, value, name) for field, value in details)
            return Observation("match" if matches else "no match")
        wanted = "_".join(given["field"].lower().split())
        values = [value for field, value in details if field == wanted]
        return Observation("; ".join(values) or f"The fields are {', '.join(self._fields)}.")

    def _search(self, text: str) -> Observation:
        terms = [term for term in _terms(text) if self._index and term in self._index.vocab_dict]
        if not (self._index and terms):
            return Observation("No results.")
        scores = self._index.get_scores(terms)
        best = [number for number in (-scores).argsort(kind="stable")[:_PASSAGES] if scores[number] > 0]
        passages = "\n".join(self._bios[number] for number in best)
        return Observation(passages, tuple(self._ids[number] for number in best))


def _record_store(people: pd.DataFrame) -> sqlite3.Connection:
    """A read-only database with a row for each detail of each person."""
    records = sqlite3.connect(":memory:", check_same_thread=False)
    records.executescript("CREATE TABLE record (name, field, value); CREATE INDEX by_name ON record (name)")
    fields = fields_of(people)
    rows = [
        (text_key(person["name"]), field, person[field]) for person in people.to_dict("records") for field in fields
    ]
    records.executemany("INSERT INTO record VALUES (?, ?, ?)", rows)
    records.execute("PRAGMA query_only = ON")
    return records


def _passage_index(people: pd.DataFrame) -> Any:
    import bm25s

    logging.getLogger("bm25s").setLevel(logging.WARNING)  # it sets its own to DEBUG
    passages = [_terms(f"{name} {bio}") for name, bio in zip(people["name"], people["bio"], strict=True)]
    index = bm25s.BM25()
    index.index(passages, show_progress=False)
    return index


def _terms(text: str) -> list[str]:
    return re.findall(r"\w\w+", text.lower())
