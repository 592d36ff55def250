"""megaplato's own format: JSON Lines, a message a line."""

import logging
from collections.abc import Iterator
from typing import Any

from megaplato.ingest.containers.file import Record
from megaplato.ingest.containers.records import Records
from megaplato.ingest.formats.contract import DialogueFile
from megaplato.ingest.formats.times import seconds
from megaplato.ingest.formats.tools import as_calls, as_tools, without_nulls
from megaplato.ingest.values import (
    as_flag,
    as_list,
    as_name,
    as_object,
    as_optional_flag,
    as_optional_number,
    as_role,
    as_split,
    as_text,
    required_name,
)
from megaplato.text.message import NO_EXTRAS, RATINGS, Extras, Message, ToolCall

log = logging.getLogger(__name__)

_KEYS = {"thread", "id", "parent", "text"}
_OPTIONAL = {"speaker", "knowledge", "target", "role", "forum", "split", "log", "burst"}
_OF_ASSISTANTS = {"reasoning", "tool_calls", "result_of", "tools"}
_OF_RATINGS = {*RATINGS, "rejected"}


def recognises(record: Record) -> bool:
    """Returns whether it has these keys. A CSV file with them goes to the table reader, which knows spreadsheets."""
    return record.is_typed and record.has(*_KEYS)


def read(file: DialogueFile, records: Records) -> Iterator[Message]:
    known = _KEYS | _OPTIONAL | _OF_ASSISTANTS | _OF_RATINGS | set(filter(file.is_target_column, records.names))

    def parse(record: Record) -> list[Message]:
        fields = as_object("each record", record.value)
        if unknown := fields.keys() - known:
            log.warning("%s: ignoring the key %s, here and below.", record.source, ", ".join(sorted(unknown)))
            known.update(unknown)
        knowledge = [] if fields.get("knowledge") is None else as_list("knowledge", fields["knowledge"])
        extras = NO_EXTRAS
        tools: tuple[str, ...] = ()
        if not _OF_ASSISTANTS.isdisjoint(fields):
            filled = without_nulls(fields) if file.is_parquet else fields
            extras, tools = _extras(filled), as_tools(filled.get("tools"))
        message = Message(
            thread=required_name("thread", fields.get("thread")),
            id=required_name("id", fields.get("id")),
            parent=as_name("parent", fields.get("parent")),
            speaker=as_name("speaker", fields.get("speaker")),
            text=as_text("text", fields.get("text")),
            knowledge=tuple(as_text("knowledge", sentence) for sentence in knowledge),
            target=file.chooses(fields) and as_flag("target", fields.get("target")) and not extras.result_of,
            role=as_role("role", fields.get("role")),
            forum=as_name("forum", fields.get("forum")),
            split=as_split("split", fields.get("split")) or record.split,
            in_log=fields.get("log") is True,
            is_burst=fields.get("burst") is True,
            extras=extras,
            tools=tools,
            source=record.source,
        )
        if not _OF_RATINGS.isdisjoint(fields):
            _rate(message, fields)
        return [message]

    return file.messages(records, parse)


def _rate(message: Message, fields: dict[str, Any]) -> None:
    message.rank = as_optional_number("rank", fields.get("rank"))
    message.score = as_optional_number("score", fields.get("score"))
    message.thumb = as_optional_flag("thumb", fields.get("thumb"))
    message.rejected = bool(as_optional_flag("rejected", fields.get("rejected")))
    if message.score is not None:
        message.time = seconds(fields.get("time")) or as_optional_number("time", fields.get("time"))


def _extras(fields: dict[str, Any]) -> Extras:
    result_of = None
    if fields.get("result_of") is not None:
        call = as_object("result_of", fields["result_of"])
        result_of = ToolCall(required_name("the name in result_of", call.get("name")), id=as_name("id", call.get("id")))
    reasoning = as_text("reasoning", fields.get("reasoning") or "")
    extras = Extras(reasoning, as_calls(fields.get("tool_calls") or []), result_of)
    if result_of and (reasoning or extras.calls):
        raise ValueError("a tool's result, which has result_of, can have neither reasoning nor tool_calls")
    return NO_EXTRAS if extras == NO_EXTRAS else extras
