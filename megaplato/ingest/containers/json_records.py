"""The records of a JSON file: its lines, or the values at given places in a document, which is streamed."""

import json
import re
from collections.abc import Collection, Iterator
from itertools import islice, tee
from typing import Any

from megaplato.ingest.containers.file import OPENING, OPENING_BYTES, InputFile, Record
from megaplato.ingest.containers.json_stream import DECODER, MAX_DEPTH, TOO_DEEP, JsonStream, TooLongError, check_depth
from megaplato.text.message import SPLIT_NAMES

# The way from the top of a document down to its records. A step is a key in lower case, or one of these two.
Place = tuple[str, ...]
EACH_ITEM = "[]"
EACH_KEY = "{}"

_OPENS_JSON = re.compile(r"""\s*(\{\s*["'}]|\[\s*[\[{"\]])""")
_OPENS_RECORDS = re.compile(r"\s*\[\s*[\[{\]]")


def is_json(file: InputFile) -> bool:
    return bool(_OPENS_JSON.match(file.head))


def is_json_lines(file: InputFile) -> bool:
    """Returns whether each line is a value. The first may be a broken object, if half of the others are whole."""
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
    for source, text, _ in file.lines():
        try:
            value = DECODER.decode(text)
            if len(text) > 2 * MAX_DEPTH:
                check_depth(value)
        except json.JSONDecodeError as error:
            file.malformed(source, f"this is not one whole JSON value ({error.msg}, at column {error.colno})")
        except (ValueError, RecursionError) as error:
            file.malformed(source, TOO_DEEP if isinstance(error, RecursionError) else error)
        else:
            yield Record(source, value)


class Document:
    """A JSON file that does not have a record on each line. It may hold several values, one after another."""

    def __init__(self, file: InputFile) -> None:
        self.is_array = bool(_OPENS_RECORDS.match(file.head))
        self.outline: Any = None  # its first value, or the beginning of a long one. An array of records has none
        self.is_one_value = True
        self.others: dict[str, Any] = {}  # once it has been read, the members of its object that led to no record
        blocks = file.blocks()
        if not self.is_array:
            blocks, ahead = tee(blocks)
            self.outline, is_whole = _outline(file, stream := JsonStream(file, ahead))
            self.is_one_value = not (is_whole and stream.peek())
        self._stream = JsonStream(file, blocks)

    def records(self, places: Collection[Place]) -> Iterator[Record]:
        """Yields the values at these places. One at the top that leads to none of them is a record itself."""
        while self._stream.peek():
            if self._leads_on(places):
                self.others = {}
                yield from self._inside(places, self.others, None, None)
            else:
                yield Record(self._stream.source, self._stream.value())

    def _inside(self, places: Collection[Place], outer: Any, split: str | None, name: str | None) -> Iterator[Record]:
        """Walks through the array or object under the key `name`. `outer` collects an object's other members."""
        stream = self._stream
        for key in stream.members():
            steps = [EACH_ITEM] if key is None else [key.lower(), EACH_KEY]
            onward = [place[1:] for place in places if place and place[0] in steps]
            own_split = split or SPLIT_NAMES.get(steps[0])
            if () in onward:
                yield Record(stream.source, stream.value(), own_split, outer=outer, key=name)
            elif self._leads_on(onward):
                yield from self._inside(onward, {} if stream.peek() == "{" else outer, own_split, key)
            elif key is None:
                stream.value()
            else:
                outer[key] = stream.value()

    def _leads_on(self, places: Collection[Place]) -> bool:
        """Returns whether the next value has the shape that some place's first step needs."""
        return self._stream.peek() in {"[" if place[0] == EACH_ITEM else "{" for place in places if place}


def _outline(file: InputFile, stream: JsonStream) -> tuple[Any, bool]:
    """Returns the next value and True or, if it is longer than a record, its first members and False."""
    opening = stream.peek()
    try:
        return stream.value(), True
    except TooLongError:
        if stream.peek() != opening or opening not in ("[", "{"):
            raise
    members = []
    for key in islice(stream.members(), OPENING):
        value, is_whole = _outline(file, stream)
        members.append((key, value))
        if not is_whole or file.bytes_read > OPENING_BYTES:
            break
    return dict(members) if opening == "{" else [value for _, value in members], False
