"""Stores the keys and values of all of a model's requests in one pool, so that one attention call serves them all.

A slot holds one token's keys and values, for every layer. Each user of the pool holds an array of slot numbers: for a
prompt's prefix, for the candidates' replies, or for an entry of the prefix cache. Any number of arrays may refer to the
same slot. The slot is free again once Python has dropped them all, so a request that fails or is cancelled needs no
clean-up.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from threading import Lock
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from megaplato.model.backbone import Backbone

NO_SLOTS = np.empty(0, np.int64)
_SPARE_SHARE, _SPARE_SLOTS = 8, 256  # the pool grows to an eighth more than it needs, plus this many slots


class KVPool:
    def __init__(self) -> None:
        self._layers: dict[int, Tensor] = {}  # by the mixer's call site, each [2, kv heads, slots, head size]
        self._capacity = 0  # in slots. A layer is resized to it when it is next used
        self._free = NO_SLOTS  # the slots that are known to be free. `collect` may find more
        self._arrays: WeakValueDictionary[int, np.ndarray] = WeakValueDictionary()  # the live results of `extended`
        self._lock = Lock()

    @contextmanager
    def held(self) -> Iterator[None]:
        """Locks the pool for one forward pass, including the allocation of its slots.

        If the pass fails, any growth is undone, so that later passes do not attempt the same allocation.
        """
        with self._lock:
            capacity = self._capacity
            try:
                yield
            except BaseException:
                self._capacity, self._free = min(capacity, self._capacity), NO_SLOTS
                raise

    def extended(self, slots: np.ndarray, count: int) -> np.ndarray:
        """Returns `slots` with `count` free slots appended on the last axis. All stay in use while that array lives."""
        wanted = count * (len(slots) if slots.ndim > 1 else 1)
        if len(self._free) < wanted:
            self.collect(wanted)
        taken, self._free = self._free[:wanted], self._free[wanted:]
        longer = np.concatenate([slots, taken.reshape(*slots.shape[:-1], count)], -1)
        self._arrays[id(longer)] = longer
        return longer

    def collect(self, wanted: int) -> None:
        """Frees the slots that no array refers to, and resizes the pool to fit `wanted` more with room to spare."""
        is_used = np.zeros(self._capacity, bool)
        for array in self._arrays.values():
            is_used[array[array < self._capacity]] = True
        used = np.flatnonzero(is_used)
        needed = len(used) + wanted
        ample = max(needed + needed // _SPARE_SHARE + _SPARE_SLOTS, int(used.max(initial=-1)) + 1)
        if not needed + needed // (2 * _SPARE_SHARE) <= self._capacity <= 2 * ample:
            self._capacity = ample
        self._free = np.delete(np.arange(self._capacity), used)

    def layer(self, site: int, k: Tensor) -> Tensor:
        """Returns one layer's keys and values. `k`, [tokens, kv heads, head size], gives their shape and dtype."""
        old = self._layers.get(site)
        if old is not None and old.size(2) == self._capacity:
            return old
        with torch.inference_mode(False):  # or the tensor could be written only in inference mode
            new = torch.empty(2, k.size(1), self._capacity, k.size(2), dtype=k.dtype, device=k.device)
        if old is not None:
            kept = min(old.size(2), self._capacity)
            new[:, :, :kept] = old[:, :, :kept]
        self._layers[site] = new
        return new


_POOLS: WeakKeyDictionary[Backbone, KVPool] = WeakKeyDictionary()


def pool_of(model: Backbone) -> KVPool:
    return _POOLS.setdefault(model, KVPool())
