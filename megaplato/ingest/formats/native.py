"""megaplato's own format: JSON Lines, a message a line."""

import logging
from collections.abc import Iterator

from megaplato.ingest.containers.file import Record
from megaplato.ingest.containers.records import Records
from megaplato.ingest.formats.contract import DialogueFile
from megaplato.ingest.values import (
    as_flag,
    as_list,
    as_name,
    as_object,
    as_role,
    as_split,
    as_text,
    required_name,
)
from megaplato.text.message import Message

log = logging.getLogger(__name__)

_KEYS = {"thread", "id", "parent", "text"}
_OPTIONAL = {"speaker", "knowledge", "target", "role", "forum", "split", "log"}


def recognises(record: Record) -> bool:
    """A CSV file with these columns is a table, whose reader knows what spreadsheets do to cells."""
    return record.is_typed and record.has(*_KEYS)


def read(file: DialogueFile, records: Records) -> Iterator[Message]:
    known = _KEYS | _OPTIONAL | set(filter(file.is_target_column, records.names))

    def parse(record: Record) -> list[Message]:
        fields = as_object("each record", record.value)
        if unknown := fields.keys() - known:
            log.warning("%s: ignoring the key %s, here and below.", record.source, ", ".join(sorted(unknown)))
            known.update(unknown)
        knowledge = [] if fields.get("knowledge") is None else as_list("knowledge", fields["knowledge"])
        return [
            Message(
                thread=required_name("thread", fields.get("thread")),
                id=required_name("id", fields.get("id")),
                parent=as_name("parent", fields.get("parent")),
                speaker=as_name("speaker", fields.get("speaker")),
                text=as_text("text", fields.get("text")),
                knowledge=tuple(as_text("knowledge", sentence) for sentence in knowledge),
                target=file.chooses(fields) and as_flag("target", fields.get("target")),
                role=as_role("role", fields.get("role")),
                forum=as_name("forum", fields.get("forum")),
                split=as_split("split", fields.get("split")) or record.split,
                in_log=fields.get("log") is True,
                source=record.source,
            )
        ]

    return file.messages(records, parse)
