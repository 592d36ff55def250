"""Where each sample lies in a micro-batch, and which queries see each key."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor


class SampleSpan(NamedTuple):
    """Locates one sample's rows in q, and in k and v."""

    query_start: int  # its first row in q
    queries: int  # how many rows it has there
    key_start: int  # its first row in k and v
    keys: int  # how many rows it has there: one for each of its tokens


class Window(NamedTuple):
    """Adds a sliding window to the mask: query i sees key j only if depths[i] < limits[j]. See window.py."""

    depths: Tensor  # [queries] in int32, on the device
    limits: Tensor  # [keys] in int32, on the device


@dataclass(frozen=True, eq=False)
class Packing:
    """Holds the spans of a micro-batch's samples, and its mask: query i sees key j when first[j] <= i < end[j].

    Both are kept on the host and on the device, so that planning a launch never synchronises with the device.
    """

    spans: tuple[SampleSpan, ...]
    first: np.ndarray  # [keys]: the first row of q that sees each key
    end: np.ndarray  # [keys]: the row after the last one that does
    span_tensor: Tensor  # [samples, 4] in int32: the spans, on the device
    query_ranges: Tensor  # [keys, 2] in int32: `first` and `end`, on the device
    plans: dict[Any, Any] = field(default_factory=dict)  # caches what a backend computes once for all layers
    window: Window | None = None  # set only by `windowed`, on the way to a backend

    @classmethod
    def of(cls, lengths: Sequence[int], prefixes: Sequence[int]) -> Self:
        """Builds a prefix mask: all of a sample sees its first `prefix` tokens, and the rest are causal."""
        stops = np.cumsum(lengths, dtype=np.int64)
        starts = np.repeat(stops - lengths, lengths).astype(np.int64)
        rows = np.arange(len(starts))
        first = np.where(rows < starts + np.repeat(prefixes, lengths), starts, rows)
        return cls._of_all_rows(lengths, first, np.repeat(stops, lengths))

    @classmethod
    def of_trees(cls, ends: np.ndarray, firsts: np.ndarray | None = None) -> Self:
        """Builds a tree mask. Tokens are in depth-first order, and `ends` has the index after each one's subtree.

        Each tree is a sample. `firsts` gives the first token that sees each, which lets a tree's shared prefix be
        bidirectional.
        """
        rows = np.arange(len(ends))
        stops = rows[np.maximum.accumulate(ends) == rows + 1] + 1
        return cls._of_all_rows(np.diff(stops, prepend=0).tolist(), rows if firsts is None else firsts, ends)

    @classmethod
    def _of_all_rows(cls, lengths: Sequence[int], first: np.ndarray, end: np.ndarray) -> Self:
        bounds = np.cumsum([0, *lengths])
        return cls._of_bounds(bounds, bounds, first, end)

    @classmethod
    def _of_bounds(cls, queries: np.ndarray, keys: np.ndarray, first: np.ndarray, end: np.ndarray) -> Self:
        """Builds a packing from boundaries: `queries` and `keys` have each sample's start, and then the last's end."""
        span_tensor = np.stack([queries[:-1], np.diff(queries), keys[:-1], np.diff(keys)], 1).astype(np.int32)
        query_ranges = np.stack([first, end], 1).astype(np.int32)
        spans = tuple(SampleSpan(*row) for row in span_tensor.tolist())
        return cls(spans, first, end, torch.from_numpy(span_tensor), torch.from_numpy(query_ranges))

    def for_queries(self, rows: np.ndarray) -> Self:
        """Returns this mask with queries only for `rows`, which must be sorted. The model's last layer uses it."""
        keys = np.cumsum([0, *(span.keys for span in self.spans)])
        return self._of_bounds(
            rows.searchsorted(keys), keys, rows.searchsorted(self.first), rows.searchsorted(self.end)
        )

    def grouped(self, group: int) -> Self:
        """Returns this mask for grouped-query attention, where each row of q counts as `group` consecutive queries."""
        if group == 1:
            return self
        if (plan := ("grouped", group)) not in self.plans:
            spans = tuple(SampleSpan(start * group, count * group, *keys) for start, count, *keys in self.spans)
            span_tensor = torch.cat([self.span_tensor[:, :2] * group, self.span_tensor[:, 2:]], 1)
            self.plans[plan] = type(self)(
                spans, self.first * group, self.end * group, span_tensor, self.query_ranges * group
            )
        return self.plans[plan]

    def to(self, device: torch.device, non_blocking: bool = False) -> Self:
        if device == self.span_tensor.device:
            return self  # with its plans
        span_tensor, query_ranges = (
            each.to(device, non_blocking=non_blocking) for each in (self.span_tensor, self.query_ranges)
        )
        return type(self)(self.spans, self.first, self.end, span_tensor, query_ranges)

    @property
    def visible_pairs(self) -> int:
        return int((self.end - self.first).sum())
