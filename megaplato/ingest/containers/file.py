"""An input file, however it was saved, and what becomes of its malformed records.

Bytes are decompressed and decoded a block at a time. The first blocks are kept as `head`, from which the format is
recognised; `lines` and `blocks` then start again from the top. The file itself is read only once, so it may be a pipe.
"""

import bz2
import gzip
import io
import lzma
import os
import re
import sys
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from megaplato.errors import UserError
from megaplato.ingest.containers.archives import Archive, Workbook, open_stored
from megaplato.ingest.containers.encodings import decoded
from megaplato.ingest.notes import Notes
from megaplato.ingest.options import ReadOptions

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MAX_RECORD = 16_000_000  # characters
TOO_LONG = f"a record must be shorter than {MAX_RECORD:,} characters"
OPENING = 1000  # the lines or records from which a format is recognised
OPENING_BYTES = 2**25  # long records make a shorter opening, which still has room for two of the longest

_BLOCK = 2**20
# By its first bytes, what opens each kind of compressed file.
_COMPRESSIONS: dict[bytes, Any] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d1AY": bz2.open,
    rb"\xfd7zXZ": lzma.open,
    # Pushshift's dumps need a window of 2 GB, far above the default limit.
    rb"\(\xb5/\xfd|[P-_]\*M\x18": partial(zstd.open, options={zstd.DecompressionParameter.window_log_max: 31}),
}
# By their first bytes, files that must be unpacked or exported first.
_NOT_TEXT = {
    rb"PK\x03\x04": "a document, or a zip that is in a pipe or packed again. Save it as text, or unpack it",
    rb"\xd0\xcf\x11\xe0": "a workbook that is in a pipe or packed again. Name the workbook itself",
    rb"SQLite format": "a database. Export its messages as CSV",
    rb"(?s).{257}ustar": "a tar archive. Unpack it",
    rb"version https://git-lfs": "a Git LFS pointer. Fetch the file itself with `git lfs pull`",
}


class UnknownFormatError(UserError):
    """The error for a file that may not be meant as dialogue at all."""


class NoTextError(UnknownFormatError):
    """The error for a file that is empty or binary, as the pictures of an export are."""


class Line(NamedTuple):
    source: str  # the file and line, for messages to the user
    text: str
    cells: list[str] | None = None  # set for a row of a sheet, whose text is these with tabs between them


class Record(NamedTuple):
    source: str  # the file and line, for messages to the user
    value: Any  # a JSON value, or a row as a dictionary
    split: str | None = None  # set if the record is in a JSON array that is named after a split
    is_typed: bool = True  # False for a row of a CSV or TSV file, whose every cell is a string
    outer: dict[str, Any] | None = None  # of the JSON object that holds its array, the members that came before
    key: str | None = None  # under which that object holds the array
    holder: str = ""  # names that array, if it is inside another record
    merged: Collection[str] = ()  # in a sheet, the columns whose cells are merged with those above

    def has(self, *keys: str) -> bool:
        """Returns whether it is an object with all these keys."""
        return isinstance(self.value, dict) and all(key in self.value for key in keys)


class _LimitedReader(io.RawIOBase):
    """Reads a file no further than a limit, and counts the bytes."""

    def __init__(self, file: Any, limit: int | None) -> None:
        self._file = file
        self._limit = limit
        self.position = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        room = None if self._limit is None else self._limit - self.position
        count = self._file.readinto(memoryview(buffer)[:room]) or 0
        self.position += count
        return count


