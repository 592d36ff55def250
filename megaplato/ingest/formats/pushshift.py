"""Pushshift's Reddit dumps: a comment or a submission in each record. A submission is the root of its thread.

Ids keep Reddit's prefixes, t1_ and t3_, since a comment and a submission may have the same number.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

from megaplato.ingest.containers.file import Record
from megaplato.ingest.containers.records import Records
from megaplato.ingest.formats.contract import DialogueFile
from megaplato.ingest.formats.times import seconds
from megaplato.ingest.values import as_cell_text, as_name, as_object, as_text, number_of, required_name
from megaplato.text.message import Message

DELETED = ("[deleted]", "[removed]")  # what Reddit leaves in place of a text or an author
_COMMENT = "t1_"
_SUBMISSION = "t3_"


def recognises(record: Record) -> bool:
    is_comment = record.has("id", "body", "parent_id", "link_id")
    is_submission = record.has("id", "title", "selftext") or record.has("id", "title", "subreddit")
    return is_comment or is_submission


def read(file: DialogueFile, records: Records) -> Iterator[Message]:
    return file.messages(records, partial(_parse, file))


def _parse(file: DialogueFile, record: Record) -> list[Message]:
    fields = as_object("each record", record.value)
    number = required_name("id", fields.get("id"))
    if "title" in fields and "body" not in fields:
        thread = id_ = _prefixed(_SUBMISSION, number)
        parent = None
        body = as_cell_text("selftext", fields.get("selftext"))
        text = as_text("title", fields["title"])
        if body and body not in DELETED:
            text += f"\n{body}"
    else:
        thread = _prefixed(_SUBMISSION, required_name("link_id", fields.get("link_id")))
        id_ = _prefixed(_COMMENT, number)
        parent = as_name("parent_id", fields.get("parent_id")) or thread
        if not parent.startswith((_COMMENT, _SUBMISSION)):
            parent = thread if _SUBMISSION + parent == thread else _COMMENT + parent
        text = as_text("body", fields.get("body"))
    score, time = votes(fields.get("score"), fields.get("created_utc")) if parent else (None, None)
    return [
        Message(
            thread=thread,
            id=id_,
            parent=parent,
            speaker=as_name("author", fields.get("author")),
            text=unescaped(text),
            target=file.chooses(fields),
            forum=as_name("subreddit", fields.get("subreddit")),
            split=record.split,
            score=score,
            time=time,
            source=record.source,
        )
    ]


def votes(score: Any, time: Any) -> tuple[float | None, float | None]:
    """Returns a comment's score and its time, or neither, since votes cannot be compared without their times."""
    found = number_of(score), seconds(time) or number_of(time)
    return (None, None) if None in found else found


def _prefixed(prefix: str, id_: str) -> str:
    return id_ if id_.startswith(prefix) else prefix + id_


def unescaped(text: str) -> str:
    """Undoes Reddit's HTML escapes, of which there are only these three."""
    return text.replace("\r\n", "\n").replace("&gt;", ">").replace("&lt;", "<").replace("&amp;", "&").strip()
