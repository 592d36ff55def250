"""Prefix caching: keeps the cache of recent causal prefixes, so that a chat's next request processes only new turns.

Keys and values can be truncated to any leading part of their prefix. Recurrent states cannot, so a prefix that has them
is reused only by a prompt that begins with all of it.
"""

from typing import NamedTuple, Self

import numpy as np
from torch import Tensor

from megaplato.inference.pool import NO_SLOTS

_MOST_PREFIXES = 32
_MOST_VALUES = 2**26  # tensor elements in all prefixes except the newest, which is kept whatever its size

States = dict[tuple[str, int], Tensor]  # recurrent states, by the mixer's method and its call site


class CachedPrefix(NamedTuple):
    """A prefix that has been processed, with its slots in the KV pool and its recurrent states."""

    ids: np.ndarray  # [5, tokens]
    slots: np.ndarray  # [tokens]: where its keys and values are in the model's pool
    states: States  # after its last token

    @property
    def length(self) -> int:
        return len(self.slots)

    def shared_length(self, ids: np.ndarray) -> int:
        """Returns how many leading tokens it has in common with `ids`."""
        count = min(self.length, ids.shape[1])
        differing = np.flatnonzero((self.ids[:, :count] != ids[:, :count]).any(0))
        return int(differing[0]) if len(differing) else count

    def truncated(self, length: int, states: States) -> Self:
        """Returns its first `length` tokens, given the recurrent states after them."""
        return type(self)(self.ids[:, :length], self.slots[:length], states)


class PrefixCache:
    """The most recently processed prefixes of one model."""

    def __init__(self) -> None:
        self._prefixes: tuple[CachedPrefix, ...] = ()  # newest first. Replaced whole, for thread safety

    def longest_match(self, ids: np.ndarray) -> CachedPrefix:
        """Returns the longest cached prefix of `ids`. It excludes their last token, so that one is left to process."""
        known, most = CachedPrefix(ids[:, :0], NO_SLOTS, {}), 0
        for prefix in self._prefixes:
            count = prefix.shared_length(ids[:, :-1])
            if count > most and (count == prefix.length or not prefix.states):
                known, most = prefix, count
        return known.truncated(most, known.states)

    def add(self, prefix: CachedPrefix, per_token: int) -> None:
        """Adds a prefix. It evicts the prefixes that it extends, and the oldest ones if the cache is full.

        `per_token` is the number of elements in one token's keys and values.
        """
        others = [each for each in self._prefixes if each.shared_length(prefix.ids) < each.length]
        kept = [prefix]
        values = 0
        for other in others[: _MOST_PREFIXES - 1]:
            values += other.length * per_token + sum(state.numel() for state in other.states.values())
            if values > _MOST_VALUES:
                break
            kept.append(other)
        self._prefixes = tuple(kept)
