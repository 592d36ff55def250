"""Lists the tiles of the mask that are not empty, so that the kernels can skip the others.

A sample's queries and keys are each cut into tiles from its first row. The queries that see a tile of keys are
consecutive. The keys that a tile of queries sees are not, in a tree: they are its own rows and their ancestors.
"""

from typing import NamedTuple

import numpy as np

from ..launching import tiles
from .packing import Packing


class TileVisits(NamedTuple):
    """Lists the key tiles that each query tile sees, like a sparse matrix in CSR format.

    Every sample is given as many query tiles as the longest has.
    """

    offsets: np.ndarray  # [samples x tiles + 1]: where each tile's visits start, and where the last one's end
    first_keys: np.ndarray  # [visits]: where the visited tile starts, among its sample's keys


def _concatenated_ranges(counts: np.ndarray) -> np.ndarray:
    """Concatenates `arange(count)` for each count, so [2, 3] gives [0, 1, 0, 1, 2]."""
    return np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)


def visits(packing: Packing, query_tile: int, key_tile: int) -> TileVisits:
    query_starts, queries, key_starts, keys = np.array(packing.spans).T
    # For each tile of keys: its sample, its start there, and the sample's queries that see any of it.
    key_tiles = -(-keys // key_tile)
    samples = np.repeat(np.arange(len(keys)), key_tiles)
    first_keys = _concatenated_ranges(key_tiles) * key_tile
    first = np.minimum.reduceat(packing.first, key_starts[samples] + first_keys) - query_starts[samples]
    end = np.maximum.reduceat(packing.end, key_starts[samples] + first_keys) - query_starts[samples]

    # For each visit, the tile of queries that makes it.
    tiles_per_sample = tiles(int(queries.max()), query_tile)
    counts = np.where(first < end, (end - 1) // query_tile + 1 - first // query_tile, 0)
    visitors = np.repeat(samples * tiles_per_sample + first // query_tile, counts) + _concatenated_ranges(counts)
    order = visitors.argsort(kind="stable")
    offsets = visitors[order].searchsorted(np.arange(len(keys) * tiles_per_sample + 1))
    return TileVisits(offsets, np.repeat(first_keys, counts)[order])
