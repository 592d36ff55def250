"""A shuffled order that is computed, not stored, so that any point of any epoch costs the same to reach."""

import numpy as np
from numpy.typing import NDArray

from megaplato.seeds import derive_seed

_ROUNDS = 6


def shuffled(positions: NDArray[np.int64], count: int, seed: int) -> NDArray[np.int64]:
    """Returns which of `count` items stands at each position. Epochs follow each other, each in its own order."""
    # A Feistel network is a keyed permutation of all numbers of 2 x half_bits bits. Each epoch has its own key.
    epochs, values = np.divmod(positions.astype(np.uint64), count)
    keys = _mix(epochs + derive_seed(seed, "order"))
    half_bits = max(1, ((count - 1).bit_length() + 1) // 2)
    # That range is up to four times too large, so cycle walking applies the network again to whatever lands outside.
    outside = np.arange(len(values))
    while len(outside):
        values[outside] = _feistel(values[outside], keys[outside], half_bits)
        outside = outside[values[outside] >= count]
    return values.astype(np.int64)


def random_bits(positions: NDArray[np.int64], seed: int) -> NDArray[np.uint64]:
    """Returns 64 random bits for each position."""
    return _mix(positions.astype(np.uint64) + seed)


def _feistel(values: np.ndarray, keys: np.ndarray, half_bits: int) -> np.ndarray:
    mask = (1 << half_bits) - 1
    left, right = values >> half_bits, values & mask
    for round_ in range(_ROUNDS):
        left, right = right, left ^ (_mix(keys + (right << 3) + round_) & mask)
    return (left << half_bits) | right


def _mix(x: np.ndarray) -> np.ndarray:
    """Applies SplitMix64's finaliser."""
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    return x ^ (x >> 31)
