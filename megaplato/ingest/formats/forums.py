"""Reply trees: Pushshift's Reddit dumps, ConvoKit's corpora and OpenAssistant's exports."""

from typing import Any

from megaplato.ingest.containers.file import InputFile, Record
from megaplato.ingest.values import as_cell_text, as_list, as_name, as_object, as_text, required_name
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
    text, target = _unescaped(text), file.chooses(fields)
    return [Message(thread, id_, parent, speaker, text, (), target, None, forum, record.split, source=record.source)]


def _prefixed(prefix: str, id_: str) -> str:
    return id_ if id_.startswith(prefix) else prefix + id_


def _unescaped(text: str) -> str:
    """Reddit escapes these three, and no others."""
    return text.replace("\r\n", "\n").replace("&gt;", ">").replace("&lt;", "<").replace("&amp;", "&").strip()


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
            text=_unescaped(text) if forum else text,
            target=file.chooses(meta | fields),
            forum=forum,
            split=record.split,
            source=record.source,
        )
    ]


def is_oasst(fields: dict[str, Any]) -> bool:
    return isinstance(fields.get("prompt"), dict) and "message_id" in fields["prompt"]


def oasst(file: InputFile, record: Record) -> list[Message]:
    tree = as_object("each record", record.value)
    root = as_object("prompt", tree.get("prompt"))
    thread = required_name("message_tree_id", tree.get("message_tree_id", root.get("message_id")))
    messages: list[Message] = []
    waiting: list[tuple[Any, str | None]] = [(root, None)]
    while waiting:
        fields, parent = waiting.pop()
        id_ = required_name("message_id", as_object("a reply", fields).get("message_id"))
        speaker, text = as_name("role", fields.get("role")), as_text("text", fields.get("text"))
        target = file.chooses(tree | fields) and not fields.get("deleted")  # by a moderator
        messages.append(
            Message(thread, id_, parent, speaker, text, (), target, split=record.split, source=record.source)
        )
        waiting += [(reply, id_) for reply in reversed(as_list("replies", fields.get("replies") or []))]
    return messages
