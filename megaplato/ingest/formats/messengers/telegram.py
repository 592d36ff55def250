"""Telegram Desktop's JSON export, of one chat or of a whole account. A record is a message, and `outer` is its chat."""

import re
from collections.abc import Iterator
from datetime import UTC, datetime
from itertools import count
from typing import Any

from megaplato.ingest.containers.file import Record
from megaplato.ingest.containers.json_records import EACH_ITEM, Place
from megaplato.ingest.containers.records import Records
from megaplato.ingest.formats.contract import DialogueFile
from megaplato.ingest.formats.messengers import logged, notice
from megaplato.ingest.values import as_name, as_number, as_object, as_text, fingerprint, first_of, required_name
from megaplato.text.message import Message

_DATE = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d")
_MONOLOGUES = ("saved_messages", "public_channel", "private_channel")  # types of chat
_LOGIN_CODES = 777000  # the id of the chat in which Telegram sends them
_CHATS = ("chats", "left_chats")
ACCOUNT_PLACES: list[Place] = [(key, "list", EACH_ITEM, "messages", EACH_ITEM) for key in _CHATS]


def is_account(outline: dict[str, Any]) -> bool:
    """Returns whether it is a whole account's export, whose contacts may fill the outline before its chats begin."""
    has_chats = any(isinstance(outline.get(key), dict) and "list" in outline[key] for key in _CHATS)
    return has_chats or outline.keys() >= {"about", "personal_information", "contacts"}


def recognises(record: Record) -> bool:
    if not (record.is_typed and record.has("id", "type", "text") and record.value["type"] in ("message", "service")):
        return False
    keys = record.value.keys()
    has_time = "date_unixtime" in keys or bool(_DATE.fullmatch(str(record.value.get("date"))))
    return isinstance(record.value["id"], int) and has_time and bool(keys & {"from", "from_id", "actor", "actor_id"})


def read(file: DialogueFile, records: Records) -> Iterator[Message]:
    unnamed = fingerprint(record.value for record in records.opening)
    numbers = count(1)
    chat: _Chat | None = None

    def parse(record: Record) -> list[Message]:
        nonlocal chat
        if chat is None or record.outer is not chat.fields:
            name = as_name("the chat's id", (record.outer or {}).get("id")) or f"{unnamed}-{next(numbers)}"
            chat = _Chat(file, record.outer, f"telegram {name}")
        return chat.parse(record)

    return file.messages(records, parse)


class _Chat:
    def __init__(self, file: DialogueFile, fields: dict[str, Any] | None, name: str) -> None:
        self.fields = fields
        self._file = file
        self._name = name
        self._latest = (0.0, 0.0)  # the id and the time of the last message
        self._zone = 0.0  # local time less Unix time, in seconds
        self._topics: dict[str, str] = {}  # in a forum, the topic of each message, by their ids

    def parse(self, record: Record) -> list[Message]:
        about = self.fields or {}
        if about.get("type") in _MONOLOGUES or about.get("id") == _LOGIN_CODES:
            self._file.notes.add_routine(
                "saved message(s), login code(s) or channel post(s) are left out", record.source
            )
            return []
        fields = as_object("each message", record.value)
        id_ = required_name("id", fields.get("id"))
        quoted = None
        if "reply_to_peer_id" not in fields:  # which marks a quote from another chat
            quoted = as_name("reply_to_message_id", fields.get("reply_to_message_id"))
        if fields.get("action") == "topic_created":
            self._topics[id_] = id_
        elif topic := self._topics.get(quoted or ""):  # a message in a topic seems to quote the topic's notice
            self._topics[id_] = topic
            quoted = None if quoted == topic else quoted
        if fields.get("type") == "service":
            return notice(self._file, record)
        messages = logged(
            self._file,
            record,
            chat=f"{self._name} topic {self._topics[id_]}" if id_ in self._topics else self._name,
            id_=id_,
            speaker=as_name("from", first_of(fields, ("from", "from_id"))),  # a deleted account has only an id
            text=self._text(fields.get("text"), record.source),
            seconds=self._seconds(fields),
        )
        for message in messages:
            message.parent = quoted
            message.turn = as_number("id", id_)
            if "forwarded_from" in fields:
                message.target = False
                self._file.notes.add_routine("forwarded message(s) are context only", record.source)
        return messages

    def _text(self, value: Any, source: str) -> str:
        """Returns a message's text. A list holds differently styled runs, which join with nothing between them."""
        return self._file.text_of(["", *value] if isinstance(value, list) else value, source)

    def _seconds(self, fields: dict[str, Any]) -> float:
        """Returns a message's time, from its local or its Unix time. A later id never gets an earlier time."""
        local = None
        if "date" in fields:
            local = datetime.fromisoformat(as_text("date", fields["date"])).replace(tzinfo=UTC).timestamp()
        if local is None or "date_unixtime" in fields:
            seconds = as_number("date_unixtime", fields.get("date_unixtime"))
            self._zone = self._zone if local is None else local - seconds
        else:
            seconds = local - self._zone
        number = as_number("id", fields["id"])
        if number > self._latest[0]:
            seconds = max(seconds, self._latest[1])
        self._latest = number, seconds
        return seconds
