"""WhatsApp's text export, in any locale.

Android writes `DATE, TIME - Name: text`, and iOS `[DATE, TIME] Name: text`. A line with no date continues the message.
"""

import re
from collections.abc import Iterator

from megaplato.ingest.containers.file import Line
from megaplato.ingest.formats.contract import DialogueFile
from megaplato.ingest.formats.guessing import has_log_levels
from megaplato.ingest.formats.messengers import logged, notice
from megaplato.ingest.formats.messengers.whatsapp_wording import MARKS, is_notice, unmarked, what_was_typed
from megaplato.ingest.formats.times import RunningClock
from megaplato.ingest.values import fingerprint
from megaplato.text.message import Message

_GAP = rf"[\s{MARKS}]{{0,3}}"
_DATE = rf"(?P<date>\d{{1,4}}{_GAP}[-/.]{_GAP}\d\d?{_GAP}[-/.]{_GAP}\d{{1,4}})(?!\d)"
_WORDS = r"[^\d\[\]\t\n,;|:–-]{0,20}?"  # such as PM or 下午
_TIME = rf"(?P<before>{_WORDS})(?P<hour>\d\d?)(?:[:.]| h )(?P<minute>\d\d)(?:(?:[:.]| min )\d\d)?(?P<after>{_WORDS})"
_STAMPS = [
    re.compile(rf"(?P<mark>[{MARKS}]*+){stamp}")
    for stamp in (
        rf"\[{_GAP}{_DATE}(?: ?\w?\.)?[,،，]?{_TIME}\]\s",  # iOS
        rf"{_DATE}(?: ?\w?\.)?[,،，]?{_TIME}\s[-–]\s",  # Android
        rf"{_DATE},?{_TIME}:\s",  # iOS until 2017
        rf"\[{_TIME},? {_DATE}\]\s",  # iOS with the time first, or copied from WhatsApp Web
        rf"{_TIME},? {_DATE}\s[-–]\s",  # Android with the time first
    )
]
_SAID = re.compile(r"(?P<name>[^\n]{1,100}?)(?::(?:\s|\Z)|：)(?P<text>.*)", re.DOTALL)
_TITLE_LINES = 5


def recognises(file: DialogueFile) -> bool:
    stamp = _stamp_of(file.opening[:_TITLE_LINES])
    speakers = _speakers(file, stamp) if stamp else set()
    return bool(speakers) and not has_log_levels(speakers)


def read(file: DialogueFile) -> Iterator[Message]:
    stamp = _stamp_of(file.opening) or _STAMPS[0]
    chat = f"whatsapp {fingerprint(line.text for line in file.opening)}"
    clock = RunningClock(file, (found["date"] for text in file.head.split("\n") if (found := stamp.match(text))))

    def parse(entry: Line) -> list[Message]:
        if not (found := stamp.match(entry.text)):
            file.notes.add("passage(s) come before the first date, and are not read", entry.source)
            return []
        seconds = clock.at(found["date"], found)
        said = _SAID.match(entry.text, found.end())
        is_ios = found[0].rstrip().endswith("]")
        if not said or is_notice(said["name"], said["text"], is_ios and not found["mark"]):
            return notice(file, entry)
        text = what_was_typed(said["text"], is_attachment=is_ios and bool(found["mark"]))
        speaker = _name(said["name"])
        return logged(file, entry, chat=chat, speaker=speaker, text=text, seconds=seconds)

    return file.messages(file.passages(stamp.match), parse)


def _stamp_of(lines: list[Line]) -> re.Pattern[str] | None:
    """Returns the first kind of timestamp that occurs. One of another kind is then part of a pasted text."""
    return next((stamp for line in lines for stamp in _STAMPS if stamp.match(line.text)), None)


def _speakers(file: DialogueFile, stamp: re.Pattern[str]) -> set[str]:
    stamped = (found for line in file.opening if (found := stamp.match(line.text)))
    return {said["name"] for found in stamped if (said := _SAID.match(found.string, found.end()))}


def _name(written: str) -> str:
    """Returns a name without its invisible marks, and without the tilde of someone who is no contact."""
    return " ".join(unmarked(written).split()).removeprefix("~ ")
