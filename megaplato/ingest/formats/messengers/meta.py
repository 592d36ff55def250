"""The JSON exports of Messenger and Instagram. A chat is a folder of files, each with its newest message first."""

import re
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from difflib import SequenceMatcher
from itertools import count

from megaplato.ingest.containers.file import Record
from megaplato.ingest.containers.records import Records
from megaplato.ingest.formats.contract import DialogueFile
from megaplato.ingest.formats.messengers import logged, notice
from megaplato.ingest.values import as_cell_text, as_number, as_object, fingerprint, first_of
from megaplato.text.message import Message

_NOTICE_KEYS = ("call_duration", "users", "missed")
_NOTICE_TYPES = ("Call", "Subscribe", "Unsubscribe")
_EDITED = tuple(f" ({word})" for word in ("edited", "editado", "editada", "bearbeitet", "modifié", "modificato"))
_TIME_TO_EDIT = 15 * 60  # seconds, as Instagram allows
_LEAST_LIKENESS = 0.5
_NOTICE = re.compile(
    r"Liked a message|Reacted \S+ to your message|You are now connected on Messenger\.?"
    r"|Say hi to your new Facebook friend, .+|(?:The )?(?:[Aa]udio |[Vv]ideo )?(?:call|chat) ended\.?"
    r"|You can now (?:message and call|call) each other.+|This poll is no longer available\."
    r"|.+ wasn't notified about this message because .+"
)
# Newer exports have no types. These follow "You" or the sender's name.
_DEEDS = re.compile(
    r"(?:sent (?:an attachment|a photo|\d+ photos|a video|a sticker|a link|a voice message|a GIF.*|a live location)"
    r"|called you|waved at .+|joined the group|voted for \".+|created a poll.*|set the quick reaction to .+"
    r"|shared a story|liked a message|unsent a message|reacted \S+ to your message|pinned a message"
    r"|(?:left|created) the group|named the group .+|added .+ to the group|removed .+ from the group"
    r"|changed the (?:group photo|theme.*|chat theme.*)|set (?:the|your|his|her|their) .*(?:nickname|emoji).* to .+"
    r"|(?:started|joined|missed) (?:a|an|the|your) (?:audio |video )?(?:call|chat)(?: from .+)?)\.?"
)


def recognises(record: Record) -> bool:
    """Returns whether it is such a message. Those of end-to-end encrypted chats have other keys."""
    is_text = record.has("content") or "participants" in (record.outer or {})
    return (is_text and record.has("sender_name", "timestamp_ms")) or record.has("senderName", "timestamp", "isUnsent")


def read(file: DialogueFile, records: Records) -> Iterator[Message]:
    # The chat's own id comes only after its messages.
    participants = (records.opening[0].outer or {}).get("participants")
    folder = file.path.absolute().parent.name
    chat = f"messenger {fingerprint([folder, participants] if participants else records.rows)}"
    numbers = count(1)

    def parse(record: Record) -> list[Message]:
        fields = as_object("each message", record.value)
        speaker = _decoded_again(as_cell_text("the sender", first_of(fields, ("sender_name", "senderName"))))
        text = _decoded_again(as_cell_text("the content", first_of(fields, ("content", "text"))))
        is_typed_notice = fields.get("type") in _NOTICE_TYPES or any(key in fields for key in _NOTICE_KEYS)
        if is_typed_notice or fields.get("is_unsent") or fields.get("isUnsent") or _is_notice(speaker, text.strip()):
            return notice(file, record)
        number = next(numbers)
        seconds = as_number("the time", first_of(fields, ("timestamp_ms", "timestamp"))) / 1000
        messages = logged(file, record, chat=chat, speaker=speaker or None, text=text, seconds=seconds)
        for message in messages:
            message.turn = -number if participants and "timestamp_ms" in fields else number  # for equal times
        return messages

    return _with_edits_made(file, file.messages(records, parse))


def _with_edits_made(file: DialogueFile, messages: Iterator[Message]) -> Iterator[Message]:
    """Applies Instagram's edits, which are later messages with a mark, to the messages that they are most like."""
    waiting: deque[Message] = deque()  # newest first, from an edit back to the oldest message that it may be of
    for message in messages:
        while waiting and not _may_be_edit_of(waiting[0], message):
            yield from _newest(file, waiting)
        waiting.append(message)
    while waiting:
        yield from _newest(file, waiting)


def _may_be_edit_of(newer: Message, older: Message) -> bool:
    return newer.text.endswith(_EDITED) and 0 <= (newer.order or 0) - (older.order or 0) <= _TIME_TO_EDIT


def _newest(file: DialogueFile, waiting: deque[Message]) -> list[Message]:
    """Takes the newest message, and gives it unless it is an edit of another."""
    message = waiting.popleft()
    if not message.text.endswith(_EDITED):
        return [message]
    message.text = _unmarked(message.text)
    own = [older for older in waiting if older.speaker == message.speaker]
    likeness = [SequenceMatcher(None, _unmarked(older.text), message.text, autojunk=False).ratio() for older in own]
    if max(likeness, default=0) < _LEAST_LIKENESS:
        return [message]
    original = own[likeness.index(max(likeness))]
    # If that is an earlier edit, it keeps its mark, and so finds the first version in its turn.
    original.text = message.text + original.text.removeprefix(_unmarked(original.text))
    file.notes.add_routine("edit(s) take the place of the message as it was first sent", message.source)
    return []


def _unmarked(text: str) -> str:
    return text.rpartition(" (")[0] if text.endswith(_EDITED) else text


def _decoded_again(text: str) -> str:
    """Undoes Meta's escaping of each byte of UTF-8 as a character. A text that is right already does not decode."""
    with suppress(UnicodeError):
        return text.encode("latin-1").decode()
    return text


def _is_notice(speaker: str, text: str) -> bool:
    actors = ("You", speaker, speaker.partition(" ")[0])
    deeds = (text.removeprefix(f"{actor} ") for actor in actors if text.startswith(f"{actor} "))
    return len(text) < 300 and (bool(_NOTICE.fullmatch(text)) or any(map(_DEEDS.fullmatch, deeds)))
