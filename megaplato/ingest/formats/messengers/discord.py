"""DiscordChatExporter's JSON and CSV, each of one channel."""

import re
from collections.abc import Iterator
from typing import Any

from megaplato.ingest.containers.delimited import Dialect
from megaplato.ingest.containers.file import Record
from megaplato.ingest.containers.records import Records
from megaplato.ingest.formats.contract import DialogueFile
from megaplato.ingest.formats.messengers import fingerprint, logged, notice
from megaplato.ingest.formats.times import Clock
from megaplato.ingest.values import as_cell_text, as_name, as_object, as_speaker, plain, required_name
from megaplato.text.message import Message

DIALECT = Dialect(("AuthorID", "Author", "Date", "Content", "Attachments"))

_BY_PEOPLE = ("default", "reply", "0", "19")  # older exports have the types' numbers
# The CSV has no types, so only the exporter's wording shows a notice.
_NOTICE = re.compile(
    r"(?:Added|Removed) a recipient\.|Added .+ to the group\.|Removed .+ from the group\.|Left the group\."
    r"|Started a call that lasted [\d,.]+ minutes\.|Changed the channel (?:name: .+|name\.|icon\.)"
    r"|Pinned a message\.|Started a thread\.|Joined the server\."
)


def recognises(record: Record) -> bool:
    has_author = record.has("author") and isinstance(record.value["author"], dict)
    is_json = has_author and record.has("id", "type", "timestamp", "content") and _is_discords(record)
    return is_json or record.has(*DIALECT.columns)


def _is_discords(record: Record) -> bool:
    """Other tools have such keys too, but other types, which would all pass for notices."""
    return plain(str(record.value["type"])) in _BY_PEOPLE or "isPinned" in record.value


def read(file: DialogueFile, records: Records) -> Iterator[Message]:
    clock = Clock(file, (row.get("timestamp", row.get("Date")) for row in records.rows), is_optional=False)
    unnamed = fingerprint(records.rows)

    def parse(record: Record) -> list[Message]:
        fields = as_object("each message", record.value)
        is_csv = "Content" in fields
        text = as_cell_text("the content", fields.get("Content" if is_csv else "content"))
        is_notice = bool(_NOTICE.fullmatch(text)) if is_csv else plain(str(fields.get("type"))) not in _BY_PEOPLE
        if is_notice:
            return notice(file, record)
        messages = logged(
            file,
            record,
            chat=f"discord {_inner(record.outer or {}, 'channel', 'id') or unnamed}",
            id_=None if is_csv else required_name("id", fields.get("id")),
            speaker=as_speaker(fields.get("Author" if is_csv else "author")),
            text=text,
            seconds=clock.seconds(fields.get("Date" if is_csv else "timestamp")),
        )
        for message in messages:
            message.parent = _inner(fields, "reference", "messageId")
        return messages

    return file.messages(records, parse)


def _inner(fields: dict[str, Any], outer: str, key: str) -> str | None:
    return as_name(key, as_object(outer, fields.get(outer) or {}).get(key))
