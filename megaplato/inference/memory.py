"""What a cache held for recent causal prefixes. A chat's next prefix begins with its last, so only new turns are fed.

Keys and values can be cut back to any beginning of their prefix. Recurrent states cannot, so a prefix that has them
serves only a prompt that begins with all of it.
"""

from typing import NamedTuple, Self

import numpy as np
from torch import Tensor

from megaplato.inference.pool import NO_SLOTS

_MOST_PREFIXES = 32
_MOST_VALUES = 2**26  # numbers in all prefixes but the newest, which is kept whatever its size

States = dict[tuple[str, int], Tensor]  # by the mixer's method and its site


class Prefix(NamedTuple):
    ids: np.ndarray  # [5, rows]
    slots: np.ndarray  # [rows]: where its keys and values are in the model's pool
    states: States  # after its last row

    @property
    def rows(self) -> int:
        return len(self.slots)

    def shared_rows(self, ids: np.ndarray) -> int:
        """How many of its rows `ids` begin with."""
        count = min(self.rows, ids.shape[1])
        differing = np.flatnonzero((self.ids[:, :count] != ids[:, :count]).any(0))
        return int(differing[0]) if len(differing) else count

    def beginning(self, rows: int, states: States) -> Self:
        """Returns its first `rows`, given the states after them."""
        return type(self)(self.ids[:, :rows], self.slots[:rows], states)


class Memory:
    """It serves one model."""

    def __init__(self) -> None:
        self._prefixes: tuple[Prefix, ...] = ()  # newest first. It is replaced whole, so that threads may share it

    def recall(self, ids: np.ndarray) -> Prefix:
        """The longest known beginning of `ids`. Their last row is left out, so that there is something to feed."""
        known, most = Prefix(ids[:, :0], NO_SLOTS, {}), 0
        for prefix in self._prefixes:
            count = prefix.shared_rows(ids[:, :-1])
            if count > most and (count == prefix.rows or not prefix.states):
                known, most = prefix, count
        return known.beginning(most, known.states)

    def keep(self, prefix: Prefix, row_values: int) -> None:
        """It takes the place of those that it continues, and of the oldest if there is no room.

        `row_values` counts the numbers in a row's keys and values.
        """
        others = [each for each in self._prefixes if each.shared_rows(prefix.ids) < each.rows]
        kept = [prefix]
        values = 0
        for other in others[: _MOST_PREFIXES - 1]:
            values += other.rows * row_values + sum(state.numel() for state in other.states.values())
            if values > _MOST_VALUES:
                break
            kept.append(other)
        self._prefixes = tuple(kept)
