"""Where a detail stands in a text."""

from typing import NamedTuple


class Span(NamedTuple):
    kind: str  # a key of `details.KINDS`
    start: int
    end: int
    is_cued: bool = False  # whether only the words around it gave it away, so that it is not known by itself elsewhere
