"""The contract of a format's module, and the file that such a module is given.

An export that only names its fields is a row in `rows.yaml`. Any other format is a module with
the two functions of `RecordFormat` or of `TextFormat`, and a line in the registry in `__init__.py`. `convokit.py` is a
short example of the first kind, and `eou.py` of the second.

Either kind's `read` gives `Message`s, in any order:

- If the format has ids, fill in `thread`, `id` and `parent`. An id must be unique in its thread across all files.
- If a record is a whole dialogue with no ids, make each turn with `dialogues.utterance`, and pass the dialogues through
  `dialogues.threads_of_dialogues`, which numbers and links them.
- If it is a messenger's log, make each message with `messengers.logged`, which also counts those that have no text.
- If there are other times in place of parents, set `order`. If there are parents but no threads, leave `thread` empty.
- Copy `source` and `split` from the record, and let `file.chooses(fields)` decide `target`.

A format of records that comes as CSV may state its quirks in a function `dialect`, as `empathetic.py` does.

Archives, compression, encodings, --target-speaker, deleted messages, repeats and missing parents are
handled elsewhere.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import chain, count
from pathlib import Path
from typing import Any, Protocol, TypeVar

from megaplato.ingest.conditions import Condition
from megaplato.ingest.containers.dotted import values_at
from megaplato.ingest.containers.encodings import UNDECODED
from megaplato.ingest.containers.file import InputFile, Line, Record
from megaplato.ingest.containers.records import Records
from megaplato.ingest.values import as_knowledge, as_message_text, plain
from megaplato.text.message import NO_EXTRAS, Message

Item = TypeVar("Item", Line, Record)

_PADDING = re.compile(r"\s*\n| (?![ \t])|[^\S \t]+")  # empty lines, or a lone space, before a text


class RecordFormat(Protocol):
    def recognises(self, record: Record) -> bool:
        """Returns whether this one record shows that the file has this format.

        It is asked of each of the file's first records until some format says yes. `record.value` may be any JSON
        value, and this must not raise. It is also asked of a table's header, as a row whose cells are empty.
        """

    def read(self, file: "DialogueFile", records: Records) -> Iterator[Message]:
        """Returns the file's messages, lazily, since it may be larger than memory.

        Parse through `file.messages` or `file.each`, and raise ValueError there for a malformed record. With --format,
        this is called though `recognises` was never asked. Count whatever is left out in `file.notes`.
        """


class TextFormat(Protocol):
    def recognises(self, file: "DialogueFile") -> bool:
        """Returns whether the file has this format, by `file.head` or `file.opening`, which is not empty."""

    def read(self, file: "DialogueFile") -> Iterator[Message]:
        """Returns the messages, from `file.lines()`, which starts at the first line and can be gone through once."""


@dataclass
class SharedState:
    """The state that all files of one command share."""

    paths: frozenset[Path] = frozenset()
    cache: dict[Path, Any] = field(default_factory=dict)  # of `DialogueFile.loaded`, for the latest neighbour alone


@dataclass
class DialogueFile(InputFile):
    """An input file, with what every format needs to make messages of it."""

    number: int = 0  # its place among the files that are read together
    is_named: bool = True  # False if it was merely in a folder, and so is less likely to be dialogue
    shared: SharedState = field(default_factory=SharedState)
    numbers: Iterator[int] = field(default_factory=lambda: count(1))  # for messages that have no ids
    applied: set[Condition] = field(default_factory=set)  # the conditions whose column a record has had
    failed: set[Condition] = field(default_factory=set)  # those that a record has not met

    def each(self, items: Iterable[Item], parse: Callable[[Item], list[Message]]) -> Iterator[list[Message]]:
        """Yields the messages of each line or record that has any.

        `parse` raises ValueError for a malformed item, which stops the command or is counted, as --skip-malformed says.
        """
        for item in items:
            try:
                messages = parse(item)
                for message in messages:
                    _check_characters(message)
            except ValueError as problem:
                self.malformed(item.source, _explained(problem) if isinstance(problem, UnicodeEncodeError) else problem)
                continue
            if messages:
                yield messages

    def messages(self, items: Iterable[Item], parse: Callable[[Item], list[Message]]) -> Iterator[Message]:
        """Returns the messages of `each`, one at a time."""
        return chain.from_iterable(self.each(items, parse))

    def has_neighbour(self, path: Path) -> bool:
        """Returns whether there is such a file, on disk or in the same zip."""
        return path in self.archive.sizes if self.archive else path.is_file()

    def loaded(self, path: Path, load: Callable[["DialogueFile"], Any]) -> Any:
        """Returns what `load` makes of a neighbouring file, or None if there is none. The latest result is cached."""
        if path not in self.shared.cache and self.has_neighbour(path):
            neighbour = replace(self, path=path, size=None, advance=lambda _: None)
            with neighbour.opened():
                self.shared.cache = {path: load(neighbour)}
        return self.shared.cache.get(path)

    def text_of(self, value: Any, source: str) -> str:
        """Returns the text of a message that may come in parts. Other parts, such as pictures, are counted."""
        return as_message_text(
            value, lambda: self.notes.add_routine("part(s) of messages are not text, and are left out", source)
        )

    def trimmed(self, text: str) -> str:
        """Returns a turn's text without the white space round it, except for the indentation of its first line."""
        if self.reading.strips_texts or not text[:1].isspace():
            return text.strip()
        padding = _PADDING.match(text)
        return text[padding.end() if padding else 0 :].rstrip()

    def as_prompt(self, text: str) -> tuple[str, ...]:
        """Returns a system prompt as knowledge. It stays exact, since a client will send the very same text."""
        stripped = text.strip()
        return (stripped if self.reading.strips_texts else text,) if stripped else ()

    def prompts_in(self, value: Any) -> tuple[str, ...]:
        """Returns the knowledge in a key or a column, which holds one system prompt or a list of sentences."""
        sentences = as_knowledge(value)
        is_one_text = isinstance(value, str) and sentences == (value.strip(),)
        return self.as_prompt(value) if is_one_text else sentences

    def is_target_column(self, name: str) -> bool:
        """Returns whether --target-if names this column or key."""
        return any(plain(name) == plain(condition.column) for condition in self.reading.target_if)

    def chooses(self, fields: dict[str, Any]) -> bool:
        """Returns whether --target-if lets a record with these fields be trained on."""
        is_chosen = True
        for condition in self.reading.target_if:
            is_chosen &= self.meets(condition, values_at(fields, condition.column))
        return is_chosen

    def meets(self, condition: Condition, cells: list[Any]) -> bool:
        """Returns whether a condition holds of any of a record's values, and notes what the file has shown."""
        if cells:
            self.applied.add(condition)
        if not (holds := any(map(condition.holds, cells or [None]))):
            self.failed.add(condition)
        return holds


def _check_characters(message: Message) -> None:
    """Refuses lone surrogates. They stand for bytes that did not decode, or come from a broken escape in JSON."""
    names = f"{message.thread}{message.id}{message.parent}{message.speaker}{message.forum}"
    if message.tools or message.extras is not NO_EXTRAS:
        names += "".join([message.extras.reasoning, *message.tools])
        names += "".join(
            f"{name}{arguments}{id_}"
            for name, arguments, id_ in filter(None, (*message.extras.calls, message.extras.result_of))
        )
    f"{names}{message.text}{''.join(message.knowledge)}".encode()


def _explained(error: UnicodeEncodeError) -> str:
    if UNDECODED.match(character := error.object[error.start]):
        remedy = "the file mixes encodings, or needs another --encoding"
        return f"the byte 0x{ord(character) % 256:X} is not text here: {remedy}"
    return f"this holds half of a character, {character!a}"
