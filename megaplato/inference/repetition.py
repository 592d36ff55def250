"""Knover's penalty on candidates that repeat their context or themselves."""

import re
import unicodedata
from collections.abc import Hashable, Iterable, Sequence

from megaplato.text.chinese import HAN

PENALTY = 1000.0
_WORD = re.compile(f"[{HAN}]|[^\\s{HAN}]+")  # each Chinese character counts as a word

Trigram = tuple[Hashable, ...]


def _trigrams(items: Sequence[Hashable]) -> list[Trigram]:
    return list(zip(items, items[1:], items[2:], strict=False))


def _word_trigrams(text: str) -> list[Trigram]:
    plain = "".join(
        character for character in unicodedata.normalize("NFKD", text) if not unicodedata.combining(character)
    )
    return _trigrams(_WORD.findall(plain.lower()))


def trigrams_of(context: Iterable[str]) -> set[Trigram]:
    return {trigram for text in context for trigram in _word_trigrams(text)}


def repeats(text: str, token_ids: Sequence[int], context: set[Trigram]) -> bool:
    """Returns whether a reply shares a word trigram with its context, or repeats a trigram of words or of tokens."""
    words = _word_trigrams(text)
    if not context.isdisjoint(words):
        return True
    return any(len(set(own)) < len(own) for own in (words, _trigrams(token_ids)))
