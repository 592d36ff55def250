"""Turns bytes into text. chardet names the code page of a file that is not UTF-8."""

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
_UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
# What else chardet chooses from. Given few accents or characters, rarer ones would win over Windows-1252 and GB18030.
_CODE_PAGES = (
    *("gb18030", "big5", "cp932", "euc-jp", "cp949"),
    *("cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257", "cp874"),
    *("koi8-r", "cp866", "cp850", "mac-roman", "iso8859-2"),
)
# From a byte beyond ASCII to its line's end or, in a long line, to a byte that is never part of a longer character.
_BEYOND_ASCII = re.compile(rb"[\x80-\xff][^\n]{0,200}[^\x00-\x2f]*")
_SAMPLE_PASSAGES = 200
_LEAD_IN = 40  # bytes
# Numbers and punctuation say nothing of the language. Knover's 0x01 would be taken for a sign of binary data.
_NO_WORDS = re.compile(rb"(?<![\x80-\xff])[\x00-\x40]{2,}|\x01")
_LATIN_IN_UTF8 = re.compile(rb"(?<![\x80-\xff])(?:\xc3[\xa0-\xbf]|\xe2\x80[\x90-\xa6])[a-z]")  # an accent or apostrophe
_WESTERN = "Windows-1252"
_COMMONEST = (_WESTERN, "GB18030")  # they get a head start
_IN_ENGLISH = "‘’“”–—…•£€°®™©é\xa0".encode(_WESTERN)  # chardet knows no language by these alone
_FEW_BYTES = 20  # beyond ASCII; with fewer, the likeliest code page must be clearly ahead
_CLEARLY_AHEAD = 1.2  # times the confidence of the next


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
    if block.startswith(_BYTE_ORDER_MARKS) or b"\0" in block:  # UTF-16 cannot be cut into passages
        return chardet.detect(block, include_encodings=_UNICODE, no_match_encoding="utf-8")["encoding"] or "utf-8"
    # Plain ASCII would drown the evidence, so only the passages that are not are looked at.
    passages = list(islice(_passages(block), _SAMPLE_PASSAGES))
    sample = _NO_WORDS.sub(b" ", b"\n".join(passages))
    if _is_mostly_utf8(sample):  # a stray byte is then refused by its line, and garbles no other
        return "utf-8"
    encoding = _WESTERN if sample.translate(None, _IN_ENGLISH).isascii() else _code_page(sample, name)
    if encoding == _WESTERN and _LATIN_IN_UTF8.search(sample):
        raise UserError(f"{name} mixes UTF-8 with {encoding}. Save its parts in one encoding, or give --encoding.")
    if encoding != "utf-8":
        log.info("%s is not UTF-8, and is read as %s: %s.", name, encoding, _shown(passages[0], encoding))
    return encoding


def _code_page(sample: bytes, name: str) -> str:
    """Asks chardet, and stops if two code pages are about as likely and give different texts."""
    guesses = chardet.detect_all(sample, ignore_threshold=True, include_encodings=_CODE_PAGES)
    scores = {each["encoding"]: each["confidence"] for each in guesses if each["encoding"]}
    if not scores:  # it is no text
        return "utf-8"
    for common in scores.keys() & _COMMONEST:
        scores[common] *= _CLEARLY_AHEAD
    best, *others = sorted(scores, key=scores.__getitem__, reverse=True)
    text = sample.decode(best, "replace")
    rival = next((other for other in others if sample.decode(other, "replace") != text), None)
    margin = _CLEARLY_AHEAD if sum(byte > 127 for byte in sample) < _FEW_BYTES else 1
    if rival and scores[best] <= margin * scores[rival]:
        passage = max(sample.split(b"\n"), key=lambda each: _shown(each, best) != _shown(each, rival))
        raise UserError(
            f"{name} is not UTF-8, and too little shows what it is. Give --encoding {best} to read "
            f"{_shown(passage, best)}, or --encoding {rival} to read {_shown(passage, rival)}, or name another."
        )
    return best


def _is_mostly_utf8(sample: bytes) -> bool:
    """Whether UTF-8 gives at least as many characters beyond ASCII as it leaves bytes unread."""
    text = sample.decode(errors="surrogateescape")
    return len(text) - len(text.encode("ascii", "ignore")) >= 2 * len(UNDECODED.findall(text))


def _shown(passage: bytes, encoding: str) -> str:
    return repr(passage.decode(encoding, "replace").strip()[: 2 * _LEAD_IN])


def _passages(block: bytes) -> Iterator[bytes]:
    """Each with the words that lead up to it, which show its language."""
    end = 0
    for found in _BEYOND_ASCII.finditer(block):
        yield block[max(end, found.start() - _LEAD_IN) : found.end()]
        end = found.end()
