"""WeChat, as WeChatMsg exports it to CSV or a workbook."""

import re
from collections.abc import Iterator

from megaplato.ingest.containers.delimited import Dialect
from megaplato.ingest.containers.file import Record
from megaplato.ingest.containers.records import Records
from megaplato.ingest.formats.contract import DialogueFile
from megaplato.ingest.formats.messengers import fingerprint, logged, notice, placeholder
from megaplato.ingest.formats.times import Clock
from megaplato.ingest.values import as_cell_text, as_number, as_object, same_value
from megaplato.text.message import Message

_NEEDED = ("Type", "IsSender", "CreateTime", "StrContent")
_NAMES = ("Remark", "NickName", "Sender")

DIALECT = Dialect((*_NEEDED, *_NAMES, "TalkerId"), has_spare_cells=True)  # 0.2.6 writes one more cell than it names

_TEXT = 1
_NOTICES = (50, 10000, 10002)
_IN_GROUP = re.compile(r"(wxid_\w+):\n(.*)", re.DOTALL)


def recognises(record: Record) -> bool:
    return record.has(*_NEEDED)


def read(file: DialogueFile, records: Records) -> Iterator[Message]:
    export = fingerprint(records.rows)
    clock = Clock(file, (row.get("CreateTime") for row in records.rows), is_optional=False)

    def parse(record: Record) -> list[Message]:
        row = as_object("each row", record.value)
        kind = as_number("Type", row.get("Type"))
        if kind != _TEXT:
            return notice(file, record) if kind in _NOTICES else placeholder(file, record)
        text = as_cell_text("StrContent", row.get("StrContent"))
        # Some versions name the other person in every row, so only IsSender tells the two apart.
        if same_value(row.get("IsSender"), "1"):
            speaker = "me"
        elif in_group := _IN_GROUP.fullmatch(text):
            speaker, text = in_group.groups()
        else:
            names = [row[column] for column in _NAMES if row.get(column)]
            speaker = as_cell_text("the name", names[0]) if names else "them"
        chat = f"wechat {export} {as_number('TalkerId', row.get('TalkerId') or 0):.0f}"
        seconds = clock.seconds(row.get("CreateTime"))
        return logged(file, record, chat=chat, speaker=speaker, text=text, seconds=seconds)

    return file.messages(records, parse)
