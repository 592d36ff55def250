"""Reads the chat logs that `rows.yaml` describes."""

import re
from collections.abc import Iterator

from megaplato.ingest.containers.file import Line
from megaplato.ingest.formats.contract import DialogueFile
from megaplato.ingest.formats.messengers import logged, notice
from megaplato.ingest.formats.rows import LOGS, Log
from megaplato.ingest.formats.times import RunningClock
from megaplato.ingest.values import fingerprint
from megaplato.text.message import Message

_FIRST_LINES = 12
_LONGEST_OPENER = 2000  # characters


def recognises(file: DialogueFile) -> bool:
    return any(_fits(log, file) for log in LOGS)


def read(file: DialogueFile) -> Iterator[Message]:
    named = [log for log in LOGS if file.reading.format in (None, log.name)]
    log = next((log for log in named if _fits(log, file)), named[0])
    openers = [opener for line in file.opening if (opener := _opener(log, line.text))]
    dates = [found.groupdict().get("stamp") or found.groupdict().get("date") or "" for found in openers]
    clock = RunningClock(file, dates)
    chat = fingerprint(found.string for found in openers)  # a title may have the date of saving
    title = ""

    def parse(entry: Line) -> list[Message]:
        nonlocal chat, title
        opener = _opener(log, text := _without_trailing_spaces(entry.text))
        fields = opener.groupdict() if opener else {}
        if not opener and log.has_long_entries:
            file.notes.add_routine("title(s) of logs are not read", entry.source)
        elif not opener:
            file.notes.add("line(s) are neither a message nor a known notice, and are left out", entry.source)
        elif fields.keys() & {"chat", "date"} and "\n" in text.strip():
            file.notes.add("passage(s) follow a date or a heading, have no speaker, and are left out", entry.source)
        if fields.get("chat"):
            chat, title = "", fields["chat"].strip("=") or title
            clock.restart()
        elif fields.get("date"):
            clock.date = fields["date"]
        elif opener and fields.get("speaker") is None:
            return notice(file, entry)
        elif opener:
            chat = chat or fingerprint([title, text])
            text = text[opener.end() :].strip()
            if log.quotes_long_texts and "\n" in text and text[0] == text[-1] == '"':
                text = text[1:-1].replace('""', '"')
            for pattern in log.not_typed:
                text = pattern.sub("", text)
            seconds = clock.at_stamp(fields["stamp"] or "")
            speaker = fields["speaker"] or None
            return logged(file, entry, chat=f"{log.name} {chat}", speaker=speaker, text=text, seconds=seconds)
        return []

    entries = file.passages(lambda text: _opener(log, text)) if log.has_long_entries else file.lines()
    return file.messages(entries, parse)


def _opener(log: Log, text: str) -> re.Match[str] | None:
    return next(filter(None, (each.match(text.rstrip(" "), 0, _LONGEST_OPENER) for each in log.openers)), None)


def _without_trailing_spaces(text: str) -> str:
    return "\n".join(line.rstrip(" ") for line in text.split("\n"))


def _fits(log: Log, file: DialogueFile) -> bool:
    """Returns whether the file has the log's sign. If each line is an entry, most that are no notices must have it."""
    texts = [line.text[:_LONGEST_OPENER].rstrip(" ") for line in file.opening]
    if log.has_long_entries:
        return bool(log.sign.search("\n".join(texts[:_FIRST_LINES])))
    said = [text for text in texts if not (opener := _opener(log, text)) or "speaker" in opener.groupdict()]
    return 2 * sum(bool(log.sign.match(text)) for text in said) > len(said)
