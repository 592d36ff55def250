"""Where a reply's text ends: before the first stop text, and never in the middle of a character."""

from collections.abc import Sequence

_HALF_CHARACTER = "\ufffd"  # what some of a character's bytes decode to


def final_text(text: str, stops: Sequence[str]) -> str:
    """What is shown of a reply that has ended or was cut off."""
    text = text.rstrip(_HALF_CHARACTER)
    return text[: min((text.index(stop) for stop in stops if stop in text), default=len(text))]


def settled(text: str, stops: Sequence[str]) -> str:
    """The part of an unfinished reply that later tokens cannot change.

    Its end may be half a character, a space that Chinese would close up, or the beginning of a stop text.
    """
    text = text.rstrip(_HALF_CHARACTER + " ")
    first = max(0, len(text) - max(map(len, stops), default=0))
    beginnings = (at for at in range(first, len(text)) if any(stop.startswith(text[at:]) for stop in stops))
    return text[: next(beginnings, len(text))]
