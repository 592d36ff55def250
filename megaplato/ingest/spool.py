"""Messages that wait on disk until DuckDB works on them.

A spool is a Parquet file with a row for each message, in batches that are its row groups. Each message has a `row`,
which numbers it across all spools: its file's number in the high bits, and its place in that file in the low ones.

Knowledge is kept beside it, in a file with a list of sentences on each line. Thousands of messages may share one long
system prompt, so a batch writes each list once, and its rows hold only the list's address and hash.
"""

import hashlib
import json
from dataclasses import fields
from operator import attrgetter
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow import parquet

from megaplato.text.message import ORDERING_FIELDS, Message

FILE_SHIFT = 40  # `row >> FILE_SHIFT` is the number of the row's file
BATCH_ROWS = 2**15
_BATCH_CHARACTERS = 2**23  # of text, or of knowledge

_TYPES = {  # the other fields are strings
    "role": pa.int16(),
    **dict.fromkeys(("target", "in_log", "is_from_messenger", "is_aside"), pa.bool_()),
    **dict.fromkeys(("order", "turn"), pa.float64()),
}
_NO_KNOWLEDGE = (None, None)


class Spool:
    """Writes a spool. No file is made unless a message is added."""

    def __init__(self, path: Path, *, is_loose: bool = False) -> None:
        """Only a spool of loose messages has the columns that order them."""
        left_out = ("knowledge",) if is_loose else ("knowledge", *ORDERING_FIELDS)
        names = [field.name for field in fields(Message) if field.name not in left_out]
        self._values_of = attrgetter(*names)
        self._schema = pa.schema(
            [
                ("row", pa.int64()),
                *((name, _TYPES.get(name, pa.string())) for name in names),
                ("knowledge", pa.string()),  # an address for `knowledge_at`, or null
                ("knowledge_hash", pa.uint64()),
            ]
        )
        self._path = path
        self._knowledge_path = path.with_suffix(".knowledge")
        self._knowledge_bytes = 0  # the size that file will have once this batch is written
        self._sink: Any = None
        self._writer: Any = None
        self._start_batch()

    def _start_batch(self) -> None:
        self._rows: list[tuple[Any, ...]] = []
        self._characters = 0
        self._known: dict[tuple[str, ...], tuple[str, int]] = {}  # each list's address and hash
        self._knowledge_lines = bytearray()

    def add(self, row: int, message: Message) -> None:
        knowledge = self._address_and_hash(message.knowledge) if message.knowledge else _NO_KNOWLEDGE
        self._rows.append((row, *self._values_of(message), *knowledge))
        self._characters += len(message.text)
        if (
            len(self._rows) == BATCH_ROWS
            or self._characters > _BATCH_CHARACTERS
            or len(self._knowledge_lines) > _BATCH_CHARACTERS
        ):
            self._write_batch()

    def _address_and_hash(self, sentences: tuple[str, ...]) -> tuple[str, int]:
        if sentences not in self._known:
            line = json.dumps(sentences, ensure_ascii=False).encode() + b"\n"
            address = f"{self._knowledge_path.name}:{self._knowledge_bytes}"
            self._known[sentences] = address, int.from_bytes(hashlib.blake2b(line, digest_size=8).digest())
            self._knowledge_lines += line
            self._knowledge_bytes += len(line)
        return self._known[sentences]

    def _write_batch(self) -> None:
        if self._writer is None:
            self._sink = self._path.open("wb")  # Arrow itself takes only names that are UTF-8
            self._writer = parquet.ParquetWriter(
                self._sink, self._schema, use_dictionary=["split", "forum"], write_statistics=["row"]
            )
        columns = zip(*self._rows, strict=True)
        arrays = [pa.array(values, type_) for values, type_ in zip(columns, self._schema.types, strict=True)]
        self._writer.write_table(pa.table(arrays, schema=self._schema))
        with self._knowledge_path.open("ab") as file:
            file.write(self._knowledge_lines)
        self._start_batch()

    def close(self) -> list[Path]:
        """Gives the spool's path in a list, which is empty if no message was added."""
        if self._rows:
            self._write_batch()
        if self._writer is None:
            return []
        self._writer.close()
        self._sink.close()
        return [self._path]


def knowledge_at(folder: Path, address: str) -> tuple[str, ...]:
    """The sentences at an address, from the folder of the spools."""
    name, _, offset = address.partition(":")
    with (folder / name).open("rb") as file:
        file.seek(int(offset))
        return tuple(json.loads(file.readline()))
