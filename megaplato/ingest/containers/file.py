"""An input file, however it was saved, and what becomes of its malformed records."""

import bz2
import gzip
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from megaplato.errors import UserError
from megaplato.ingest.containers.encodings import UNDECODED, decoded
from megaplato.ingest.notes import Notes
from megaplato.ingest.options import Reading
from megaplato.ingest.values import as_message_text, plain, same_value
from megaplato.text.message import Message

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MAX_RECORD = 16_000_000  # characters
TOO_LONG = f"a record must be shorter than {MAX_RECORD:,} characters"
OPENING = 1000  # the lines or records from which a format is recognised

_BLOCK = 2**20
_COMPRESSIONS: dict[bytes, Any] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d1AY": bz2.open,
    rb"\xfd7zXZ": lzma.open,
    # Pushshift's dumps need a window of 2 GB, far above the default limit.
    rb"\(\xb5/\xfd|[P-_]\*M\x18": partial(zstd.open, options={zstd.DecompressionParameter.window_log_max: 31}),
}
_NOT_TEXT = {
    rb"PK\x03\x04": "a zip archive or a spreadsheet. Unpack it, or save it as CSV",
    rb"\xd0\xcf\x11\xe0": "a spreadsheet. Save it as CSV",
    rb"SQLite format": "a database. Export its messages as CSV",
    rb"(?s).{257}ustar": "a tar archive. Unpack it",
    rb"version https://git-lfs": "a Git LFS pointer. Fetch the file itself with `git lfs pull`",
}


class UnknownFormatError(UserError):
    """The file may not be meant as dialogue at all."""


class Line(NamedTuple):
    source: str
    text: str


class Record(NamedTuple):
    source: str
    value: Any
    split: str | None = None


Item = TypeVar("Item", Line, Record)


@dataclass
class InputFile:
    """It is read once, from start to end, so it may be a pipe."""

    path: Path
    number: int  # among the files that are read together
    reading: Reading
    notes: Notes
    advance: Callable[[int], None]  # told of the bytes that are read
    has_target_column: bool = False

    @contextmanager
    def opened(self) -> Iterator[None]:
        self._lines_read = 0
        try:
            with ExitStack() as stack:
                self._raw = self._stream = stack.enter_context(self.path.open("rb"))
                for magic, decompress in _COMPRESSIONS.items():
                    if re.match(magic, self._stream.peek(8)):
                        self._stream = stack.enter_context(decompress(self._stream))
                for magic, kind in _NOT_TEXT.items():
                    if re.match(magic, self._stream.peek(512)):
                        raise UnknownFormatError(f"{self.path} is {kind}.")
                self.is_parquet = self._stream.peek(5).startswith(b"PAR1\x15")
                self._blocks = decoded(self._bytes(), self.reading.encoding, str(self.path))
                yield
        except (OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
            where = f" after line {self._lines_read}" if self._lines_read else ""
            reason = str(getattr(error, "strerror", None) or error).removesuffix(".")
            raise UserError(f"{self.path} cannot be read{where}: {reason}.") from None

    def _bytes(self) -> Iterator[bytes]:
        done = 0
        while block := self._stream.read(_BLOCK):
            position = self._raw.tell() if self._raw.seekable() else done + len(block)
            self.advance(position - done)
            done = position
            yield block

    @cached_property
    def head(self) -> str:
        return "".join(islice(self._blocks, 2))

    @cached_property
    def opening(self) -> list[Line]:
        """The first lines that are not blank."""
        texts = self.head.split("\n", 10 * OPENING)
        whole = texts[:-1] if len(self.head) >= _BLOCK // 4 and len(texts) > 1 else texts
        lines = (self._line(number, text) for number, text in enumerate(whole[: 10 * OPENING], 1))
        return list(islice((line for line in lines if line.text.strip()), OPENING))

    def blocks(self) -> Iterator[str]:
        return chain([self.head], self._blocks)

    def at(self, number: int) -> str:
        return f"{self.path}, line {number}"

    def _line(self, number: int, text: str) -> Line:
        # Files that were joined with `cat` have byte-order marks in the middle too.
        return Line(f"{self.path}, line {number}", text.removeprefix("\ufeff"))

    def lines(self, *, blank: bool = False) -> Iterator[Line]:
        rest = ""
        for block in chain(self.blocks(), ["\n"]):
            *texts, rest = (rest + block).split("\n")
            if len(texts[0] if texts else rest) >= MAX_RECORD:
                raise UserError(f"{self.at(self._lines_read + 1)}: {TOO_LONG}.")
            for number, text in enumerate(texts, self._lines_read + 1):
                if "\0" in text:
                    self.malformed(self.at(number), "there is a NUL byte here, so the file is damaged or not text")
                elif blank or (text and not text.isspace()):
                    yield self._line(number, text)
            self._lines_read += len(texts)

    def malformed(self, source: str, problem: object) -> None:
        if not self.reading.skip_malformed:
            raise UserError(f"{source}: {problem}. To skip and count such records, give --skip-malformed.")
        self.notes.add("malformed record(s) are skipped", f"{source}: {problem}")

    def each(self, items: Iterable[Item], parse: Callable[[Item], list[Message]]) -> Iterator[list[Message]]:
        """The messages of each item. `parse` raises ValueError for a malformed one."""
        for item in items:
            try:
                messages = parse(item)
                for message in messages:
                    _check_characters(message)
            except ValueError as problem:
                self.malformed(item.source, problem)
                continue
            if messages:
                yield messages

    def text_of(self, value: Any, source: str) -> str:
        return as_message_text(
            value, lambda: self.notes.add("part(s) of messages are not text, and are left out", source)
        )

    def chooses(self, fields: dict[str, Any]) -> bool:
        """Whether --target-if lets a record with these fields be a target."""
        if self.reading.target_if is None:
            return True
        column, wanted = self.reading.target_if
        values = [value for key, value in fields.items() if plain(key) == plain(column)]
        self.has_target_column |= bool(values)
        return any(same_value(value, wanted) for value in values)


def _check_characters(m: Message) -> None:
    try:
        f"{m.thread}{m.id}{m.parent}{m.speaker}{m.forum}{m.text}{''.join(m.knowledge)}".encode()
    except UnicodeEncodeError as error:
        if UNDECODED.match(character := error.object[error.start]):
            raise ValueError(
                f"the byte 0x{ord(character) % 256:X} is not text here: the file mixes encodings, or needs "
                "another --encoding"
            ) from None
        raise ValueError(f"this holds half of a character, {character!a}") from None
