"""Links each node of a corpus to its children. A corpus stores only parents, so the links are built on disk."""

from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from megaplato.data.corpus import Corpus
from megaplato.data.trees import INDEX, NONE
from megaplato.text.message import SPLITS

_NODES_AT_ONCE = 2**14


def _scratch_array(path: Path, dtype: DTypeLike, count: int) -> np.ndarray:
    """Returns a memory-mapped array that is full of NONE."""
    values = np.asarray(np.memmap(path, dtype, mode="w+", shape=count))
    values[:] = NONE
    return values


class Forest:
    """Holds each node's first child, next sibling and split, in scratch files."""

    def __init__(self, corpus: Corpus, scratch: Path) -> None:
        count = len(corpus.nodes) + 1  # the last place, which NONE indexes, stands for the parent of all roots
        self._first_child = _scratch_array(scratch / "children", INDEX, count)
        self._next_sibling = _scratch_array(scratch / "siblings", INDEX, count)
        self._split = _scratch_array(scratch / "splits", np.int8, count)  # the place in SPLITS, for a reply to train on
        for start in reversed(range(0, len(corpus.nodes), _NODES_AT_ONCE)):
            self._link(start, corpus.nodes["parent"][start : start + _NODES_AT_ONCE])
        for number, split in enumerate(SPLITS):
            for start in range(0, len(corpus.replies[split]), _NODES_AT_ONCE):
                self._split[corpus.replies[split][start : start + _NODES_AT_ONCE]] = number

    def _link(self, start: int, parents: np.ndarray) -> None:
        """Puts the nodes from `start` on at the head of their parents' lists of children."""
        order = parents.argsort(kind="stable")
        nodes, parents = start + order, parents[order]
        is_last = np.append(parents[1:] != parents[:-1], True)
        is_first = np.roll(is_last, 1)
        self._next_sibling[nodes] = np.where(is_last, self._first_child[parents], np.roll(nodes, -1))
        self._first_child[parents[is_first]] = nodes[is_first]

    def first_child(self, node: int) -> int:
        """Returns NONE for a leaf. The first child of NONE is the first root."""
        return int(self._first_child[node])

    def next_sibling(self, node: int) -> int:
        return int(self._next_sibling[node])

    def split_of(self, node: int) -> str | None:
        """Returns the split in which a message is a reply, or None if it is only context."""
        number = self._split[node]
        return None if number == NONE else SPLITS[number]
