"""Sample layouts: the ways to turn a dialogue into ids. `data.style` chooses one, and docs/data.md draws them.

A layout is a module with the three functions below, and an entry in STYLES. `thread` lacks the third, since its
lengths come from an index.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from megaplato.config import SampleLayout
from megaplato.data.layouts import plato, plato2, thread
from megaplato.data.sample import Sample, Turn
from megaplato.data.trees import Indices
from megaplato.text.tokenizers import Tokenizer

STYLES = {"plato2": plato2, "plato": plato, "thread": thread}


def delimiters(layout: SampleLayout, tokenizer: Tokenizer) -> tuple[int, int]:
    """The ids that open and close a response."""
    return STYLES[layout.style].delimiters(tokenizer)


def lay_out(
    history: Iterable[Turn], reply: Turn, knowledge: Sequence[list[int]], layout: SampleLayout, tokenizer: Tokenizer
) -> Sample | None:
    """The sample for a reply, or None if no turn of its context fits.

    `history` runs from the newest turn backwards. PLATO's layouts read only as much of it as fits.
    """
    return STYLES[layout.style].lay_out(history, reply, knowledge, layout, tokenizer)


def prefix_lengths(nodes: np.ndarray, replies: Indices, layout: SampleLayout) -> Indices:
    """The `prefix` that `lay_out` would give each of a corpus's replies, or 0 for None. It reads no tokens."""
    return STYLES[layout.style].prefix_lengths(nodes, replies, layout)
