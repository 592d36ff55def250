"""WeChat, as PyWxDump exports it and WeClone reads it. A long chat is several files."""

import re
from collections.abc import Iterator

from megaplato.ingest.containers.delimited import Dialect
from megaplato.ingest.containers.file import Record
from megaplato.ingest.containers.records import Records
from megaplato.ingest.formats.contract import DialogueFile
from megaplato.ingest.formats.messengers import logged, notice, placeholder
from megaplato.ingest.formats.times import Clock
from megaplato.ingest.values import as_cell_text, as_name, as_object, required_name
from megaplato.text.message import Message

DIALECT = Dialect(("type_name", "talker", "room_name", "msg", "CreateTime"))

_TEXT = "文本"
_QUOTING = ("引用回复", "带有引用的文本消息")
_QUOTE = re.compile(r"\n+\[引用\](?:\([^)]*\))?[^:\n]*:")  # its time and speaker, which the quoted text follows


def recognises(record: Record) -> bool:
    return record.has(*DIALECT.columns)


def read(file: DialogueFile, records: Records) -> Iterator[Message]:
    clock = Clock(file, (row.get("CreateTime") for row in records.rows), is_optional=False)
    latest: dict[int, str] = {}  # by the hash of a chat and a text, the id of the latest such message

    def parse(record: Record) -> list[Message]:
        row = as_object("each row", record.value)
        kind = as_cell_text("type_name", row.get("type_name"))
        if kind not in (_TEXT, *_QUOTING):
            return notice(file, record) if re.search("通知|通话|拍一拍", kind) else placeholder(file, record)
        text = as_cell_text("msg", row.get("msg"))
        quoted = None
        if kind in _QUOTING and (quote := _QUOTE.search(text)):
            text, quoted = text[: quote.start()], text[quote.end() :].strip()
        messages = logged(
            file,
            record,
            chat=f"wechat {required_name('room_name', row.get('room_name'))}",
            speaker=as_name("talker", row.get("talker")),
            text=text,
            seconds=clock.seconds(row.get("CreateTime")),
        )
        for message in messages:
            message.parent = latest.get(hash((message.thread, quoted)))
            latest[hash((message.thread, message.text))] = message.id
        return messages

    return file.messages(records, parse)
