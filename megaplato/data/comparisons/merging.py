"""Merges samples of any style into trees, in which a shared prefix stands once.

A prefix with bidirectional attention is shared whole or not at all, since each of its tokens depends on all the others.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np

from megaplato.data.batch import Pass
from megaplato.data.chats.trie import common_length
from megaplato.data.sample import Sample
from megaplato.data.trees import Indices

_IDS = 5  # of a token


class SamplePath(NamedTuple):
    """Holds a sample's input tokens, which are all but its last. Sorting puts paths with equal prefixes together."""

    prefix: int  # how many of the first tokens attend to each other
    content: bytes  # the ids of each token in turn

    @classmethod
    def of(cls, sample: Sample) -> Self:
        return cls(0 if sample.is_causal else sample.prefix, np.array(sample.ids, np.int32).T[:-1].tobytes())

    @property
    def ids(self) -> np.ndarray:
        """The ids, as [tokens, 5]."""
        return np.frombuffer(self.content, np.int32).reshape(-1, _IDS)


def shared_lengths(paths: Iterable[SamplePath]) -> Iterator[int]:
    """Yields how many tokens each path shares with the one before it."""
    before = None
    for path in paths:
        shared = 0
        if before and before.prefix == path.prefix:
            shared = common_length(before.ids.ravel(), path.ids.ravel()) // _IDS
        yield shared if shared >= path.prefix else 0
        before = path


def merged_length(paths: Iterable[SamplePath]) -> int:
    """Returns how many tokens the paths take together."""
    ordered = sorted(paths)
    return sum(len(path.ids) for path in ordered) - sum(shared_lengths(ordered))


def merged_pass(samples: Sequence[Sample], counts: Sequence[int], *, summarised: bool = False) -> Pass:
    """Returns a pass that predicts the first `counts` targets of each sample, in the samples' order.

    With `summarised`, a sample's last input token is its summary.
    """
    paths = [*map(SamplePath.of, samples)]
    order = sorted(range(len(paths)), key=paths.__getitem__)
    shared_counts = [*shared_lengths(paths[at] for at in order)]
    total = sum(len(path.ids) for path in paths) - sum(shared_counts)
    ids, firsts, ends = np.empty((_IDS, total), np.int64), np.arange(total), np.full(total, total)
    rows_of: dict[int, Indices] = {}
    rows, used = np.empty(0, np.int64), 0  # those of the last path, and how many all have taken
    for at, shared in zip(order, shared_counts, strict=True):
        path = paths[at]
        ends[rows[shared:]] = used
        added = np.arange(used, used := used + len(path.ids) - shared)
        ids[:, added] = path.ids[shared:].T
        rows = rows_of[at] = np.concatenate([rows[:shared], added])
        firsts[rows[: path.prefix]] = rows[0]
    predictors = [rows_of[at][samples[at].prefix :][:count] for at, count in enumerate(counts)]
    summaries = [rows_of[at][-1:] for at in range(len(samples))] if summarised else []
    return Pass.of_trees(ids, ends, predictors, summaries, firsts)
