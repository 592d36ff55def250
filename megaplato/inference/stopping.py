"""Decides where a reply's text ends: before the first stop string, and never in the middle of a character."""

from collections.abc import Sequence

_REPLACEMENT_CHARACTER = "\ufffd"  # what an incomplete UTF-8 sequence decodes to


def final_text(text: str, stops: Sequence[str]) -> str:
    """Returns the text to show for a reply that has ended or was cut off."""
    text = text.rstrip(_REPLACEMENT_CHARACTER)
    return text[: min((text.index(stop) for stop in stops if stop in text), default=len(text))]


def settled(text: str, stops: Sequence[str]) -> str:
    """Returns the part of an unfinished reply that later tokens cannot change.

    It holds back an incomplete character, a space that a following Chinese character would remove, and anything that
    may be the beginning of a stop string.
    """
    text = text.rstrip(_REPLACEMENT_CHARACTER + " ")
    first = max(0, len(text) - max(map(len, stops), default=0))
    beginnings = (at for at in range(first, len(text)) if any(stop.startswith(text[at:]) for stop in stops))
    return text[: next(beginnings, len(text))]
