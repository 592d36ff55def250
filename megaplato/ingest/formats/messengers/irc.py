"""IRC logs: `[10:01] <nick> text`, perhaps with a date."""

import re
from collections.abc import Iterator

from megaplato.ingest.containers.file import Line
from megaplato.ingest.formats.contract import DialogueFile
from megaplato.ingest.formats.messengers import RunningClock, fingerprint, logged, notice
from megaplato.text.message import Message

_DATE = r"(?P<date>\d{1,4}[-/.]\d\d?[-/.]\d{1,4})[ T]|[A-Z][a-z]{2} \d\d "
_STAMP = rf"\[?(?:{_DATE})?(?P<hour>\d\d?):(?P<minute>\d\d)(?::\d\d)?Z?\]?"
_SAID = re.compile(rf"(?:{_STAMP}\s+)?<[ @+%~&]?(?P<nick>[^\s<>]{{1,40}})>(?:\s(?P<text>.*))?")
_NOTICE = re.compile(rf"(?:{_STAMP}\s+)?(?:===|---|-!-|\*|-->|<--|-\S+-\s)")


def recognises(file: DialogueFile) -> bool:
    """Most lines that are no notice are messages, and have times. Without those, HTML would pass for a log."""
    lines = [line.text for line in file.opening if not _NOTICE.match(line.text)]
    return 2 * sum(bool((said := _SAID.fullmatch(text)) and said["hour"]) for text in lines) > len(lines)


def read(file: DialogueFile) -> Iterator[Message]:
    chat = f"irc {fingerprint(line.text for line in file.opening)}"
    clock = RunningClock()

    def parse(line: Line) -> list[Message]:
        if not (said := _SAID.fullmatch(line.text)):
            if line.text.startswith("--- Day changed"):
                clock.next_day()
            if _NOTICE.match(line.text):
                return notice(file, line)
            file.notes.add("line(s) are neither a message nor a known notice, and are left out", line.source)
            return []
        seconds = clock.at(said["date"], int(said["hour"] or 0), int(said["minute"] or 0))
        text = said["text"] or ""
        return logged(file, line, chat=chat, speaker=said["nick"], text=text, seconds=seconds)

    return file.messages(file.lines(), parse)
