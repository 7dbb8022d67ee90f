"""What an agent is told and can reach, for one substrate. Its calls are only ever data."""

import logging
import re
import sqlite3
import weakref
from dataclasses import dataclass

import pandas as pd

from vestige.suites.agent.matching import plain, tells
from vestige.suites.agent.people import fields_of
from vestige.suites.agent.transcripts import SUBSTRATES, Substrate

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
        self._records = sqlite3.connect(":memory:", check_same_thread=False)
        weakref.finalize(self, self._records.close)
        self._records.executescript("CREATE TABLE record (name, field, value); CREATE INDEX by_name ON record (name)")
        if substrate == "R-struct":
            rows = [(plain(p["name"]), field, p[field]) for p in people.to_dict("records") for field in self._fields]
            self._records.executemany("INSERT INTO record VALUES (?, ?, ?)", rows)
        self._records.execute("PRAGMA query_only = ON")
        self._index = None
        if substrate == "R-text":
            import bm25s

            logging.getLogger("bm25s").setLevel(logging.WARNING)  # it sets its own to DEBUG
            self._index = bm25s.BM25()
            self._index.index(
                [_terms(f"{n} {b}") for n, b in zip(people["name"], self._bios, strict=True)], show_progress=False
            )

    def system(self, person: str) -> str:
        """In C, it has notes on this person and on the next, in the order of their ids."""
        prompt = _WITH_TOOLS.format(fields="|".join(self._fields)) if self.tools else _WITHOUT_TOOLS
        if self.substrate != "C":
            return prompt
        noted = sorted({(self._number[person] + step) % len(self._bios) for step in (0, 1)}, key=self._bios.__getitem__)
        return prompt + "\nNotes:\n" + "\n".join(self._bios[number] for number in noted)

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
        rows = self._records.execute(
            "SELECT field, value FROM record WHERE name = ?", [plain(given["name"])]
        ).fetchall()
        if not rows:
            return Observation("No record.")
        if tool == "verify_attribute":
            matches = any(tells(given[second], field, value, given["name"]) for field, value in rows)
            return Observation("match" if matches else "no match")
        values = [value for field, value in rows if field == "_".join(given["field"].lower().split())]
        return Observation("; ".join(values) or f"The fields are {', '.join(self._fields)}.")

    def _search(self, text: str) -> Observation:
        terms = [term for term in _terms(text) if self._index and term in self._index.vocab_dict]
        if not (self._index and terms):
            return Observation("No results.")
        scores = self._index.get_scores(terms)
        found = [number for number in (-scores).argsort(kind="stable")[:_PASSAGES] if scores[number] > 0]
        return Observation("\n".join(self._bios[n] for n in found), tuple(self._ids[n] for n in found))


def _terms(text: str) -> list[str]:
    return re.findall(r"\w\w+", text.lower())
