"""ConvoKit's corpora."""

from typing import Any

from megaplato.ingest.containers.file import InputFile, Record
from megaplato.ingest.formats.pushshift import unescaped
from megaplato.ingest.values import as_cell_text, as_name, as_object, required_name
from megaplato.text.message import Message


def is_convokit(fields: dict[str, Any]) -> bool:
    has_parent = "reply-to" in fields or fields.keys() >= {"reply_to", "meta"}
    return has_parent and fields.keys() >= {"id", "text"} and bool(fields.keys() & {"conversation_id", "root"})


def convokit(file: InputFile, record: Record) -> list[Message]:
    fields = as_object("each record", record.value)
    meta = fields["meta"] if isinstance(fields.get("meta"), dict) else {}
    text, forum = as_cell_text("text", fields.get("text")), as_name("subreddit", meta.get("subreddit"))
    return [
        Message(
            thread=required_name("conversation_id", fields.get("conversation_id", fields.get("root"))),
            id=required_name("id", fields.get("id")),
            parent=as_name("reply-to", fields.get("reply-to", fields.get("reply_to"))),
            speaker=as_name("speaker", fields.get("speaker", fields.get("user"))),
            text=unescaped(text) if forum else text,
            target=file.chooses(meta | fields),
            forum=forum,
            split=record.split,
            source=record.source,
        )
    ]
