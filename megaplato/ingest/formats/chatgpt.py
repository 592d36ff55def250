"""ChatGPT's export: a conversation in each record, whose `mapping` is a tree. A regenerated answer is a rival."""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from megaplato.ingest.containers.file import Record
from megaplato.ingest.containers.records import Records
from megaplato.ingest.formats.contract import DialogueFile
from megaplato.ingest.formats.dialogues import threads_of_dialogues, utterance
from megaplato.ingest.formats.rivals import mark_retries
from megaplato.ingest.formats.tool_results import LOST_RESULT, with_results_matched
from megaplato.ingest.formats.tools import MalformedCallError, as_calls, json_text, offer_called_tools
from megaplato.ingest.values import as_cell_text, as_list, as_name, as_object, number_of
from megaplato.text.message import NO_EXTRAS, Extras, Message, ToolCall

_CITATION = re.compile("\u200b?【[^【】†]{1,40}†[^【】]{0,300}】\u200b?")
# Newer answers mark what the page shows specially with characters of private use. An entity has a name to keep.
_ENTITY = re.compile('\ue200entity\ue202\\["[^"]*", ?"([^"]*)"[^\ue200\ue201]*\ue201')
_WIDGET = re.compile(" ?\ue200[^\ue200\ue201]*\ue201|[\ue203-\ue206]")
_THINKER = "a8km123"  # the tool as which o1's thoughts are stored


class _Branch(NamedTuple):
    """The state of a branch of the conversation, as it is above one node."""

    parent: str | None = None  # the nearest ancestor that is a message
    announcement: Message | None = None  # that ancestor, if it is an assistant's text that a call can join
    reasoning: str = ""  # the thoughts since then
    has_result: bool = False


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
    times: dict[str | None, float] = {}  # when each message was written. The current one counts as the latest
    waiting = [(id_, _Branch()) for id_ in reversed(children.pop(None, []))]
    while waiting:
        id_, path = waiting.pop()
        if fields := nodes[id_].get("message"):
            role, text, extras = _said(file, as_object("a message", fields), path.has_result, record.source)
            extras = extras._replace(reasoning="\n\n".join(filter(None, (path.reasoning, extras.reasoning))))
            if extras.calls and path.announcement and not extras.reasoning:
                path.announcement.extras = path.announcement.extras._replace(calls=extras.calls)
                path = path._replace(announcement=None)
            elif text or extras.calls or extras.result_of:
                message = utterance(text, record, role, target=file.chooses(conversation) and not extras.result_of)
                message.id, message.parent, message.text = id_, path.parent, text
                message.extras = extras if role == "assistant" else extras._replace(reasoning="")
                messages.append(message)
                times[id_] = number_of(fields.get("create_time")) or 0
                announcement = message if role == "assistant" and not (extras.calls or extras.result_of) else None
                path = _Branch(id_, announcement, has_result=path.has_result or bool(extras.result_of))
            elif extras.reasoning != path.reasoning:
                path = path._replace(reasoning=extras.reasoning)
            else:
                file.notes.add_routine("hidden turn(s) are left out", record.source)
        if id_ == conversation.get("current_node"):
            times[path.parent] = math.inf
        below = children.pop(id_, [])
        waiting += [(child, path if len(below) == 1 else path._replace(announcement=None)) for child in reversed(below)]
    if children:
        raise ValueError("the parents in its mapping form a cycle")
    mark_retries(messages, sorted(messages, key=lambda message: times[message.id])[::-1])
    return offer_called_tools(with_results_matched(file, messages))


def _said(file: DialogueFile, fields: dict[str, Any], has_result: bool, source: str) -> tuple[str | None, str, Extras]:
    """Returns the role, the text and the extras. Both are empty for whatever the page hides, other than tools."""
    author = as_object("author", fields.get("author"))
    role, name = as_name("role", author.get("role")), as_name("name", author.get("name"))
    content = as_object("content", fields.get("content"))
    parts = as_list("parts", content.get("parts") or [content.get("text") or content.get("result") or ""])
    if content.get("content_type") == "thoughts":
        thoughts = (as_object("a thought", each) for each in as_list("thoughts", content.get("thoughts") or []))
        return (
            role,
            "",
            Extras("\n\n".join(as_cell_text("a thought", each.get("content")) for each in thoughts).strip()),
        )
    recipient = as_name("recipient", fields.get("recipient"))
    if role == "tool" or (role == "assistant" and recipient not in (None, "all")):
        text = "\n".join(part for part in parts if isinstance(part, str))
        if role == "assistant":
            return role, "", Extras(calls=(_call(recipient or "", text),))
        if name == _THINKER:
            return role, "", Extras(text.strip())
        is_whole = text.strip() and all(isinstance(part, str) for part in parts)
        return role, text, Extras(result_of=ToolCall(name or "")) if is_whole else LOST_RESULT
    is_hidden = as_object("metadata", fields.get("metadata") or {}).get("is_visually_hidden_from_conversation")
    if role not in ("user", "assistant") or is_hidden or content.get("content_type") not in ("text", "multimodal_text"):
        return role, "", NO_EXTRAS
    text = file.text_of([{"text": part} if isinstance(part, str) else part for part in parts], source)
    if role == "assistant" and not has_result and ("\ue200cite" in text or _CITATION.search(text)):
        return "tool", "", LOST_RESULT  # it cites a search that the export lacks
    return role, file.trimmed(_WIDGET.sub("", _CITATION.sub("", _ENTITY.sub(r"\1", text)))), NO_EXTRAS


def _call(name: str, text: str) -> ToolCall:
    """Returns a call of the tool. Some tools are sent JSON, and others code, which becomes their `input`."""
    with suppress(MalformedCallError):
        return as_calls({"name": name, "arguments": text})[0]
    return ToolCall(name, json_text({"input": text}))
