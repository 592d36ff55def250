"""Slack's export: CHANNEL/DATE.json is a day's messages, and users.json has the names of their authors."""

import re
from collections.abc import Iterator
from typing import Any

from megaplato.ingest.containers.file import Record
from megaplato.ingest.containers.json_records import EACH_ITEM, Document
from megaplato.ingest.containers.records import Records
from megaplato.ingest.formats.contract import DialogueFile
from megaplato.ingest.formats.messengers import logged, notice
from megaplato.ingest.formats.pushshift import unescaped
from megaplato.ingest.values import as_cell_text, as_name, as_number, as_object, as_speaker, required_name
from megaplato.text.message import Message

_BY_PEOPLE = (None, "thread_broadcast", "me_message", "file_share")  # subtypes
_SHARED_FILE = re.compile(r"<@[^>]+> (?:uploaded|shared) a file")  # older exports; newer ones have the person's words
_MARKUP = re.compile(r"<([@#!]?)([^<>|]+)(?:\|([^<>]*))?>")
_TS = re.compile(r"\d+\.\d+")
_DAY = re.compile(r"\d{4}-\d\d-\d\d")


def recognises(record: Record) -> bool:
    if not (record.is_typed and record.has("type", "ts", "text") and record.value["type"] == "message"):
        return False
    return bool(_TS.fullmatch(str(record.value["ts"])) and record.value.keys() & {"user", "subtype"})


def read(file: DialogueFile, records: Records) -> Iterator[Message]:
    path = file.path.absolute()
    channel = path.parent if _DAY.match(path.name) else path
    users = file.path.parent.parent / "users.json" if file.archive else channel.parent / "users.json"
    names: dict[str, str] = file.loaded(users, _names) or {}
    workspace = next(iter(names), channel.parent.name)  # its first user is the same in every export
    chat = f"slack {workspace}/{channel.name}".encode(errors="replace").decode()  # a name may not be UTF-8

    def parse(record: Record) -> list[Message]:
        fields = as_object("each message", record.value)
        text = as_cell_text("text", fields.get("text"))
        is_by_bot = "bot_profile" in fields or fields.get("user") == "USLACKBOT"
        if is_by_bot or fields.get("subtype") not in _BY_PEOPLE or _SHARED_FILE.match(text):
            return notice(file, record)
        id_ = required_name("ts", as_cell_text("ts", fields.get("ts")))
        user = as_name("user", fields.get("user"))
        messages = logged(
            file,
            record,
            chat=chat,
            id_=id_,
            speaker=names.get(user or "") or as_speaker(fields.get("user_profile")) or user,
            text=unescaped(_MARKUP.sub(lambda found: _as_shown(found, names), text)),
            seconds=as_number("ts", id_),
        )
        root = as_cell_text("thread_ts", fields.get("thread_ts"))
        for message in messages:
            if root and root != id_:
                message.parent = root
                message.is_aside = True
        return messages

    return file.messages(records, parse)


def _names(users: DialogueFile) -> dict[str, Any]:
    records = Document(users).records([(EACH_ITEM,)])
    return {str(record.value["id"]): str(record.value["name"]) for record in records if record.has("id", "name")}


def _as_shown(markup: re.Match[str], names: dict[str, str]) -> str:
    """Returns a mention, a channel or a link, as Slack shows it."""
    sign, target, label = markup.groups()
    if sign == "@":
        return f"@{names.get(target, label or target)}"
    if sign == "!":
        return label or f"@{target}"
    return sign + (label or target)
