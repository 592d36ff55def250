"""Reads a set of dialogue files together. Every command reads its inputs through this module.

Iterating yields each message with the thread and parent that its file gives it, as `convert` prints them. `linked` also
checks those links and fixes them, as `prepare` does.
"""

import logging
import os
import tempfile
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path

from megaplato.errors import UserError
from megaplato.ingest.containers.file import NoTextError, UnknownFormatError
from megaplato.ingest.formats import FILE_LIST
from megaplato.ingest.formats.contract import DialogueFile, SharedState
from megaplato.ingest.id_collisions import COMPARED, id_collisions, set_apart
from megaplato.ingest.linking import linked_in_memory
from megaplato.ingest.notes import Notes, silenced
from megaplato.ingest.one_file import read_file
from megaplato.ingest.options import ReadOptions
from megaplato.ingest.ordering import ordered
from megaplato.ingest.paths import InputPath, find_files
from megaplato.ingest.privacy.replacing import redacted_messages
from megaplato.ingest.split_names import has_training_and_held_out, splits_in_names
from megaplato.ingest.spool import FILE_SHIFT, Spool
from megaplato.text.message import SPLITS, Message

log = logging.getLogger(__name__)

Advance = Callable[[int], None]  # a progress callback, which takes the number of bytes just read
FileReader = Callable[[Notes, Advance], Iterable[Message]]


