"""Read a JSON file one value at a time, so that a long file is never in memory whole."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

_CHUNK = 1 << 20
_FILLED = re.compile(r"\S")
_LONGEST_TOKEN = 16  # an error this near the end of a chunk may only mean that the chunk cut a token


def json_values(file: TextIO, name: Any, longest: int) -> Iterator[tuple[str, Any]]:
    """Each value and its place, from an array or from objects one after another. TOFU ships both as .json."""
    stream = _Stream(file, name, longest)
    while sign := stream.peek():
        if sign == "[":
            yield from _entries(stream)
        else:
            yield f"line {stream.line}", stream.value()


def _entries(stream: "_Stream") -> Iterator[tuple[str, Any]]:
    stream.skip("[")
    number = 0
    while stream.peek() != "]":
        if number:
            stream.skip(",")
        number += 1
        yield f"item {number}", stream.value(in_array=True)
    stream.skip("]")


class _Stream:
    def __init__(self, file: TextIO, name: Any, longest: int) -> None:
        self.file = file
        self.name = name
        self.longest = longest
        self.decode = json.JSONDecoder().raw_decode
        self.text = ""
        self.at = 0
        self.line = 1

    def peek(self) -> str:
        """The next character that is not a space, or nothing at the end of the file."""
        while not (found := _FILLED.search(self.text, self.at)):
            self._move(len(self.text))
            if not self._read_more():
                return ""
        self._move(found.start())
        return found.group()

    def skip(self, sign: str) -> None:
        if self.peek() != sign:
            raise ValueError(f"{self.name}, line {self.line}: not valid JSON (Expecting {sign!r})")
        self.at += 1

    def value(self, in_array: bool = False) -> Any:
        self.peek()
        while True:
            try:
                value, end = self.decode(self.text, self.at)
            except json.JSONDecodeError as error:
                cut = error.msg.startswith("Unterminated") or error.pos > len(self.text) - _LONGEST_TOKEN
                if cut and self._read_more():
                    continue
                line = self.line
                # A cut line of JSON Lines is only noticed on the next one, so there the value's start is named.
                if in_array or self.text.startswith("{\n", self.at):
                    line += self.text.count("\n", self.at, error.pos)
                raise ValueError(f"{self.name}, line {line}: not valid JSON ({error.msg})") from error
            except RecursionError as error:
                raise ValueError(f"{self.name}, line {self.line}: the JSON is nested too deeply") from error
            self._move(end)
            return value

    def _move(self, to: int) -> None:
        self.line += self.text.count("\n", self.at, to)
        self.at = to

    def _read_more(self) -> bool:
        unread = len(self.text) - self.at
        if unread >= self.longest:
            raise ValueError(
                f"{self.name}, line {self.line}: a row has more than {self.longest:,} characters, which is the limit"
            )
        if more := self.file.read(max(_CHUNK, unread)):
            self.text = self.text[self.at :] + more
            self.at = 0
        return bool(more)
