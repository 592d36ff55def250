"""OpenAssistant's exports."""

from typing import Any

from megaplato.ingest.containers.file import InputFile, Record
from megaplato.ingest.values import as_list, as_name, as_object, as_text, required_name
from megaplato.text.message import Message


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
