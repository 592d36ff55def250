"""Pushshift's Reddit dumps."""

from typing import Any

from megaplato.ingest.containers.file import InputFile, Record
from megaplato.ingest.values import as_cell_text, as_name, as_object, as_text, required_name
from megaplato.text.message import Message

DELETED = ("[deleted]", "[removed]")


def is_pushshift(fields: dict[str, Any]) -> bool:
    return fields.keys() >= {"id", "body", "parent_id", "link_id"} or (
        fields.keys() >= {"id", "title"} and bool(fields.keys() & {"selftext", "subreddit"})
    )


def pushshift(file: InputFile, record: Record) -> list[Message]:
    """Ids keep Reddit's prefixes, since a comment and a submission may have the same number."""
    fields = as_object("each record", record.value)
    id_ = required_name("id", fields.get("id"))
    if "title" in fields and "body" not in fields:
        thread = id_ = _prefixed("t3_", id_)
        parent, body = None, as_cell_text("selftext", fields.get("selftext"))
        text = as_text("title", fields["title"]) + ("" if body in ("", *DELETED) else f"\n{body}")
    else:
        thread, id_ = _prefixed("t3_", required_name("link_id", fields.get("link_id"))), _prefixed("t1_", id_)
        parent = as_name("parent_id", fields.get("parent_id")) or thread
        if not parent.startswith(("t1_", "t3_")):
            parent = thread if f"t3_{parent}" == thread else f"t1_{parent}"
        text = as_text("body", fields.get("body"))
    speaker, forum = as_name("author", fields.get("author")), as_name("subreddit", fields.get("subreddit"))
    text, target = unescaped(text), file.chooses(fields)
    return [Message(thread, id_, parent, speaker, text, (), target, None, forum, record.split, source=record.source)]


def _prefixed(prefix: str, id_: str) -> str:
    return id_ if id_.startswith(prefix) else prefix + id_


def unescaped(text: str) -> str:
    """Reddit escapes these three, and no others."""
    return text.replace("\r\n", "\n").replace("&gt;", ">").replace("&lt;", "<").replace("&amp;", "&").strip()
