"""EmpatheticDialogues: a table of messages, whose `context` is the name of an emotion. It spells commas as _comma_."""

from collections.abc import Iterator

from megaplato.ingest.containers.delimited import Dialect
from megaplato.ingest.containers.dotted import values_at
from megaplato.ingest.containers.file import Record
from megaplato.ingest.containers.records import Records
from megaplato.ingest.formats import tables
from megaplato.ingest.formats.columns import find_columns
from megaplato.ingest.formats.contract import DialogueFile
from megaplato.text.message import Message

_COLUMNS = {"text": "utterance", "speaker": "speaker_idx", "thread": "conv_id", "turn": "utterance_idx"}


def recognises(record: Record) -> bool:
    return all(values_at(record.value, name) for name in (*_COLUMNS.values(), "context", "prompt"))


def dialect(header: Record) -> Dialect:
    return Dialect(may_be_raw=True, has_spare_cells=True)


def read(file: DialogueFile, records: Records) -> Iterator[Message]:
    columns = find_columns(records.names, tuple(_COLUMNS), _COLUMNS, file.name)
    for message in file.messages(records, tables.parser(file, columns, records)):
        message.text = message.text.replace("_comma_", ",")
        yield message
