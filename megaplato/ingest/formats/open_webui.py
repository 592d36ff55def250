"""Open WebUI's export: a conversation in each record, whose `chat.history.messages` is a tree."""

import html
import re
from collections.abc import Iterator
from functools import partial
from typing import Any

from megaplato.ingest.containers.dotted import values_at
from megaplato.ingest.containers.file import Record
from megaplato.ingest.containers.records import Records
from megaplato.ingest.formats import chats
from megaplato.ingest.formats.contract import DialogueFile
from megaplato.ingest.formats.dialogues import threads_of_dialogues
from megaplato.ingest.formats.rivals import mark_retries
from megaplato.ingest.formats.tools import offer_called_tools
from megaplato.ingest.values import as_cell_text, as_object, parsed
from megaplato.text.message import Message

_DETAILS = re.compile(r'(?s)<details (type="[^>]*)>\s*+(?:<summary>[^<]*</summary>)?((?:(?!<details ).)*?)</details>')
_LOST_RESULT = {"type": "tool_result", "content": [{"type": "document"}]}


def recognises(record: Record) -> bool:
    return record.has("chat") and bool(values_at(record.value, "chat.history.messages"))


def read(file: DialogueFile, records: Records) -> Iterator[Message]:
    return threads_of_dialogues(file.each(records, partial(_parse, file)))


def _parse(file: DialogueFile, record: Record) -> list[Message]:
    chat = as_object("chat", as_object("each record", record.value).get("chat"))
    history = as_object("history", chat.get("history"))
    turns = [
        {key: said.get(key) for key in ("parentId", "role")}
        | {"id": id_, "content": [*_blocks(said)], "thumb": next(iter(values_at(said, "annotation.rating")), None)}
        for id_, said in as_object("messages", history.get("messages")).items()
        if as_object("a message", said).get("role")
    ]
    turns.sort(key=lambda turn: turn["id"] == history.get("currentId"))  # the branch that was last shown is kept
    system = next(iter(values_at(chat, "params.system")), None)
    messages = chats.parse(file, record._replace(value=record.value | {"messages": turns, "system": system}))
    mark_retries(messages, reversed(messages))
    return offer_called_tools(messages)


def _blocks(said: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yields a message's thoughts, calls, results and texts as Anthropic's blocks."""
    if said.get("sources"):  # the answer rests on documents that the model was shown apart from the chat
        yield _LOST_RESULT
    *parts, last = _DETAILS.split(as_cell_text("content", said.get("content")))
    for text, attributes, body in zip(parts[::3], parts[1::3], parts[2::3], strict=True):
        fields = {key: html.unescape(value) for key, value in re.findall(r'(\w+)="([^"]*)"', attributes)}
        yield from [{"type": "text", "text": text}] if text.strip() else []
        if fields.get("type") == "reasoning":
            yield {"type": "thinking", "thinking": html.unescape(re.sub(r"(?m)^> ?", "", body))}
        elif "result" in fields:
            yield {"type": "tool_use"} | {key: fields.get(key) for key in ("id", "name", "arguments")}
            yield {"type": "tool_result", "tool_use_id": fields.get("id"), "content": parsed(fields["result"])}
        else:
            yield _LOST_RESULT
    yield {"type": "text", "text": last}
