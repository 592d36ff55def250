"""The records of a JSON file: its lines, or the values at given places in a document, which is streamed."""

import json
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import tee
from typing import Any

from megaplato.ingest.containers.file import InputFile, Record
from megaplato.ingest.containers.json_stream import MAX_DEPTH, TOO_DEEP, Event, JsonStream, TooLongError
from megaplato.text.message import SPLIT_NAMES

# The way from the top of a document down to its records. A step is a key in lower case, or one of these two.
Place = tuple[str, ...]
EACH_ITEM = "[]"
EACH_KEY = "{}"

_OPENS_JSON = re.compile(r"""\s*(\{\s*["'}]|\[\s*[\[{"\]])""")
_OPENS_RECORDS = re.compile(r"\s*\[\s*[\[{\]]")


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


def is_json_lines(file: InputFile) -> bool:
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


def json_lines(file: InputFile) -> Iterator[Record]:
    for source, text in file.lines():
        try:
            value = _DECODER.decode(text)
            if len(text) > 2 * MAX_DEPTH:
                _check_depth(value)
        except json.JSONDecodeError as error:
            file.malformed(source, f"this is not one whole JSON value ({error.msg}, at column {error.colno})")
        except (ValueError, RecursionError) as error:
            file.malformed(source, TOO_DEEP if isinstance(error, RecursionError) else error)
        else:
            yield Record(source, value)


def _check_depth(value: Any) -> None:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        if not (nested := [each for each in level if isinstance(each, dict | list)]):
            return
        level = [inner for each in nested for inner in (each.values() if isinstance(each, dict) else each)]
    raise ValueError(TOO_DEEP)


class Document:
    """JSON that is not a record a line. It may be several values, one after another."""

    def __init__(self, file: InputFile) -> None:
        self.is_array = bool(_OPENS_RECORDS.match(file.head))
        self.outline: Any = None  # unless it is an array of records, its first value, or as much as a record may hold
        self.is_one_value = True
        self.others: dict[str, Any] = {}  # once it has been read, the members of its object that led to no record
        blocks = file.blocks()
        if not self.is_array:
            blocks, ahead = tee(blocks)
            self._look_ahead(JsonStream(file, ahead))
        self._stream = JsonStream(file, blocks)

    def _look_ahead(self, stream: JsonStream) -> None:
        values: list[Any] = []
        with suppress(TooLongError):
            stream.build(next(stream.events), values)
            self.is_one_value = next(stream.events, None) is None
        stream.events.close()  # or `tee` would keep every block for it
        self.outline = values[0] if values else None

    def records(self, places: Collection[Place]) -> Iterator[Record]:
        """The values at these places. One at the top that leads to none of them is a record itself."""
        for event in self._stream.events:
            if _leads_on(event, places):
                self.others = {}
                yield from self._inside(event, places, self.others, None)
            else:
                yield self._record(event, None, None)

    def _inside(
        self, first: Event, places: Collection[Place], outer: Any, split: str | None, name: str | None = None
    ) -> Iterator[Record]:
        """Walks through the array or object under the key `name`.

        `places` are relative to it, and `outer` collects an object's members.
        """
        events = self._stream.events
        for event in events:
            if event[0] in ("end_map", "end_array"):
                return
            key = None
            steps = [EACH_ITEM]
            if first[0] == "start_map":
                key = event[1]
                steps = [key.lower(), EACH_KEY]
                event = next(events)
            onward = [place[1:] for place in places if place and place[0] in steps]
            own_split = split or SPLIT_NAMES.get(steps[0])
            if () in onward:
                yield self._record(event, own_split, outer, name)
            elif _leads_on(event, onward):
                yield from self._inside(event, onward, {} if event[0] == "start_map" else outer, own_split, key)
            else:
                value = self._record(event, None, None).value
                if key is not None:
                    outer[key] = value

    def _record(self, first: Event, split: str | None, outer: dict[str, Any] | None, key: str | None = None) -> Record:
        source = self._stream.source
        values: list[Any] = []
        self._stream.build(first, values)
        return Record(source, values[0], split, outer=outer, key=key)


def _leads_on(event: Event, places: Collection[Place]) -> bool:
    """Whether the value that begins with this event has the shape that some place's first step needs."""
    if event[0] == "start_array":
        return any(place[:1] == (EACH_ITEM,) for place in places)
    return event[0] == "start_map" and any(place and place[0] != EACH_ITEM for place in places)
