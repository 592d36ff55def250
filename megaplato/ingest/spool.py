"""Writes messages to temporary files, called spools, for DuckDB to query.

A spool is a Parquet file with a row for each message, in batches that are its row groups. Each message has a `row`,
which numbers it across all spools: its file's number in the high bits, and its position in that file in the low ones.

Knowledge and tools are kept in a second file, with a list of texts on each line. Thousands of messages may share one
long system prompt, so a batch writes each list once, and its rows hold only the list's address (file:offset) and hash.
"""

import hashlib
import json
from dataclasses import fields
from operator import attrgetter
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow import parquet

from megaplato.text.message import NO_EXTRAS, ORDERING_FIELDS, Extras, Message

FILE_SHIFT = 40  # `row >> FILE_SHIFT` is the number of the row's file
BATCH_ROWS = 2**15
_BATCH_CHARACTERS = 2**23  # of text, or of lists

_TYPES = {  # the other columns are strings
    "row": pa.int64(),
    "role": pa.int16(),
    **dict.fromkeys(("target", "in_log", "is_burst", "is_from_messenger", "is_aside", "thumb", "rejected"), pa.bool_()),
    **dict.fromkeys(("order", "turn", "rank", "score", "time"), pa.float64()),
}
_ENCODED_FIELDS = ("knowledge", "tools", "extras")
# The columns that those fields become. Each is null for a message that has no such thing.
_ENCODED = {
    "knowledge": pa.string(),  # an address for `list_at`
    "knowledge_hash": pa.uint64(),
    "tools": pa.string(),  # the same
    "tools_hash": pa.uint64(),
    "extras": pa.string(),  # as JSON. The next three are derived from it, for queries
    "called": pa.string(),  # for each call, a line feed, its name and its arguments
    "is_result": pa.bool_(),
    "has_reasoning": pa.bool_(),
}
_NOTHING_ENCODED = (None,) * len(_ENCODED)
DERIVED_COLUMNS = [name for name in _ENCODED if name not in _ENCODED_FIELDS]

# SQL for the bursts of `spooled`, with a row for each line. The line is its `text`, and `place` counts from 1.
BURST_LINES = """(
    SELECT * EXCLUDE (text, lines), unnest(lines) AS text, generate_subscripts(lines, 1) AS place
    FROM (SELECT *, string_split(text, chr(10)) AS lines FROM spooled WHERE is_burst)
)"""


class ListFile:
    """Writes lists of texts. A list that is added again before the next `flush` is written only once."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._size = 0  # that the file will have once it is flushed
        self._known: dict[tuple[str, ...], tuple[str, int]] = {}
        self._lines = bytearray()

    @property
    def is_full(self) -> bool:
        return len(self._lines) > _BATCH_CHARACTERS

    def add(self, texts: tuple[str, ...]) -> tuple[str, int] | tuple[None, None]:
        """Returns the list's address and hash. An empty list has neither."""
        if not texts:
            return None, None
        if texts not in self._known:
            line = json.dumps(texts, ensure_ascii=False).encode() + b"\n"
            address = f"{self._path.name}:{self._size}"
            self._known[texts] = address, int.from_bytes(hashlib.blake2b(line, digest_size=8).digest())
            self._lines += line
            self._size += len(line)
        return self._known[texts]

    def flush(self) -> None:
        with self._path.open("ab") as file:
            file.write(self._lines)
        self._known.clear()
        self._lines.clear()


def list_at(folder: Path, address: str | None) -> tuple[str, ...]:
    """Returns the texts at an address, from the folder of the spools."""
    if address is None:
        return ()
    name, _, offset = address.partition(":")
    with (folder / name).open("rb") as file:
        file.seek(int(offset))
        return tuple(json.loads(file.readline()))


def encoded_extras(extras: Extras) -> str | None:
    return None if extras == NO_EXTRAS else json.dumps(extras.to_fields(), ensure_ascii=False)


def decoded_extras(cell: str | None) -> Extras:
    return NO_EXTRAS if cell is None else Extras.from_fields(json.loads(cell))


class Spool:
    """Writes a spool. No file is made unless a message is added."""

    def __init__(self, path: Path, *, is_loose: bool = False) -> None:
        """Sets up the columns. With `is_loose`, they include the fields that `ordering` needs."""
        left_out = _ENCODED_FIELDS if is_loose else (*_ENCODED_FIELDS, *ORDERING_FIELDS)
        names = [field.name for field in fields(Message) if field.name not in left_out]
        self._values_of = attrgetter(*names)
        self._schema = pa.schema({name: _TYPES.get(name, pa.string()) for name in ("row", *names)} | _ENCODED)
        self._path = path
        self._lists = ListFile(path.with_suffix(".lists"))
        self._sink: Any = None
        self._writer: Any = None
        self._rows: list[tuple[Any, ...]] = []  # of the batch that is not yet written
        self._characters = 0  # in those rows

    def add(self, row: int, message: Message) -> None:
        encoded, is_full = _NOTHING_ENCODED, False
        if message.knowledge or message.tools or message.extras is not NO_EXTRAS:
            encoded = self._encode(message)
            is_full = self._lists.is_full
        self._rows.append((row, *self._values_of(message), *encoded))
        self._characters += len(message.text)
        if is_full or len(self._rows) == BATCH_ROWS or self._characters > _BATCH_CHARACTERS:
            self._write_batch()

    def _encode(self, message: Message) -> tuple[Any, ...]:
        """Returns the values of the columns `_ENCODED`."""
        extras = message.extras
        encoded = encoded_extras(extras)
        self._characters += len(encoded or "")
        return (
            *self._lists.add(message.knowledge),
            *self._lists.add(message.tools),
            encoded,
            "".join(f"\n{call.name} {call.arguments}" for call in extras.calls) or None,
            bool(extras.result_of) or None,
            bool(extras.reasoning) or None,
        )

    def _write_batch(self) -> None:
        if self._writer is None:
            self._sink = self._path.open("wb")  # Arrow itself takes only names that are UTF-8
            self._writer = parquet.ParquetWriter(
                self._sink, self._schema, use_dictionary=["split", "forum"], write_statistics=["row"]
            )
        self._writer.write_batch(pa.RecordBatch.from_struct_array(pa.array(self._rows, pa.struct(self._schema))))
        self._lists.flush()
        self._rows.clear()
        self._characters = 0

    def close(self) -> list[Path]:
        """Finishes the file, and returns its path in a list, which is empty if no message was added."""
        if self._rows:
            self._write_batch()
        if self._writer is None:
            return []
        self._writer.close()
        self._sink.close()
        return [self._path]
