"""Exports of messengers, and what they share.

Each is a log: a message answers the one before it, unless it quotes another, and a long silence opens a new thread.
A format here gives times and quotes, and `ingest/ordering.py` makes the threads.
"""

from functools import lru_cache

from megaplato.ingest.containers.file import Line, Record
from megaplato.ingest.formats.columns import candidates
from megaplato.ingest.formats.contract import DialogueFile
from megaplato.text.message import Message


def logged(
    file: DialogueFile,
    origin: Line | Record,
    *,
    chat: str,
    speaker: str | None,
    text: str,
    seconds: float,
    id_: str | None = None,
) -> list[Message]:
    """Returns a log's message in a list, which is empty if it has no text. If it has no id, it is numbered."""
    if not (text := text.replace("\ufffc", "").strip()):  # Apple's mark for the place of an attachment
        return placeholder(file, origin)
    fields = origin.value if isinstance(origin, Record) else {}
    if column := _thread_column(tuple(fields)):  # someone has put several chats into one file
        chat = f"{chat} {fields[column]}"
    message = Message(
        thread=chat,
        id=id_ or f"{file.number + 1}-{next(file.numbers)}",
        parent=None,
        speaker=speaker,
        text=text,
        target=file.chooses(fields),
        split=origin.split if isinstance(origin, Record) else None,
        in_log=True,
        order=seconds,
        is_from_messenger=True,
        source=origin.source,
    )
    return [message]


@lru_cache(256)
def _thread_column(names: tuple[str, ...]) -> str | None:
    return next(iter(candidates("thread", names)), None)


def notice(file: DialogueFile, origin: Line | Record) -> list[Message]:
    """Counts something that the messenger wrote, and gives no message."""
    file.notes.add_routine("notice(s), such as of joins and calls, are left out", origin.source)
    return []


def placeholder(file: DialogueFile, origin: Line | Record) -> list[Message]:
    file.notes.add_routine("picture(s), file(s) or other message(s) with no text are left out", origin.source)
    return []
