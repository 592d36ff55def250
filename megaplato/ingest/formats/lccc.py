"""LCCC puts a space after every character or word, which nobody would want a model to write.

Its files are lists of turns or pairs, so `chats.py` and `pairs.py` read them, and call this.
"""

import re
from collections.abc import Iterable, Iterator

from megaplato.text.chinese import HAN, han_count, without_spaces_in_chinese
from megaplato.text.message import Message

_SPACED_HAN = re.compile(f"[{HAN}] (?=[{HAN}])")
_SPACE_BETWEEN_CHARACTERS = re.compile(r"(?<!\S\S)(?<=\S) (?=\S(?!\S))")


def unspaced_if_lccc(messages: Iterator[Message], format_: str | None, opening: Iterable[str]) -> Iterator[Message]:
    """Removes the spaces if --format says lccc, or if it is not given and the file's first texts are spaced."""
    if format_ == "lccc" or (format_ is None and _is_spaced(opening)):
        return map(_unspaced, messages)
    return messages


def _is_spaced(texts: Iterable[str]) -> bool:
    """Returns whether more than 30% of the Chinese characters are followed by a space and another."""
    text = "\n".join(texts)
    characters = han_count(text)
    return characters > 0 and len(_SPACED_HAN.findall(text)) > 0.3 * characters


def _unspaced(message: Message) -> Message:
    message.text = without_spaces_in_chinese(_SPACE_BETWEEN_CHARACTERS.sub("", message.text))
    return message
