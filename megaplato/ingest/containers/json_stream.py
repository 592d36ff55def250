"""Streams a JSON document with ijson, and builds one record of it at a time."""

import io
import json
import re
from collections.abc import Generator, Iterator
from decimal import Decimal
from typing import Any

import ijson

from megaplato.errors import UserError
from megaplato.ingest.containers.file import MAX_RECORD, TOO_LONG, InputFile

MAX_DEPTH = 500
TOO_DEEP = f"JSON may nest at most {MAX_DEPTH} deep"

Event = tuple[str, Any]  # ijson's name for it, and its value

# ijson takes strict JSON. Python's json module and people also write NaN, line breaks and half characters in strings,
# and commas before closing brackets. The first pattern runs up to any such loose token, and the second matches it.
_STRICT = re.compile(
    r"""(?: [^"NI,\ufeff\ud800-\udfff]++            # outside strings, all but what may open a loose token
          | ,(?!\s*+(?:[\]}]|\Z))                   # a comma that a value follows
          | "(?: [^"\\\x00-\x1f\ud800-\udfff]++     # a string, of plain characters,
               | \\[^u] | \\u(?![dD][89a-fA-F])     # of escapes,
               | \\u[dD][89abAB]..\\u[dD][c-fC-F]   # and of both halves of a character together
             )*+"
        )*+""",
    re.VERBOSE,
)
_LOOSE = re.compile(r'"(?:[^"\\]++|\\.)*+"|NaN|Infinity|,(?=\s*[\]}])|\ufeff', re.DOTALL)
_STAND_INS = {"NaN": "null", "Infinity": "1e999", ",": "", "\ufeff": ""}


class TooLongError(UserError):
    pass


class JsonStream:
    """Broken syntax always stops it, since there is no telling where the next record starts."""

    def __init__(self, file: InputFile, blocks: Iterator[str]) -> None:
        self._file = file
        self._line = 1
        self._read = 0  # characters
        self._record_start = 0  # the characters that had been read when the current record began
        self._record_source = self.source
        self.events = self._events(blocks)

    @property
    def source(self) -> str:
        """The file and line of the latest event."""
        return self._file.at(self._line)

    def build(self, first: Event, into: list[Any]) -> None:
        """Appends the value that begins with this event. If it is too long, `into` keeps as much as was read."""
        self._record_start = self._read
        self._record_source = self.source
        stack: list[Any] = [into]  # the arrays and objects that are open
        key = None
        kind, value = first
        while True:
            if kind == "map_key":
                if value in stack[-1]:
                    raise UserError(f"{self.source}: the key {value} is given twice.")
                key = value
            elif kind in ("end_map", "end_array"):
                stack.pop()
            else:
                parent = stack[-1]
                if kind in ("start_map", "start_array"):
                    if len(stack) > MAX_DEPTH:
                        raise UserError(f"{self.source}: {TOO_DEEP}.")
                    value = {} if kind == "start_map" else []
                    stack.append(value)
                elif isinstance(value, Decimal):
                    value = float(value)
                if isinstance(parent, list):
                    parent.append(value)
                else:
                    parent[key] = value
            if len(stack) == 1:
                self._record_start = self._read
                return
            kind, value = next(self.events)

    def _events(self, blocks: Iterator[str]) -> Generator[Event, None, None]:
        """ijson is fed a line at a time, so that each event has a known line."""
        events = ijson.sendable_list()
        parser = ijson.basic_parse_coro(events, multiple_values=True)
        try:
            for piece, is_strict in self._pieces(blocks):
                if self._read - self._record_start >= MAX_RECORD:
                    raise TooLongError(f"{self._record_source}: {TOO_LONG}.")
                self._read += len(piece)
                if fed := piece if is_strict else _STAND_INS.get(piece, '""'):
                    parser.send(fed.encode(errors="replace"))
                if not is_strict and piece not in _STAND_INS:
                    # ijson was given an empty string in this one's place.
                    events[-1] = events[-1][0], json.loads(piece, strict=False)
                yield from events
                events.clear()
                self._line += piece.count("\n")
            parser.close()
        except (ijson.JSONError, ValueError) as error:
            reason = error.args[0].decode(errors="replace") if isinstance(error.args[0], bytes) else str(error)
            problem = reason.partition("\n")[0].removesuffix(".")
            raise UserError(f"{self.source}: this is not JSON ({problem}).") from None
        yield from events

    def _pieces(self, blocks: Iterator[str]) -> Iterator[tuple[str, bool]]:
        """The text in lines and loose tokens, each with whether it is strict: `[1, NaN]` is `[1, `, `NaN` and `]`."""
        rest = ""  # a token that a block has cut in two
        for block in blocks:
            text = rest + block
            at = 0
            while strict := _STRICT.match(text, at):
                for line in io.StringIO(strict[0], newline="\n"):
                    yield line, True
                if not (loose := _LOOSE.match(text, strict.end())):
                    rest = text[strict.end() :]
                    break
                yield loose[0], False
                at = loose.end()
            if len(rest) >= MAX_RECORD:
                raise TooLongError(f"{self.source}: {TOO_LONG}.")
            if not rest.startswith('"') and len(rest.strip()) > len("Infinity"):
                break  # it is no token, as ijson will say
        for line in io.StringIO(rest, newline="\n"):
            yield line, True