@dataclass
class InputFile:
    """A file to read, with the options for it. Its content is available only inside `opened`."""

    path: Path
    reading: ReadOptions
    notes: Notes
    advance: Callable[[int], None] = lambda _: None  # told of the bytes that are read from the disk
    # The file's size when the command began, beyond which nothing is read. Otherwise `convert chats | tee chats/all`
    # would never end.
    size: int | None = None
    archive: Archive | None = None  # the zip or workbook that it is in

    @cached_property
    def name(self) -> str:
        """Returns the path as text that can be stored and printed, with any bytes that are not UTF-8 escaped."""
        return os.fsencode(self.path).decode(errors="backslashreplace")

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Opens the file. A failure to read it, anywhere in the block, becomes a UserError."""
        self._lines_read = 0
        self.bytes_read = 0  # after decompression
        self.is_parquet = False
        if isinstance(self.archive, Workbook):
            self.opening = list(islice(self.lines(), OPENING))
            self._blocks: Iterator[str] = (f"{line.text}\n" for line in self.lines(blank=True))
            self.head = "".join(islice(self._blocks, OPENING))
            self.advance(self.size or 0)
            yield
            return
        try:
            with ExitStack() as stack:
                self._raw = _LimitedReader(stack.enter_context(open_stored(self.path, self.archive)), self.size)
                self._stream = io.BufferedReader(self._raw)
                for magic, decompress in _COMPRESSIONS.items():
                    if re.match(magic, self._stream.peek(8)):
                        self._stream = stack.enter_context(decompress(self._stream))
                for magic, kind in _NOT_TEXT.items():
                    if re.match(magic, self._stream.peek(512)):
                        raise UnknownFormatError(f"{self.name} is {kind}.")
                self.is_parquet = self._stream.peek(5).startswith(b"PAR1\x15")
                is_mail = self._stream.peek(5).startswith(b"From ")  # each part of a mail names its own encoding
                encoding = self.reading.encoding or ("utf-8" if is_mail else None)
                self._blocks = decoded(self._bytes(), encoding, self.name)
                yield
        except (
            OSError,
            EOFError,
            UnicodeError,
            zlib.error,
            lzma.LZMAError,
            zstd.ZstdError,
            zipfile.BadZipFile,
        ) as error:
            where = f" after line {self._lines_read}" if self._lines_read else ""
            reason = str(getattr(error, "strerror", None) or error).removesuffix(".")
            raise UserError(f"{self.name} cannot be read{where}: {reason}.") from None

    def _bytes(self) -> Iterator[bytes]:
        done = 0
        while block := self._stream.read(_BLOCK):
            self.advance(self._raw.position - done)
            done = self._raw.position
            self.bytes_read += len(block)
            yield block
        if self.size is not None and self.path.exists() and self.path.stat().st_size > self.size:
            self.notes.add("file(s) have grown since this command began, and the new part is not read", self.name)

    @cached_property
    def head(self) -> str:
        """Returns the first two blocks of text."""
        return "".join(islice(self._blocks, 2))

    @cached_property
    def opening(self) -> list[Line]:
        """Returns the first lines that are not blank."""
        texts = self.head.split("\n", 10 * OPENING)
        if len(self.head) >= _BLOCK // 4 and len(texts) > 1:
            texts.pop()  # the head may end inside this line
        lines = (self._line(number, text) for number, text in enumerate(texts[: 10 * OPENING], 1))
        return list(islice((line for line in lines if line.text.strip()), OPENING))

    def blocks(self) -> Iterator[str]:
        """Returns all the text, from the top, in blocks that may end anywhere."""
        return chain([self.head], self._blocks)

    def at(self, number: int) -> str:
        """Returns the `source` of the line with this number."""
        return f"{self.name}, line {number}"

    def _line(self, number: int, text: str) -> Line:
        # Files that were joined with `cat` have byte-order marks in the middle too.
        return Line(self.at(number), text.removeprefix("\ufeff"))

    def lines(self, *, blank: bool = False) -> Iterator[Line]:
        """Yields every line from the top, without its line end. Blank ones are left out, unless `blank`."""
        if isinstance(self.archive, Workbook):
            rows = enumerate(self.archive.rows(self.path), 1)
            lines = (Line(self.at(number), "\t".join(cells), cells) for number, cells in rows)
            yield from (line for line in lines if blank or line.text.strip())
            return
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

    def passages(self, opens: Callable[[str], object], limit: int = MAX_RECORD) -> Iterator[Line]:
        """Yields each line that `opens`, joined with the lines up to the next. The first may not be such a line."""
        texts: list[str] = []
        source = ""
        size = 0
        for line in self.lines(blank=True):
            if not source or opens(line.text):
                if any(map(str.strip, texts)):
                    yield Line(source, "\n".join(texts))
                texts = []
                source = line.source
                size = 0
            texts.append(line.text)
            size += len(line.text) + 1
            if size >= limit:
                raise UserError(f"{source}: a record must be shorter than {limit:,} characters.")
        if any(map(str.strip, texts)):
            yield Line(source, "\n".join(texts))

    def whole_text(self) -> str:
        """Returns all the text, which must be no longer than a record."""
        return "".join(passage.text for passage in self.passages(lambda _: False))

    def malformed(self, source: str, problem: object) -> None:
        """Stops the command or, with --skip-malformed, counts the record."""
        if not self.reading.skip_malformed:
            raise UserError(f"{source}: {problem}. To skip and count such records, give --skip-malformed.")
        self.notes.add("malformed record(s) are skipped", f"{source}: {problem}")
