"""The position of a piece of PII in a text."""

from typing import NamedTuple


class PiiSpan(NamedTuple):
    kind: str  # a key of `pii.KINDS`
    start: int
    end: int
    is_cued: bool = False  # whether the words around it revealed it, so that it may go unrecognised elsewhere
