"""Finds out how a text file is encoded."""

import codecs
import io
import logging
import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from megaplato.errors import UserError

log = logging.getLogger(__name__)

# UTF-32's little-endian mark begins like UTF-16's, so it comes first.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_FOREIGN = re.compile("[^\x00-\x7f]")
UNDECODED = re.compile("[\udc80-\udcff]")
# What Windows-1252 makes of other code pages: strings of accents, or a sign or a capital inside a word.
_NOT_WESTERN = re.compile("[À-ÿ]{4}|[^\x00-\x7f]{6}|[a-z][À-Þ¡-³¶¸-¿ŠŒŽŸƒ†‡ˆ‰˜][a-z]|[a-z][À-ÞŠŽŸ]")
_EAST_ASIAN = {"big5", "big5hkscs", "cp950", "cp932", "shift_jis", "euc_jp", "euc_jis_2004", "cp949", "euc_kr"}
_ENOUGH_TO_JUDGE = 200  # bytes beyond ASCII


def decoded(blocks: Iterator[bytes], encoding: str | None, name: str) -> Iterator[str]:
    """Text with \\n for every line end. Bad bytes stay, as lone surrogates, so that an error can name their line."""
    first = next(blocks, b"")
    marked = next((known for mark, known in _BYTE_ORDER_MARKS.items() if first.startswith(mark)), None)
    encoding = marked or encoding or _utf16(first)
    decoder = codecs.getincrementaldecoder(encoding)("surrogateescape") if encoding else None
    line_ends = io.IncrementalNewlineDecoder(None, translate=True)
    for block in chain([first], blocks):
        if decoder is None and not block.isascii():  # until here, any of the encodings would do
            block += next(blocks, b"")
            decoder = codecs.getincrementaldecoder(_guess(block, name))("surrogateescape")
        yield line_ends.decode(decoder.decode(block) if decoder else block.decode("ascii"))
    yield line_ends.decode(decoder.decode(b"", final=True) if decoder else "", final=True)


def listed_in(path: Path) -> list[str]:
    """The entries of a small file that has one on each line."""
    try:
        text = "".join(decoded(iter([path.expanduser().read_bytes()]), None, str(path)))
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from None
    return [line.strip() for line in text.encode(errors="replace").decode().split("\n") if line.strip()]


def _utf16(block: bytes) -> str | None:
    """Recognises UTF-16 that has no byte-order mark, by the zero byte of each line end."""
    for encoding in "utf-16-le", "utf-16-be":
        text = block[: len(block) // 2 * 2].decode(encoding, "replace")
        if b"\0" in block and "\0" not in text and "\ufffd" not in text[:-1] and re.search("[\n\r\t{]", text):
            return encoding
    return None


def _guess(block: bytes, name: str) -> str:
    as_utf8 = _decode(block, "utf-8")
    # Mostly UTF-8 is UTF-8 with some broken lines.
    if ((bad := len(UNDECODED.findall(as_utf8))) <= 1 and len(as_utf8) < len(block)) or b"\0" in block:
        return "utf-8"
    if 2 * bad <= len(_FOREIGN.findall(as_utf8)):
        return "utf-8"
    import charset_normalizer  # slow, and seldom needed

    best = charset_normalizer.from_bytes(block[: block.rfind(b"\n") + 1] or block).best()
    other = best.encoding if best and bad >= _ENOUGH_TO_JUDGE else None
    # On little text the library confuses code pages, so it only has a veto.
    if other not in _EAST_ASIAN:
        for encoding, is_plausible in ("gb18030", _is_chinese), ("cp1252", _is_western):
            if not UNDECODED.search(text := _decode(block, encoding)) and is_plausible(text):
                log.info("%s is not UTF-8, and is read as %s. If that is wrong, give --encoding.", name, encoding)
                return encoding
    raise UserError(
        f"{name} is not UTF-8, UTF-16, GB18030 or Windows-1252 text. If it is text, name its encoding: "
        f"perhaps --encoding {other or 'cp1250'}."
    )


def _decode(block: bytes, encoding: str) -> str:
    """Decodes a block that may end inside a character."""
    return codecs.getincrementaldecoder(encoding)("surrogateescape").decode(block)


def _is_chinese(text: str) -> bool:
    """Most of it is punctuation, everyday characters or emoji."""
    codes = [character.encode("gb18030") for character in _FOREIGN.findall(text)[:10_000]]
    usual = [
        len(c) == 4 or (c[1] > 0xA0 and (0xA1 <= c[0] <= 0xA3 or c[0] == 0xA8 or 0xB0 <= c[0] <= 0xD7)) for c in codes
    ]
    return sum(usual) > 0.6 * len(usual)


def _is_western(text: str) -> bool:
    return len(_NOT_WESTERN.findall(text)) <= 0.02 * len(_FOREIGN.findall(text))
