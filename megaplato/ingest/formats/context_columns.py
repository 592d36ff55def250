"""The table of DialoGPT's tutorials: `response`, `context`, and ever earlier turns in `context/0`, `context/1`..."""

from collections.abc import Iterator

from megaplato.ingest.containers.file import Record
from megaplato.ingest.containers.records import Records
from megaplato.ingest.formats import tables
from megaplato.ingest.formats.contract import DialogueFile
from megaplato.ingest.options import OF_PAIRS
from megaplato.text.message import Message

_EARLIER = tuple(f"context/{number}" for number in range(100))


def recognises(record: Record) -> bool:
    names = {name.lower() for name in record.value} if isinstance(record.value, dict) else set()
    return names >= {"response", "context", "context/0"}


def read(file: DialogueFile, records: Records) -> Iterator[Message]:
    return tables.read(file, Records(file, map(_with_history, records)), OF_PAIRS, {})


def _with_history(record: Record) -> Record:
    if not isinstance(record.value, dict):
        return record
    row = {name.lower(): cell for name, cell in record.value.items()}
    earlier = [row.pop(name) for name in _EARLIER if name in row]
    return record._replace(value=row | {"history": earlier[::-1]})
