"""The keys and values of recent causal prefixes. A chat's next begins with its last, so only new turns are fed."""

from typing import NamedTuple

from torch import Tensor

_MOST_PREFIXES = 32
_MOST_VALUES = 2**26  # numbers in all prefixes but the newest, which is kept whatever its size


class KeysAndValues(NamedTuple):
    keys: Tensor
    values: Tensor


class Prefix(NamedTuple):
    ids: Tensor  # [5, rows]
    layers: dict[int, KeysAndValues]  # each [1, heads, rows, head size]

    def shared_rows(self, ids: Tensor) -> int:
        """How many of its rows `ids` begin with."""
        count = min(self.ids.size(1), ids.size(1))
        return int((self.ids[:, :count] == ids[:, :count]).all(0).cumprod(0).sum())


class Memory:
    def __init__(self) -> None:
        self._prefixes: tuple[Prefix, ...] = ()  # newest first. It is replaced whole, so that threads may share it

    def recall(self, ids: Tensor) -> Prefix:
        """The longest known beginning of `ids`. Their last row is left out, so that there is something to feed."""
        known = max(self._prefixes, key=lambda each: each.shared_rows(ids), default=Prefix(ids[:, :0], {}))
        count = known.shared_rows(ids[:, :-1])
        layers = {layer: KeysAndValues(k[:, :, :count], v[:, :, :count]) for layer, (k, v) in known.layers.items()}
        return Prefix(ids[:, :count], layers)

    def keep(self, prefix: Prefix) -> None:
        """It takes the place of those that it continues, and of the oldest if there is no room."""
        others = [each for each in self._prefixes if each.shared_rows(prefix.ids) < each.ids.size(1)]
        kept = [prefix]
        values = 0
        for other in others[: _MOST_PREFIXES - 1]:
            values += sum(2 * layer.keys.numel() for layer in other.layers.values())
            if values > _MOST_VALUES:
                break
            kept.append(other)
        self._prefixes = tuple(kept)
