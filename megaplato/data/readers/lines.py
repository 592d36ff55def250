"""Opens text files however they were saved: compressed or not, with any byte-order mark and any line ends."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from megaplato.errors import UserError

MAX_LINE = 16_000_000

_COMPRESSIONS: dict[bytes, Any] = {rb"\x1f\x8b": gzip.open, rb"BZh\d1AY": bz2.open, rb"\xfd7zXZ": lzma.open}
# UTF-32's little-endian mark begins like UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_UNDECODED = re.compile("[\udc80-\udcff]")


class Line(NamedTuple):
    source: str
    text: str

    def error(self, problem: str) -> UserError:
        return UserError(f"{self.source}: {problem}")


def read_lines(path: Path, encoding: str) -> Iterator[Line]:
    """The lines that are not blank. A byte-order mark overrules `encoding`."""
    number = 0
    try:
        with ExitStack() as stack:
            stream = stack.enter_context(path.open("rb"))
            for magic, decompress in _COMPRESSIONS.items():
                if re.match(magic, stream.peek(8)):
                    stream = stack.enter_context(decompress(stream))
            encoding = next((name for mark, name in _MARKS.items() if stream.peek(4).startswith(mark)), encoding)
            # Bad bytes are kept, so that the error can name their line.
            text = io.TextIOWrapper(stream, encoding, errors="surrogateescape")
            while raw := text.readline(MAX_LINE):
                number += 1
                # Files that were joined with `cat` have marks in the middle too.
                line = Line(f"{path}, line {number}", raw.removeprefix("\ufeff").removesuffix("\n"))
                if "\0" in raw:
                    raise line.error("there is a NUL byte here. If the file is UTF-16, give --encoding utf-16-le.")
                if _UNDECODED.search(raw):
                    raise line.error(
                        f"this is not {encoding} text. If it is text, name its encoding: for example "
                        "--encoding gb18030 or --encoding cp1252."
                    )
                if len(raw) == MAX_LINE:
                    raise line.error(f"a line must be shorter than {MAX_LINE:,} characters.")
                if line.text.strip():
                    yield line
    except LookupError:
        raise UserError(f"There is no text encoding named {encoding}.") from None
    except (OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError) as error:
        where = f" after line {number}" if number else ""
        raise UserError(f"{path} cannot be read{where}: {getattr(error, 'strerror', None) or error}.") from None
