"""Splits trees into chunks, within which the delta rule needs no loop.

A chunk holds at most `SIZE` tokens, and all of its topmost tokens have one parent, which is its *entry*. So it starts
from a single state. Sibling branches share a chunk, and so do small trees. Every chunk except one is at least half
full.

With a size of 3, this tree has three chunks in two levels:

    0 - 1 - 2 - 3 - 4        level 0:  [0 1]
         \\- 5                level 1:  [2 3 4] and [5 6], whose entry is token 1
         \\- 6

A chunk has `SIZE` *slots*, however many tokens it holds. The padding slots see no other slot, and no other slot sees
them.
"""

from collections import defaultdict
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from ..attention.packing import Packing
from .ancestry import parents_of

SIZE = 64


class TreeChunks(NamedTuple):
    """Holds the chunks of a packing, ordered by level. A chunk's entry is in a chunk of the level before."""

    levels: list[int]  # how many chunks each level has
    indices: Tensor  # [chunks x SIZE]: the index of the token in each slot
    slots: Tensor  # [tokens]: the slot of each token
    visible: Tensor  # [chunks, SIZE, SIZE]: whether the second slot is the first, or an ancestor of it
    entries: Tensor  # [chunks after level 0]: the slot of each one's entry
    sources: Tensor  # [chunks after level 0]: the chunk that has that slot, counted from the first of its level

    @classmethod
    def of(cls, packing: Packing, device: torch.device) -> Self:
        parents = parents_of(packing)
        levels = _by_level(_cut(parents.tolist()), parents)
        chunks = [chunk for level in levels for chunk in level]
        counts = [len(level) for level in levels]
        indices = np.array([chunk + chunk[:1] * (SIZE - len(chunk)) for chunk in chunks])
        is_used = np.arange(SIZE) < np.array([len(chunk) for chunk in chunks])[:, None]
        slots = np.empty_like(parents)
        slots[indices[is_used]] = np.flatnonzero(is_used)
        visible = (indices[:, None] <= indices[:, :, None]) & (indices[:, :, None] < packing.end[indices][:, None])
        visible = visible & is_used[:, None] & is_used[:, :, None] | np.eye(SIZE, dtype=bool)
        entries = slots[parents[indices[counts[0] :, 0]]]
        firsts = np.repeat(np.cumsum(counts) - counts, counts)  # the first chunk of each chunk's level
        sources = entries // SIZE - firsts[entries // SIZE]
        arrays = indices.flatten(), slots, visible, entries, sources
        return cls(counts, *(torch.from_numpy(each).to(device, non_blocking=True) for each in arrays))


def _cut(parents: list[int]) -> list[list[int]]:
    """Returns each chunk's token indices, sorted. Chunks grow from the leaves up, until they are full."""
    chunks = []
    branches: dict[int, list[list[int]]] = defaultdict(list)  # by token, those below it that are in no chunk yet
    for index in reversed(range(len(parents))):
        *full, smallest = _packed(branches.pop(index, [[]]))
        if len(smallest) == SIZE:
            full, smallest = [*full, smallest], []
        chunks += full
        smallest.append(index)
        branches[parents[index]].append(smallest)
    return [sorted(chunk) for chunk in chunks + _packed(branches[-1])]


def _packed(branches: list[list[int]]) -> list[list[int]]:
    """Joins sibling branches into groups of at most `SIZE` tokens, by first fit. The smallest group comes last."""
    if len(branches) == 1:
        return branches
    groups: list[list[int]] = []
    for branch in sorted(branches, key=len, reverse=True):
        if group := next((each for each in groups if len(each) + len(branch) <= SIZE), None):
            group += branch
        else:
            groups.append(branch)
    return sorted(groups, key=len, reverse=True)


def _by_level(chunks: list[list[int]], parents: np.ndarray) -> list[list[list[int]]]:
    levels = defaultdict(list)
    level_of = np.full(len(parents) + 1, -1)  # by token. The last is for the parent of the roots
    for chunk in sorted(chunks):
        level = level_of[chunk] = level_of[parents[chunk[0]]] + 1
        levels[level].append(chunk)
    return list(levels.values())
