"""Dialogue files that are read together."""

import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from megaplato.errors import UserError
from megaplato.ingest.containers.file import UnknownFormatError
from megaplato.ingest.spool import FILE_SHIFT, Spool
from megaplato.ingest.formats.contract import DialogueFile
from megaplato.ingest.formats.detection import read_file
from megaplato.ingest.notes import Notes
from megaplato.ingest.options import Reading
from megaplato.ingest.ordering import ordered
from megaplato.ingest.paths import find_files
from megaplato.text.message import Message


class Files:
    def __init__(self, given: Iterable[Path], reading: Reading | None = None) -> None:
        reading = reading or Reading()
        self.found = find_files(given, are_lists=reading.format == "filelist")
        self.reading = replace(reading, format=None) if reading.format == "filelist" else reading

    def leave_out(self, other: "Files") -> None:
        """A folder of training files may hold the held-out ones too."""
        theirs = {file.path.resolve() for file in other.found}
        self.found = [file for file in self.found if file.is_named or file.path.resolve() not in theirs]

    def read(self, number: int, notes: Notes, advance: Callable[[int], None] = lambda _: None) -> Iterator[Message]:
        """One file's messages, some of which may be loose."""
        path, is_named = self.found[number]
        try:
            yield from read_file(DialogueFile(path, self.reading, notes, advance, number=number))
        except UnknownFormatError as error:
            if is_named or len(self.found) == 1:
                raise
            notes.add("file(s) in folders hold no dialogue, and are passed over", str(error))

    def __iter__(self) -> Iterator[Message]:
        """Every message with its thread and parent. Those that come with both are not kept waiting."""
        notes, count = Notes(), 0
        with tempfile.TemporaryDirectory(prefix="megaplato-") as scratch:
            loose = Spool(Path(scratch, "loose.parquet"))
            for number in range(len(self.found)):
                for row, message in enumerate(self.read(number, notes), number << FILE_SHIFT):
                    count += 1
                    if message.is_loose:
                        loose.add(row, message)
                    else:
                        yield message
            if spools := loose.close():
                yield from ordered(spools, Path(scratch), self.reading, notes)
        notes.warn()
        if not count:
            raise UserError("The files hold no messages.")
