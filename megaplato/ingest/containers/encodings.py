"""Turns bytes into text. chardet says how a file is encoded."""

import codecs
import io
import logging
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

import chardet

from megaplato.errors import UserError

log = logging.getLogger(__name__)

UNDECODED = re.compile("[\udc80-\udcff]")
_BYTE_ORDER_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
# What chardet chooses from. Given few accents or characters, others would win over Windows-1252 and GB18030.
_ENCODINGS = (
    *("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *("gb18030", "big5", "cp932"),
    *("cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256", "cp874"),
)
# From a byte beyond ASCII to its line's end or, in a long line, to a byte that is never part of a longer character.
_BEYOND_ASCII = re.compile(rb"[\x80-\xff][^\n]{0,200}[^\x00-\x2f]*")
_SAMPLE_PASSAGES = 20
_LEAD_IN = 40  # bytes
_ROLE_MARK = b"\x01"  # Knover's, which chardet would take for a sign of binary data


def decoded(blocks: Iterator[bytes], encoding: str | None, name: str) -> Iterator[str]:
    """Text with \\n for every line end. Bad bytes stay, as lone surrogates, so that an error can name their line."""
    first = next(blocks, b"")
    is_marked = first.startswith(_BYTE_ORDER_MARKS)
    decoder = _decoder(encoding) if encoding and not is_marked else None
    line_ends = io.IncrementalNewlineDecoder(None, translate=True)
    for block in chain([first], blocks):
        if decoder is None and (not block.isascii() or b"\0" in block):  # until here, any encoding would do
            block += next(blocks, b"")
            decoder = _decoder(_detected(block, name))
        yield line_ends.decode(decoder.decode(block) if decoder else block.decode("ascii"))
    yield line_ends.decode(decoder.decode(b"", final=True) if decoder else "", final=True)


def listed_in(path: Path) -> list[str]:
    """The entries of a small file that has one on each line."""
    try:
        text = "".join(decoded(iter([path.expanduser().read_bytes()]), None, str(path)))
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from None
    return [line.strip() for line in text.encode(errors="replace").decode().split("\n") if line.strip()]


def _decoder(encoding: str) -> codecs.IncrementalDecoder:
    return codecs.getincrementaldecoder(encoding)("surrogateescape")


def _detected(block: bytes, name: str) -> str:
    """Plain ASCII would drown the evidence, so chardet sees the passages that are not. UTF-16 cannot be cut up."""
    passages = list(islice(_passages(block), _SAMPLE_PASSAGES))
    sample = block if b"\0" in block else b"\n".join(passages).replace(_ROLE_MARK, b" ")
    encoding = chardet.detect(sample, include_encodings=_ENCODINGS, no_match_encoding="utf-8")["encoding"] or "utf-8"
    if passages and not encoding.lower().startswith("utf"):
        shown = passages[0].decode(encoding, "replace").strip()[: 2 * _LEAD_IN]
        log.warning(
            "%s is not UTF-8, and is read as %s: %r. If that is garbled, give --encoding.", name, encoding, shown
        )
    return encoding


def _passages(block: bytes) -> Iterator[bytes]:
    """Each with the words that lead up to it, which show its language."""
    end = 0
    for found in _BEYOND_ASCII.finditer(block):
        yield block[max(end, found.start() - _LEAD_IN) : found.end()]
        end = found.end()
