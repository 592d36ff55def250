"""Reads one file, and applies the options that every format shares."""

import re
from collections.abc import Iterator

from megaplato.errors import UserError
from megaplato.ingest.containers.html_text import html_text
from megaplato.ingest.formats.contract import DialogueFile
from megaplato.ingest.formats.detection import messages_of
from megaplato.ingest.formats.pushshift import DELETED
from megaplato.text.message import UNTIMED, Message


def read_file(file: DialogueFile) -> Iterator[Message]:
    """Yields the file's messages, with deleted ones made blank, and with --html and --target-speaker applied."""
    reading = file.reading
    speakers = re.compile(reading.target_speaker, re.IGNORECASE) if reading.target_speaker else None
    has_messages = has_targets = has_times = False
    with file.opened():
        for message in messages_of(file):
            if reading.is_html and not message.extras.result_of:
                message.text = html_text(message.text)
            if message.text in DELETED and not message.extras.result_of:
                message.text = ""
            if message.speaker in DELETED:  # deleted accounts are not one person
                message.speaker = f"{message.speaker} {message.id}"
            if speakers and not speakers.search(message.speaker or ""):
                message.target = False
            has_messages = True
            has_targets = has_targets or message.target
            has_times = has_times or message.order not in (None, UNTIMED)
            yield message
    if not has_messages:
        return
    for condition in *reading.target_if, *reading.drop_if:
        option = "--target-if" if condition in reading.target_if else "--drop-if"
        if condition not in file.applied:
            raise UserError(f"{file.name} has no column or key {condition.column}, which {option} names.")
        if option == "--target-if" and condition.sign == "!=" and condition not in file.failed:  # it may be misspelt
            file.notes.add(f"file(s) have no {condition.column} of {condition.value!r} to leave out", file.name)
    if (speakers or reading.target_if) and not has_targets:
        file.notes.add("file(s) have no message that --target-speaker or --target-if chooses", file.name)
    if reading.session_gap and not has_times:
        file.notes.add("file(s) are not ordered by times, so --session-gap does not cut them", file.name)
