"""Reads a JSON document one value at a time, so that it may be larger than memory.

Python's json module decodes the values. Unlike a strict streaming parser, it reads all that Python itself writes, such
as NaN and lone surrogates.
"""

import json
import math
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import Any

from megaplato.errors import UserError
from megaplato.ingest.containers.file import MAX_RECORD, TOO_LONG, InputFile

MAX_DEPTH = 500
TOO_DEEP = f"JSON may nest at most {MAX_DEPTH} deep"
_TOKEN = re.compile(r"[^\s\ufeff]")
_MARGIN = 32  # characters. A value that ends or fails so close to the end of a block may only have been cut


class TooLongError(UserError):
    pass


def _without_repeats(pairs: list[tuple[Any, Any]]) -> dict[str, Any]:
    if len(record := dict(pairs)) < len(pairs):
        raise ValueError(f"the key {Counter(key for key, _ in pairs).most_common(1)[0][0]} is given twice")
    return record


_CONSTANTS = {"NaN": None, "Infinity": math.inf, "-Infinity": -math.inf}
DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats, parse_constant=_CONSTANTS.get, strict=False)


def check_depth(value: Any) -> None:
    """Raises RecursionError for a value that nests so deep that later code might."""
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        if not (nested := [each for each in level if isinstance(each, dict | list)]):
            return
        level = [inner for each in nested for inner in (each.values() if isinstance(each, dict) else each)]
    raise RecursionError


class JsonStream:
    """A position in a document. Broken syntax always stops it, since nothing shows where the next record starts."""

    def __init__(self, file: InputFile, blocks: Iterator[str]) -> None:
        self._file = file
        self._blocks = blocks
        self._text = ""
        self._at = 0
        self._line = 1

    @property
    def source(self) -> str:
        return self._file.at(self._line)

    def peek(self) -> str:
        """Skips white space, and returns the next character, or "" at the end of the file."""
        while not (token := _TOKEN.search(self._text, self._at)):
            if not self._read_on():
                return ""
        self._move_to(token.start())
        return token[0]

    def members(self) -> Iterator[str | None]:
        """Stops before each value of the array or object that opens here, and yields its key. The caller reads it."""
        closing = "]" if self.peek() == "[" else "}"
        self._at += 1
        while self.peek() != closing:
            key = None
            if closing == "}":
                self._expect('"', length=0)
                key = self.value()
                self._expect(":")
            self.peek()
            yield key
            if self.peek() != closing:
                self._expect(",")
        self._at += 1

    def value(self) -> Any:
        """Reads the next value. One that does not decode is read by its members, which allows a trailing comma."""
        opening = self.peek()
        try:
            try:
                return self._decoded()
            except json.JSONDecodeError as error:
                if opening not in ("[", "{"):
                    raise ValueError(f"this is not JSON ({error.msg.removesuffix(' at')})") from None
            pairs = [(key, self.value()) for key in self.members()]
            return _without_repeats(pairs) if opening == "{" else [value for _, value in pairs]
        except (ValueError, RecursionError) as error:
            raise UserError(f"{self.source}: {TOO_DEEP if isinstance(error, RecursionError) else error}.") from None

    def _decoded(self) -> Any:
        while True:
            try:
                value, end = DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                is_cut = error.pos > len(self._text) - _MARGIN or error.msg.startswith("Unterminated")
                if not (is_cut and self._read_on()):
                    raise
            else:
                if end < min(len(self._text) - _MARGIN, self._at + MAX_RECORD) or not self._read_on():
                    if end - self._at > 2 * MAX_DEPTH:
                        check_depth(value)
                    self._move_to(end)
                    return value

    def _expect(self, character: str, length: int = 1) -> None:
        if self.peek() != character:
            raise UserError(f"{self.source}: this is not JSON (Expecting {character!r}).")
        self._at += length

    def _move_to(self, position: int) -> None:
        self._line += self._text.count("\n", self._at, position)
        self._at = position

    def _read_on(self) -> bool:
        """Adds blocks to the unread text, and returns False if the file has no more."""
        unread = len(self._text) - self._at
        if unread >= MAX_RECORD:
            raise TooLongError(f"{self.source}: {TOO_LONG}.")
        if blocks := list(islice(self._blocks, 1 + unread // 2**21)):  # so that a long value is not decoded too often
            self._text, self._at = self._text[self._at :] + "".join(blocks), 0
        return bool(blocks)
