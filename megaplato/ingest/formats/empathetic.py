"""EmpatheticDialogues: a table of messages, whose `context` is the name of an emotion. It spells commas as _comma_."""

from collections.abc import Iterator

from megaplato.ingest.containers.delimited import Dialect
from megaplato.ingest.containers.file import Record
from megaplato.ingest.containers.records import Records
from megaplato.ingest.formats import tables
from megaplato.ingest.formats.contract import DialogueFile
from megaplato.text.message import Message

_COLUMNS = {"text": "utterance", "speaker": "speaker_idx", "thread": "conv_id", "turn": "utterance_idx"}
_NOTES = ("context", "prompt")

DIALECT = Dialect((*_COLUMNS.values(), *_NOTES), may_be_raw=True, has_spare_cells=True)


def recognises(record: Record) -> bool:
    return record.has(*DIALECT.columns)


def read(file: DialogueFile, records: Records) -> Iterator[Message]:
    for message in file.messages(records, tables.parser(file, _COLUMNS, records)):
        message.text = message.text.replace("_comma_", ",")
        yield message