class DialogueFiles:
    def __init__(self, given: Iterable[Path], reading: ReadOptions | None = None, *, named_splits: bool = True) -> None:
        """Finds the files. With `named_splits`, those named like train.txt and test.txt go into those splits."""
        reading = reading or ReadOptions()
        are_lists = reading.format == FILE_LIST
        self.reading = replace(reading, format=None) if are_lists else reading
        self.inputs = find_files(given, are_lists)
        self._shared = SharedState(frozenset(file.path for file in self.inputs))
        self._named: dict[InputPath, str] = {}  # the split that a file's name suggests
        self._kept: set[str] = set()  # the splits for which that suggestion is followed
        if named_splits:
            suggested = zip(self.inputs, splits_in_names(self.inputs), strict=True)
            self._named = {file: split for file, split in suggested if split}
            if has_training_and_held_out(self._named.values()):  # checked first, since `_examples` opens files
                self._kept = set(self._examples())
            if not has_training_and_held_out(self._kept):
                self._kept = set()

    def leave_out(self, split: str, held_out: "DialogueFiles") -> None:
        """Leaves a split to the files of --valid or --test, which define the whole of it.

        Those files are dropped from the folders found here, and no other file joins that split because of its name.
        """
        theirs = {os.path.realpath(file.path) for file in held_out.inputs}
        shared = {file for file in self.inputs if os.path.realpath(file.path) in theirs}
        # A file that the user has named on both sides is read for both, unless its name keeps it out of training.
        held_by_name = {file for file, named in self._named.items() if named != "train"} if self._kept else set()
        dropped = {file for file in shared if not file.is_named or file in held_by_name}
        self.inputs = [file for file in self.inputs if file not in dropped]
        self._named = {file: named for file, named in self._named.items() if file not in dropped}
        self._kept.discard(split)
        if "train" not in self._named.values():
            self._kept.clear()

    def announce_splits(self) -> None:
        """Logs which files keep the splits of their names, and warns if training pools several."""
        if len(set(self._named.values())) < 2:
            return
        examples = self._examples()
        kept = {split: path for split, path in examples.items() if split in self._kept}
        if has_training_and_held_out(kept):
            listed = ", ".join(f"{split} ({path})" for split, path in kept.items())
            log.info("By their names, the files keep their splits. The first of each: %s.", listed)
        pooled = [str(path) for split, path in examples.items() if split == "train" or split not in kept]
        if len(pooled) > 1:
            log.warning(
                "%s are named as different splits, but are pooled for training, except for records that name their "
                "own. To hold a file out, give it as --valid or --test.",
                " and ".join(pooled),
            )

    def _examples(self) -> dict[str, Path]:
        """Returns the first dialogue file that is named after each split. A script called train.py does not count."""
        examples: dict[str, Path] = {}
        for file, split in self._named.items():
            if split not in examples and self._holds_dialogue(file):
                examples[split] = file.path
        return {split: examples[split] for split in SPLITS if split in examples}

    def _holds_dialogue(self, file: InputPath) -> bool:
        if file.is_named:  # it is an error if it does not, and it may be a pipe, which can be read only once
            return True
        try:
            with silenced():
                next(read_file(self._dialogue_file(file, 0, Notes(), _ignore)), None)
        except UserError as error:  # any other error stops the command later, when the whole file is read
            return not isinstance(error, UnknownFormatError)
        return True

    def readers(self) -> list[FileReader]:
        """Returns a picklable function for each file that yields its messages, some of which may lack a parent.

        This reads the beginning of every file, to find those that reuse an earlier file's ids.
        """
        beginnings = map(self._first_messages, range(len(self.inputs)))
        return [partial(self._read, number, collides) for number, collides in enumerate(id_collisions(beginnings))]

    def _first_messages(self, number: int) -> list[Message]:
        if len(self.inputs) > 1 and self.inputs[number].size:  # a pipe can be read only once
            # Any error is raised again when the whole file is read.
            with silenced(), suppress(UserError), closing(self._read(number, False, Notes(), _ignore)) as messages:
                return list(islice(messages, COMPARED))
        return []

    def _read(self, number: int, collides: bool, notes: Notes, advance: Advance) -> Generator[Message, None, None]:
        file = self.inputs[number]
        split = self._named[file] if self._named.get(file) in self._kept else None
        if collides:
            note = "file(s) use the ids of earlier ones for other messages, and are kept apart"
            notes.add_routine(note, str(file.path))
        try:
            for message in read_file(self._dialogue_file(file, number, notes, advance)):
                message.split = message.split or split
                if collides:
                    set_apart(message, number)
                yield message
        except UnknownFormatError as error:
            if file.is_named or len(self.inputs) == 1:
                raise
            if isinstance(error, NoTextError):
                notes.add_routine("file(s) are empty or not text, and are skipped", str(file.path))
            else:
                notes.add("file(s) in folders hold no dialogue, and are skipped", str(error))

    def _dialogue_file(self, file: InputPath, number: int, notes: Notes, advance: Advance) -> DialogueFile:
        return DialogueFile(
            file.path,
            self.reading,
            notes,
            advance,
            size=file.size,
            archive=file.archive,
            number=number,
            is_named=file.is_named or len(self.inputs) == 1,
            shared=self._shared,
        )

    def __iter__(self) -> Iterator[Message]:
        """Yields every message with its thread and parent. Those that `ordering` has to complete come last."""
        return redacted_messages(self._in_order(), self.reading) if self.reading.redact else self._in_order()

    def _in_order(self) -> Iterator[Message]:
        notes = Notes()
        count = 0
        with tempfile.TemporaryDirectory(prefix="megaplato-") as scratch:
            loose = Spool(Path(scratch, "loose.parquet"), is_loose=True)
            for number, read in enumerate(self.readers()):
                for row, message in enumerate(read(notes, _ignore), number << FILE_SHIFT):
                    count += 1
                    if message.is_loose:
                        loose.add(row, message)
                    else:
                        yield message
            if spools := loose.close():
                yield from ordered(spools, Path(scratch), self.reading, notes)
        notes.log_all()
        if not count:
            raise UserError("The files hold no messages.")

    def linked(self) -> list[Message]:
        """Returns the messages in the order of iteration, linked into the trees that `prepare` would store.

        Duplicates are dropped and cycles are cut. Each `parent` is None, or the id of a message of the same split and
        thread that is not blank. Blank messages stay, with their parents, since `generate` fills them in.
        """
        return linked_in_memory(list(self), self.reading)


def _ignore(_: int) -> None:
    """Discards progress, where none is shown."""
