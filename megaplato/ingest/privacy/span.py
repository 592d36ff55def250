"""Where a detail stands in a text."""

from typing import NamedTuple


class Span(NamedTuple):
    kind: str  # a key of `details.KINDS`
    start: int
    end: int
    is_cued: bool = False  # whether the words around it gave it away, so that it may not be known by itself elsewhere
