"""The records of a JSON file: its lines, or the items of its array, which is never in memory whole."""

import json
import logging
import re
from collections.abc import Callable, Iterator
from typing import Any

from megaplato.errors import UserError
from megaplato.ingest.containers.file import MAX_RECORD, TOO_LONG, InputFile, Record
from megaplato.text.message import SPLIT_NAMES

log = logging.getLogger(__name__)

MAX_DEPTH = 500
_TOO_DEEP = f"JSON may nest at most {MAX_DEPTH} deep"
_OPENS_JSON = re.compile(r"""\s*(\{\s*["'}]|\[\s*[\[{"\]])""")
_OPENS_NAMED_ARRAYS = re.compile(rf'\{{\s*"({"|".join(SPLIT_NAMES)}|data)"\s*:\s*\[')
_KEY = re.compile(r'\s*[{,]\s*"((?:[^"\\]|\\.)*+)"\s*:\s*(?=\S)')  # with all that lies between two values of an object
_OPENS_RECORDS = re.compile(r"\[\s*[\[{]")
_LOOKAHEAD = 4096  # characters that are enough to see a key and how its value begins
_OPENS_DIALOGUE = re.compile(r'\[\s*"')
_SPACE = re.compile(r"[\s\ufeff]*")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        seen: set[str] = set()
        for key, _ in pairs:
            if key in seen:
                raise ValueError(f"the key {key} is given twice")
            seen.add(key)
    return record


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats, strict=False)


def is_json(file: InputFile) -> bool:
    return bool(_OPENS_JSON.match(file.head))


def json_records(file: InputFile, is_record: Callable[[list[str]], bool]) -> Iterator[Record]:
    """An object whose arrays are named after splits gives their items, unless `is_record` says so of its other keys."""
    return _lines(file) if _is_json_lines(file) else _Document(file, is_record).records()


def _is_json_lines(file: InputFile) -> bool:
    """Whether each line is a value. The first may be a broken object, if at least half of the others are whole."""
    whole = [_is_whole(line.text) for line in file.opening[:20]]
    if len(whole) < 2:
        return False
    return whole[0] or (2 * sum(whole) >= len(whole) and file.opening[0].text.strip().startswith("{"))


def _is_whole(text: str) -> bool:
    try:
        return isinstance(json.loads(text), dict | list)
    except (ValueError, RecursionError):
        return False


def _lines(file: InputFile) -> Iterator[Record]:
    for source, text in file.lines():
        try:
            value = _DECODER.decode(text)
            if len(text) > 2 * MAX_DEPTH:
                _check_depth(value)
        except json.JSONDecodeError as error:
            file.malformed(source, f"this is not one whole JSON value ({error.msg}, at column {error.colno})")
        except (ValueError, RecursionError) as error:
            file.malformed(source, _TOO_DEEP if isinstance(error, RecursionError) else error)
        else:
            yield Record(source, value)


def _check_depth(value: Any) -> None:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        if not (nested := [each for each in level if isinstance(each, dict | list)]):
            return
        level = [inner for each in nested for inner in (each.values() if isinstance(each, dict) else each)]
    raise ValueError(_TOO_DEEP)


class _Document:
    """Walks through JSON that is not a record a line, decoding one record at a time from a window of the text.

    Broken syntax always stops it, since there is no telling where the next record starts.
    """

    def __init__(self, file: InputFile, is_record: Callable[[list[str]], bool]) -> None:
        self._file = file
        self._is_record = is_record
        self._blocks = file.blocks()
        self._text = ""  # the window
        self._at = 0  # the place in it
        self._line = 1  # that place's line in the file

    def records(self) -> Iterator[Record]:
        while opening := self._next_character():
            if opening == "[" and not _OPENS_DIALOGUE.match(self._text, self._at):
                yield from self._array(None)
            elif _OPENS_NAMED_ARRAYS.match(self._text, self._at) or (opening == "{" and self._has_split_ahead()):
                yield from self._named_arrays()
            else:
                yield self._record(None)

    def _has_split_ahead(self) -> bool:
        """Whether the object that begins here has an array of records under a split's name. Nothing is consumed."""
        keys: list[str] = []
        offset = 0  # from `_at`, which changes when more is read
        while True:
            if len(self._text) - self._at - offset < _LOOKAHEAD:
                self._read_more()
            if not (key := _KEY.match(self._text, self._at + offset)):
                return False
            if key[1].lower() in SPLIT_NAMES and _OPENS_RECORDS.match(self._text, key.end()):
                return not self._is_record(keys)
            try:
                _, end = _DECODER.raw_decode(self._text, key.end())
            except (ValueError, RecursionError):  # the value goes on in the next block, or `_record` will refuse it
                if len(self._text) - self._at >= MAX_RECORD or not self._read_more():
                    return False
            else:
                keys.append(key[1])
                offset = end - self._at

    def _array(self, split: str | None) -> Iterator[Record]:
        return (self._record(split) for _ in self._items("]"))

    def _named_arrays(self) -> Iterator[Record]:
        for _ in self._items("}"):
            key = self._record(None)
            self._expect(":")
            name = str(key.value).lower()
            if self._next_character() == "[" and name in (*SPLIT_NAMES, "data"):
                yield from self._array(SPLIT_NAMES.get(name))
            else:
                self._record(None)
                log.warning("%s: ignoring the key %s.", key.source, key.value)

    def _items(self, closing: str) -> Iterator[None]:
        """Pauses at the start of each item of an array or object, for the caller to read it."""
        self._expect("[{")
        while self._next_character() != closing:
            yield
            if self._next_character() != closing:
                self._expect("," + closing)
        self._expect(closing)

    def _record(self, split: str | None) -> Record:
        source = self._file.at(self._line)
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
                _check_depth(value)
            except json.JSONDecodeError as error:
                # An error at the window's end may only mean that the record goes on in the next block.
                may_go_on = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 12
                if may_go_on and len(self._text) - self._at >= MAX_RECORD:
                    raise UserError(f"{source}: {TOO_LONG}.") from None
                if not (may_go_on and self._read_more()):
                    self._move(error.pos)
                    raise self._broken(error.msg) from None
            except (ValueError, RecursionError) as error:
                raise UserError(f"{source}: {_TOO_DEEP if isinstance(error, RecursionError) else error}.") from None
            else:
                self._move(end)
                return Record(source, value, split)

    def _expect(self, characters: str) -> None:
        found = self._next_character()
        if not found or found not in characters:
            raise self._broken(f"Expecting {' or '.join(characters)}" if found else "The file ends too early")
        self._move(self._at + 1)

    def _broken(self, problem: str) -> UserError:
        return UserError(f"{self._file.at(self._line)}: this is not JSON ({problem}).")

    def _next_character(self) -> str:
        """Skips white space, and gives the character after it, or "" at the end of the file."""
        while True:
            space = _SPACE.match(self._text, self._at)
            self._move(space.end() if space else self._at)
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def _move(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        if (block := next(self._blocks, None)) is not None:
            self._text = self._text[self._at :] + block
            self._at = 0
        return block is not None
