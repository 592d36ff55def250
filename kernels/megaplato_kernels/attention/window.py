"""Sliding-window attention on trees, where distance is counted along a path and not between rows.

A token's depth is the number of its ancestors. A query sees a key only if its depth is below that key's limit, which is
the key's own depth plus the window. On the left is a tree, and on the right the same under a window of 2.

    depth    0 1 2 3 1 2        0 1 2 3 1 2
             x . . . . .        x . . . . .
             x x . . . .        x x . . . .
             x x x . . .        . x x . . .
             x x x x . .        . . x x . .
             x . . . x .        x . . . x .
             x . . . x x        . . . . x x
    end      6 4 4 4 6 6        5 3 4 4 6 6

Each key's `end` is first moved back to just after the last query that still sees it, so the backends skip what lies
beyond. Without a fork that is the whole mask. After one, the range can have gaps, as the first key's has, and depths
must be compared.
"""

from dataclasses import replace

import numpy as np
import torch

from .packing import Packing, Window


def _depths(packing: Packing) -> tuple[np.ndarray, np.ndarray]:
    """Returns the depths of the queries and of the keys. They follow from the mask, whichever rows have queries."""
    queries = sum(span.queries for span in packing.spans)
    is_seen = packing.first < packing.end  # The other keys are no query's ancestors, and their depths do not matter.
    # For each query, how many keys' ranges have opened by then, and how many have closed.
    opened, closed = (
        np.bincount(each[is_seen], minlength=queries + 1).cumsum() for each in (packing.first, packing.end)
    )
    # A key's ancestors are the earlier keys whose ranges are still open when its own opens.
    return (opened - closed - 1)[:queries], is_seen.cumsum() - 1 - closed[packing.first]


def _tightened_ends(packing: Packing, depths: np.ndarray, limits: np.ndarray) -> np.ndarray:
    """Returns, for each key, the row after the last query in its range that is below its limit, by binary search."""
    # least[n][i] is the least depth of the 2**n queries from i on.
    min_depths = [depths]
    while 2 * (step := 2 ** (len(min_depths) - 1)) <= len(depths):
        min_depths.append(np.minimum(min_depths[-1][:-step], min_depths[-1][step:]))
    end = packing.end
    for power in reversed(range(len(min_depths))):
        start = end - 2**power
        end = np.where((start >= packing.first) & (min_depths[power][start.clip(0)] >= limits), start, end)
    return end


def _windowed(packing: Packing, window: int) -> Packing | None:
    """Returns the packing with the window applied, or None if the window hides nothing."""
    depths, key_depths = _depths(packing)
    if depths.max() < window:
        return None
    limits = key_depths + window
    end = _tightened_ends(packing, depths, limits)
    query_ranges, *on_device = (
        torch.from_numpy(each).int().to(packing.span_tensor.device, non_blocking=True)
        for each in (np.stack([packing.first, end], 1), depths, limits)
    )
    has_gaps = (end - packing.first).sum() > np.minimum(depths + 1, window).sum()
    return replace(
        packing, end=end, query_ranges=query_ranges, plans={}, window=Window(*on_device) if has_gaps else None
    )


def windowed(packing: Packing, window: int | None) -> Packing:
    """Returns the packing with a sliding window applied.

    The result is only for a backend: do not call `grouped`, `for_queries` or `to` on it.
    """
    if window is None:
        return packing
    if window < 1:
        raise ValueError(f"a window holds at least the query's own token, so it cannot be {window}")
    if (plan := ("window", window)) not in packing.plans:
        packing.plans[plan] = _windowed(packing, window)
    return packing.plans[plan] or packing
