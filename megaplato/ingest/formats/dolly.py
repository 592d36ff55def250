"""Dolly: pairs of an `instruction` and a `response`, whose `context` is a text to answer from."""

from collections.abc import Iterator

from megaplato.ingest.containers.delimited import Dialect
from megaplato.ingest.containers.file import Record
from megaplato.ingest.containers.records import Records
from megaplato.ingest.formats import tables
from megaplato.ingest.formats.columns import OF_PAIRS
from megaplato.ingest.formats.contract import DialogueFile
from megaplato.text.message import Message

_COLUMNS = {"context": "instruction", "knowledge": "context", "response": "response"}

DIALECT = Dialect(tuple(_COLUMNS.values()))


def recognises(record: Record) -> bool:
    return record.has(*_COLUMNS.values())


def read(file: DialogueFile, records: Records) -> Iterator[Message]:
    return tables.read(file, records, OF_PAIRS, _COLUMNS)
