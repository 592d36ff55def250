"""Reads the shape of the trees from a packing's mask."""

import numpy as np

from ..attention.packing import Packing


def parents_of(packing: Packing) -> np.ndarray:
    """Returns the index of each token's parent, which is -1 for a root."""
    count = len(packing.end)
    indices = np.arange(count)
    if not np.array_equal(packing.first, indices):
        raise ValueError("A recurrence needs trees or causal samples, with a query for every token.")
    # A token's ancestors are the earlier tokens whose subtrees have not ended.
    depths = indices - np.sort(packing.end).searchsorted(indices, side="right")
    # The order is depth first, so a token's parent is the last one before it that is one level higher.
    places = depths * count + indices
    order = places.argsort()
    return np.where(depths > 0, order[places[order].searchsorted(places - count) - 1], -1)
