"""iMessage and SMS, as iMazing exports them to CSV or a workbook. One file may hold many chats."""

from collections.abc import Iterator

from megaplato.ingest.containers.delimited import Dialect
from megaplato.ingest.containers.file import Record
from megaplato.ingest.containers.records import Records
from megaplato.ingest.formats.contract import DialogueFile
from megaplato.ingest.formats.messengers import logged, notice
from megaplato.ingest.formats.times import Clock
from megaplato.ingest.values import as_cell_text, as_name, as_object, plain, required_name
from megaplato.text.message import Message

_NEEDED = ("Chat Session", "Message Date", "Type", "Text")

DIALECT = Dialect((*_NEEDED, "Sender Name", "Sender ID"))


def recognises(record: Record) -> bool:
    return record.has(*_NEEDED)


def read(file: DialogueFile, records: Records) -> Iterator[Message]:
    clock = Clock(file, (row.get("Message Date") for row in records.rows), is_optional=False)

    def parse(record: Record) -> list[Message]:
        row = as_object("each row", record.value)
        kind = plain(as_cell_text("Type", row.get("Type")))
        if kind not in ("incoming", "outgoing"):
            return notice(file, record)
        chat = required_name("Chat Session", row.get("Chat Session"))
        sender = as_name("the sender", row.get("Sender Name") or row.get("Sender ID")) or chat
        return logged(
            file,
            record,
            chat=f"imazing {chat}",
            speaker="me" if kind == "outgoing" else sender,
            text=as_cell_text("Text", row.get("Text")),
            seconds=clock.seconds(row.get("Message Date")),
        )

    return file.messages(records, parse)
