"""ChatGPT's export: a conversation in each record, whose `mapping` is a tree. A regenerated answer is a sibling."""

import re
from collections.abc import Iterator
from functools import partial
from typing import Any

from megaplato.ingest.containers.file import Record
from megaplato.ingest.containers.records import Records
from megaplato.ingest.formats.contract import DialogueFile
from megaplato.ingest.formats.dialogues import threads_of_dialogues, utterance
from megaplato.ingest.values import as_list, as_name, as_object
from megaplato.text.message import Message

_CITATION = re.compile("\u200b?【[^【】†]{1,40}†[^【】]{0,300}】\u200b?")
# Newer answers mark what the page shows specially with characters of private use. An entity has a name to keep.
_ENTITY = re.compile('\ue200entity\ue202\\["[^"]*", ?"([^"]*)"[^\ue200\ue201]*\ue201')
_WIDGET = re.compile(" ?\ue200[^\ue200\ue201]*\ue201|[\ue203-\ue206]")


def recognises(record: Record) -> bool:
    nodes = record.value["mapping"] if record.has("mapping") else None
    return isinstance(nodes, dict) and any(isinstance(node, dict) and "message" in node for node in nodes.values())


def read(file: DialogueFile, records: Records) -> Iterator[Message]:
    return threads_of_dialogues(file.each(records, partial(_parse, file)))


def _parse(file: DialogueFile, record: Record) -> list[Message]:
    conversation = as_object("each record", record.value)
    nodes = as_object("mapping", conversation.get("mapping"))
    children: dict[str | None, list[str]] = {}
    for id_, node in nodes.items():
        parent = as_name("parent", as_object("a node", node).get("parent"))
        children.setdefault(parent if parent in nodes else None, []).append(id_)
    messages = []
    # Nodes, each with its nearest ancestor that the user saw.
    waiting: list[tuple[str, str | None]] = [(id_, None) for id_ in reversed(children.pop(None, []))]
    while waiting:
        id_, parent = waiting.pop()
        if fields := nodes[id_].get("message"):
            role, text = _said(file, as_object("a message", fields), record.source)
            if text:
                message = utterance(text, record, role, target=file.chooses(conversation))
                message.id = id_
                message.parent = parent
                messages.append(message)
                parent = id_
            else:
                file.notes.add_routine("hidden turn(s), tool calls and their results are left out", record.source)
        waiting += [(child, parent) for child in reversed(children.pop(id_, []))]
    if children:
        raise ValueError("the parents in its mapping form a cycle")
    return messages


def _said(file: DialogueFile, fields: dict[str, Any], source: str) -> tuple[str | None, str]:
    """The role and the text, which is empty for whatever the page does not show as a turn."""
    role = as_name("role", as_object("author", fields.get("author")).get("role"))
    content = as_object("content", fields.get("content"))
    is_hidden = as_object("metadata", fields.get("metadata") or {}).get("is_visually_hidden_from_conversation")
    is_turn = role in ("user", "assistant") and fields.get("recipient") in (None, "all") and not is_hidden
    if not is_turn or content.get("content_type") not in ("text", "multimodal_text"):
        return role, ""
    parts = [{"text": part} if isinstance(part, str) else part for part in as_list("parts", content.get("parts") or [])]
    text = _ENTITY.sub(r"\1", file.text_of(parts, source))
    return role, _WIDGET.sub("", _CITATION.sub("", text)).strip()
