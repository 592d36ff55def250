"""Helpers for Chinese, which has no spaces between its words."""

import re
from collections.abc import Iterable

# Ranges of characters, for use between the brackets of a regular expression.
HAN = "\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"
CHINESE = f"{HAN}\u2e80-\u33ff\uff00-\uffef“”‘’…—"  # with its punctuation

_HAN = re.compile(f"[{HAN}]")
_SPACE_BESIDE_CHINESE = re.compile(f"(?<=[{CHINESE}]) | (?=[{CHINESE}])")


def han_count(text: str) -> int:
    """Returns the number of Chinese characters, not counting punctuation."""
    return 0 if text.isascii() else len(_HAN.findall(text))


def is_partly_chinese(texts: Iterable[str]) -> bool:
    """Returns whether over a tenth of their characters are Chinese."""
    text = "".join(texts)
    return 10 * han_count(text) > len(text)


def without_spaces_in_chinese(text: str) -> str:
    """Removes each space beside a Chinese character or its punctuation, if the text has any Chinese."""
    return _SPACE_BESIDE_CHINESE.sub("", text) if _HAN.search(text) else text
