"""Turns bytes into text. chardet names the code page of a file that is not UTF-8."""

import codecs
import io
import logging
import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import chardet

from megaplato.errors import UserError

log = logging.getLogger(__name__)

UNDECODED = re.compile("[\udc80-\udcff]")
_BYTE_ORDER_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
_UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
# What else chardet chooses from. Given few accents or characters, rarer ones would win over Windows-1252 and GB18030.
_CODE_PAGES = (
    *("gb18030", "big5", "cp932", "euc-jp", "cp949"),
    *("cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257", "cp874"),
    *("koi8-r", "cp866", "cp850", "mac-roman", "iso8859-2"),
)
# Long runs of ASCII, numbers and punctuation say nothing of the code page, and would drown what does.
_NO_EVIDENCE = re.compile(rb"(?<=[\x00-\x7f]{20})[\x00-\x7f]+(?=[\x00-\x7f]{20})|(?<![\x80-\xff])[\x00-\x40]{2,}|\x01")
_LATIN_IN_UTF8 = re.compile(rb"(?<![\x80-\xff])(?:\xc3[\xa0-\xbf]|\xe2\x80[\x90-\xa6])[a-z]")  # an accent or apostrophe
_WESTERN = "Windows-1252"
_IN_ENGLISH = "‘’“”–—…•£€°®™©é\xa0".encode(_WESTERN)  # chardet knows no language by these alone
_HEAD_STARTS = {_WESTERN: 1.5, "GB18030": 1.5}  # factors of confidence, for the commonest code pages
_FEW_BYTES = 20  # beyond ASCII. With fewer, the likeliest code page must be clearly ahead
_CLEARLY_AHEAD = 1.2  # times the confidence of the next


def decoded(blocks: Iterator[bytes], encoding: str | None, name: str) -> Iterator[str]:
    """Yields text with \\n for every line end. Bad bytes stay as lone surrogates, so an error can name their line."""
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
    """Returns the entries of a small file that has one on each line."""
    try:
        text = "".join(decoded(iter([path.expanduser().read_bytes()]), None, str(path)))
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from None
    return [line.strip() for line in text.encode(errors="replace").decode().split("\n") if line.strip()]


def _decoder(encoding: str) -> codecs.IncrementalDecoder:
    return codecs.getincrementaldecoder(encoding)("surrogateescape")


def _detected(block: bytes, name: str) -> str:
    if block.startswith(_BYTE_ORDER_MARKS) or b"\0" in block:
        return chardet.detect(block, include_encodings=_UNICODE, no_match_encoding="utf-8")["encoding"] or "utf-8"
    as_utf8 = block.decode(errors="ignore")
    stray_bytes = len(block) - len(as_utf8.encode())
    if stray_bytes <= len(as_utf8) - len(block.decode("ascii", "ignore")):
        return "utf-8"  # a stray byte is then refused by its line, and garbles no other
    text = _NO_EVIDENCE.sub(b" ", block)
    encoding = _WESTERN if text.translate(None, _IN_ENGLISH).isascii() else _code_page(text, block, name)
    if encoding == _WESTERN and _LATIN_IN_UTF8.search(text):
        raise UserError(f"{name} mixes UTF-8 with {encoding}. Save its parts in one encoding, or give --encoding.")
    if encoding != "utf-8":
        log.info("%s is not UTF-8, and is read as %s: %s.", name, encoding, _shown(block, encoding))
    return encoding


def _code_page(text: bytes, block: bytes, name: str) -> str:
    """Asks chardet, and stops if two code pages are about as likely and give different texts."""
    guesses = chardet.detect_all(text, ignore_threshold=True, include_encodings=_CODE_PAGES)
    scores = {each["encoding"] or "utf-8": each["confidence"] for each in guesses}  # None is for what is no text
    scores = {encoding: score * _HEAD_STARTS.get(encoding, 1) for encoding, score in scores.items()}
    best, *others = sorted(scores, key=scores.__getitem__, reverse=True)
    rival = next((other for other in others if text.decode(other, "replace") != text.decode(best, "replace")), None)
    if rival and sum(byte > 127 for byte in text) < _FEW_BYTES and scores[best] <= _CLEARLY_AHEAD * scores[rival]:
        raise UserError(
            f"{name} is not UTF-8, and too little shows what it is. Give --encoding {best} to read "
            f"{_shown(block, best)}, or --encoding {rival} to read {_shown(block, rival)}, or name another."
        )
    return best


def _shown(block: bytes, encoding: str) -> str:
    """Returns the first passage that is not ASCII, as this encoding reads it."""
    start = len(block) - len(block.lstrip(bytes(range(128))))
    return repr(block[max(0, start - 40) : start + 80].decode(encoding, "ignore").strip())
