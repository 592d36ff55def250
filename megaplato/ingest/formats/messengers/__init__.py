"""Exports of messengers, and what they share.

Each is a log: a message answers the one before it, unless it quotes another, and a long silence opens a new thread.
A format here gives times and quotes, and `ingest/ordering.py` makes the threads.
"""

import hashlib
from collections.abc import Iterable
from datetime import date
from functools import lru_cache
from itertools import islice

from megaplato.ingest.containers.file import Line, Record
from megaplato.ingest.formats.columns import candidates
from megaplato.ingest.formats.contract import DialogueFile
from megaplato.ingest.formats.times import readings_of
from megaplato.text.message import Message

_FINGERPRINTED = 20
_DAY = 86_400  # seconds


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
    """The message, in a list that is empty if it has no text. Without the messenger's own id, it is numbered."""
    if not (text := text.strip()):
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


def fingerprint(opening: Iterable[object]) -> str:
    """Names a chat that has no id, by how it begins. A later export of the same chat gets the same name."""
    digest = hashlib.blake2b(digest_size=4)
    for item in islice(opening, _FINGERPRINTED):
        digest.update(ascii(item).encode())
    return digest.hexdigest()


class RunningClock:
    """Counts the seconds through a log whose lines are in order, but whose dates may be ambiguous or missing.

    From one line to the next, it takes the reading of their dates under which the least time passes.
    """

    def __init__(self) -> None:
        self._seconds = 0
        self._days: dict[str, date] = {}  # the last line's date, under each reading that has fitted so far
        self._time_of_day = 0

    def next_day(self) -> None:
        self._seconds += _DAY - self._time_of_day
        self._time_of_day = 0

    def at(self, date_text: str | None, hour: int, minute: int) -> int:
        time_of_day = 3600 * hour + 60 * minute
        passed = time_of_day - self._time_of_day
        days = readings_of(date_text) if date_text else {}
        if fitting := {order: day for order, day in days.items() if order in self._days}:
            days_passed = [(day - self._days[order]).days for order, day in fitting.items()]
            passed += _DAY * min((count for count in days_passed if count >= 0), default=0)
        elif passed < -3600:  # midnight has come, and not just the end of summer time
            passed += _DAY
        self._days = fitting or days
        self._time_of_day = time_of_day
        self._seconds += max(0, passed)
        return self._seconds
