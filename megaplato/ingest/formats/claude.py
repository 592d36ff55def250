"""Claude's export: a conversation in each record, whose `chat_messages` may be in any order.

Newer exports name each message's parent, and older ones have only times. The latest of retried answers is kept.
"""

from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any

from megaplato.ingest.containers.file import Record
from megaplato.ingest.containers.records import Records
from megaplato.ingest.formats import chats
from megaplato.ingest.formats.contract import DialogueFile
from megaplato.ingest.formats.dialogues import threads_of_dialogues
from megaplato.ingest.formats.rivals import mark_retries
from megaplato.ingest.formats.times import seconds
from megaplato.ingest.formats.tools import offer_called_tools
from megaplato.ingest.formats.turn_order import Turn
from megaplato.ingest.values import as_list, as_object, shown
from megaplato.text.message import Message

_PARENT = "parent_message_uuid"


def recognises(record: Record) -> bool:
    turns = record.value["chat_messages"] if record.has("chat_messages") else None
    first = turns[0] if isinstance(turns, list) and turns else None
    return isinstance(first, dict) and first.keys() >= {"uuid", "sender", "created_at"}


def read(file: DialogueFile, records: Records) -> Iterator[Message]:
    return threads_of_dialogues(file.each(records, partial(_parse, file)), file.reading.merge_turns)


def _parse(file: DialogueFile, record: Record) -> list[Message]:
    conversation = as_object("each record", record.value)
    listed = [as_object("a message", each) for each in as_list("chat_messages", conversation.get("chat_messages"))]
    if not listed:
        file.notes.add_routine("conversation(s) are empty", record.source)
        return []
    turns: list[Turn] = []
    for said in _by_time(listed):
        # Where there are blocks, the flat text also has the model's thinking and placeholders.
        text = said.get("content") or said.get("text")
        turn = {key: value for key, value in said.items() if key not in ("content", "created_at", "updated_at")}
        turns.append(
            turn | {"role": said.get("sender"), "text": text, _PARENT: said.get(_PARENT) or _parent(said, turns)}
        )
    messages = chats.parse(file, record._replace(value=conversation | {"chat_messages": turns}))
    mark_retries(messages, reversed(messages))
    return offer_called_tools(messages)


def _by_time(messages: list[Turn]) -> list[Turn]:
    """Sorts the messages by time. An answer may have the very time of its question, and then comes after it."""
    seen: Counter[tuple[float, bool]] = Counter()

    def place(said: Turn) -> tuple[float, int, bool]:
        if (time := seconds(said.get("created_at"))) is None:
            raise ValueError(f"created_at must be a time, not {shown(said.get('created_at'))}")
        is_answer = said.get("sender") == "assistant"
        seen[time, is_answer] += 1
        return time, seen[time, is_answer], is_answer

    return sorted(messages, key=place)


def _parent(said: Turn, earlier: list[Turn]) -> Any:
    """Returns the id of the message before. An answer that follows another is a retry, and shares its parent."""
    if not earlier:
        return None
    is_retry = said.get("sender") == earlier[-1].get("sender") == "assistant"
    return earlier[-1].get(_PARENT if is_retry else "uuid")
