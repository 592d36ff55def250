"""How a corpus stores its reply trees: one array of nodes, each of which points to its parent.

A node is a message or a sentence of knowledge. A message points to the last sentence of its knowledge, and each
sentence has the one before it as its parent. So a context and its knowledge are both read by climbing to a root.
"""

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]

NONE = -1  # in place of a parent, knowledge, a speaker or a role
INDEX = np.dtype("<i8")
NODE = np.dtype(
    [
        ("start", INDEX),  # of its tokens, in the corpus's one array of them
        ("parent", INDEX),
        ("knowledge", INDEX),
        ("length", "<i4"),  # in tokens
        ("speaker", "<i4"),  # a hash of the name
        ("role", "<i2"),  # if the source gave one
    ]
)


def climb(
    nodes: np.ndarray, starts: Indices, room: Indices, max_nodes: int | None = None, max_length: int | None = None
) -> tuple[Indices, Indices]:
    """Walks from all `starts` towards their roots at once, and takes whole nodes for as long as they fit in `room`.

    A node costs its tokens, or `max_length` of them, and one closing token. Returns, for each start, the tokens that
    were taken, and the first node that did not fit or else NONE.
    """
    used = np.zeros_like(room)
    misfit = np.full_like(room, NONE)
    climbing = np.flatnonzero(starts != NONE)  # the walks that are still going
    at = starts[climbing]
    depth = 0
    while len(climbing) and depth != max_nodes:
        here = nodes[at]
        lengths = here["length"] if max_length is None else np.minimum(here["length"], max_length)
        needed = used[climbing] + lengths + 1
        fits = needed <= room[climbing]
        used[climbing[fits]] = needed[fits]
        misfit[climbing[~fits]] = at[~fits]
        goes_on = fits & (here["parent"] != NONE)
        climbing = climbing[goes_on]
        at = here["parent"][goes_on]
        depth += 1
    return used, misfit
