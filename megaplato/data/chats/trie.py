"""A trie of tokens, kept as a list of sequences, each without the prefix that it shares with the one before.

A sequence is a prompt and its reply, whose last token is only a label. Here | ends the prompt:

    sequence              shared   stored         packed at
    S a | b END           0        S a b END      0 1 2
    S a b END c | d END   3        END c d END    3 4 5
    S a | e END           2        e END          6

The packed tokens lie depth first, as the tree mask needs them.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from megaplato.data.sample import RESPONSE
from megaplato.data.threads.excerpts import Excerpt
from megaplato.data.trees import INDEX
from megaplato.text.templates.encoding import Ids

SEQUENCE = np.dtype(
    [
        ("node", INDEX),  # the reply
        ("start", INDEX),  # of its stored tokens, among all of an index's
        ("shared", "<i4"),
        ("prompt", "<i4"),
        ("length", "<i4"),
    ]
)


def common_length(one: Ids, other: Ids) -> int:
    """Returns how many tokens both begin with."""
    length = min(len(one), len(other))
    differs = one[:length] != other[:length]
    return int(differs.argmax()) if differs.any() else length


@dataclass(frozen=True)
class Trie:
    sequences: np.ndarray  # of SEQUENCE
    tokens: Ids  # those that the sequences store, end to end

    @classmethod
    def of_one(cls, tokens: Sequence[int], prompt: int) -> Self:
        """Returns the trie of one sequence, whose first `prompt` tokens are its prompt."""
        return cls(np.array([(0, 0, 0, prompt, len(tokens))], SEQUENCE), np.array(tokens, np.int32))

    @property
    def shared_prefix(self) -> Ids:
        """The input tokens that all its sequences begin with."""
        return self.tokens[: self.sequences["shared"][1:].min(initial=self.sequences["length"][0] - 1)]

    def __iter__(self) -> Iterator[tuple[Ids, int, int]]:
        """Yields each sequence, with its `shared` and `prompt`. The next one overwrites it."""
        tokens = np.empty(self.sequences["length"].max(), np.int32)
        start = 0
        for _, _, shared, prompt, length in self.sequences.tolist():
            tokens[shared:length] = self.tokens[start : start + length - shared]
            start += length - shared
            yield tokens[:length], shared, prompt


def shared_rows(tries: Sequence[Trie]) -> list[int]:
    """Returns how many tokens each trie shares with the one before it."""
    prefixes = [trie.shared_prefix for trie in tries]
    return [common_length(shared_prefix, prefixes[at - 1]) if at else 0 for at, shared_prefix in enumerate(prefixes)]


def merged(tries: Sequence[Trie]) -> Excerpt:
    """Packs the tries into one tree, in which each branches off the shared prefix of the one before."""
    shared_counts = shared_rows(tries)
    count = sum(len(trie.tokens) - len(trie.sequences) for trie in tries) - sum(shared_counts)
    ids, ends = np.zeros((5, count), np.int64), np.full(count, count)
    tokens, types, positions, _, _ = ids
    types[:] = RESPONSE
    path = np.empty(max(trie.sequences["length"].max() for trie in tries), np.int64)  # where the last sequence lies
    depth = row = 0
    output_tokens, targets = [], []
    for trie, shared_before in zip(tries, shared_counts, strict=True):
        for sequence, shared, prompt in trie:
            shared = max(shared, shared_before)
            ends[path[shared:depth]] = row
            depth = len(sequence) - 1
            path[shared:depth] = rows = np.arange(row, row + depth - shared)
            tokens[rows], positions[rows] = sequence[shared:depth], np.arange(shared, depth)
            row += len(rows)
            output_tokens.append(path[prompt - 1 : depth].copy())
            targets += sequence[prompt:].tolist()
    return Excerpt(ids, ends, np.concatenate(output_tokens), targets)
