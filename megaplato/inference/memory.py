"""What a cache held for recent causal prefixes. A chat's next prefix begins with its last, so only new turns are fed.

Keys and values can be cut back to any beginning of their prefix. Recurrent states cannot, so a prefix that has them
serves only a prompt that begins with all of it.
"""

from typing import NamedTuple, Self

from torch import Tensor

_MOST_PREFIXES = 32
_MOST_VALUES = 2**26  # numbers in all prefixes but the newest, which is kept whatever its size

States = dict[tuple[str, int], Tensor]  # by the mixer's method and its site


class KeysAndValues(NamedTuple):
    keys: Tensor
    values: Tensor


class Prefix(NamedTuple):
    ids: Tensor  # [5, rows]
    layers: dict[int, KeysAndValues]  # each [1, heads, rows, head size]
    states: States  # after its last row

    @property
    def rows(self) -> int:
        return self.ids.size(1)

    @property
    def size(self) -> int:
        """How many numbers it holds."""
        entries = (each for layer in self.layers.values() for each in layer)
        return sum(each.numel() for each in (*entries, *self.states.values()))

    def shared_rows(self, ids: Tensor) -> int:
        """How many of its rows `ids` begin with."""
        count = min(self.rows, ids.size(1))
        return int((self.ids[:, :count] == ids[:, :count]).all(0).cumprod(0).sum())

    def beginning(self, rows: int, states: States) -> Self:
        """Returns its first `rows`, given the states after them."""
        layers = {site: KeysAndValues(k[:, :, :rows], v[:, :, :rows]) for site, (k, v) in self.layers.items()}
        return type(self)(self.ids[:, :rows], layers, states)


class Memory:
    def __init__(self) -> None:
        self._prefixes: tuple[Prefix, ...] = ()  # newest first. It is replaced whole, so that threads may share it

    def recall(self, ids: Tensor) -> Prefix:
        """The longest known beginning of `ids`. Their last row is left out, so that there is something to feed."""
        known, most = Prefix(ids[:, :0], {}, {}), 0
        for prefix in self._prefixes:
            count = prefix.shared_rows(ids[:, :-1])
            if count > most and (count == prefix.rows or not prefix.states):
                known, most = prefix, count
        return known.beginning(most, known.states)

    def keep(self, prefix: Prefix) -> None:
        """It takes the place of those that it continues, and of the oldest if there is no room."""
        others = [each for each in self._prefixes if each.shared_rows(prefix.ids) < each.rows]
        kept = [prefix]
        values = 0
        for other in others[: _MOST_PREFIXES - 1]:
            values += other.size
            if values > _MOST_VALUES:
                break
            kept.append(other)
        self._prefixes = tuple(kept)
