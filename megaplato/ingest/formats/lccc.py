"""LCCC puts a space after every character or word, which nobody would want a model to write."""

import re
from collections.abc import Iterable

from megaplato.text.chinese import HAN, han_count, without_spaces_in_chinese

_SPACED_HAN = re.compile(f"[{HAN}] (?=[{HAN}])")
_SPACE_BETWEEN_CHARACTERS = re.compile(r"(?<!\S\S)(?<=\S) (?=\S(?!\S))")


def is_spaced(texts: Iterable[str]) -> bool:
    text = "\n".join(texts)
    return 0 < 0.3 * han_count(text) < len(_SPACED_HAN.findall(text))


def unspaced(text: str) -> str:
    return without_spaces_in_chinese(_SPACE_BETWEEN_CHARACTERS.sub("", text))
