"""Attention for decoding: the new tokens of any number of prompts attend to one shared KV cache.

A layer's cache is [2, kv heads, slots, size]: a slot has one token's key and value. A prompt's tokens may lie in any
slots, so prompts and candidates share tokens by naming the same slots, and nothing is copied when a beam branches.

A pass lists the slots that it reads. Each new token is a row of q, and sees two ranges of that list: one in its
prompt's prefix, and one in its own reply. Here are a step of two candidates with a prefix of 3, and the last two rows
of a causal prefix of 4:

    list of slots    5 6 7  2 9  3 8      0 1 4 10
    rows             x x x  x x  . .      x x x  .
                     x x x  . .  x x      x x x  x

A CPU reads the slots in place, in vector/cached_attention.c. Anywhere else they are gathered and padded for
PyTorch's own attention, in one block unless their lengths differ widely or their size calls for several.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from .attention.scoring import ScoringOptions
from .linear import has_avx2
from .vector import Kernels, kernels

_LANES = 16  # the C kernel takes heads whose size is a multiple of this
_ROWS_PER_RUN = 8  # the queries of one prompt that the C kernel scores against their prefix together
_CANDIDATES_PER_CHUNK = 32  # in PyTorch each candidate of a chunk is scored against the replies of all, and then masked
_MAX_ELEMENTS = 2**25  # elements in a block's gathered keys and values, and its scores or its mask
_FEW_KEYS = 256  # padding up to this many keys costs less than another block


class PromptRows(NamedTuple):
    """Describes one prompt's new tokens in a pass: the next part of its prefix, or one token for each candidate."""

    written: np.ndarray  # [rows]: the slots that take their keys and values
    prefix: np.ndarray  # the slots of the prompt's prefix
    reach: np.ndarray  # [rows]: how many of those each row sees. It never decreases from one row to the next
    replies: np.ndarray  # [rows, steps]: the further slots that each sees. In a prefix there are none


class _KernelPlan(NamedTuple):
    """Holds the index tensors and the scratch space that the C kernel needs."""

    tensors: tuple[Tensor, ...]  # the written slots, the list, each row's ranges, and each run's first row
    scratch: Tensor  # [threads, room]
    stride: int


class _GatheredBlock(NamedTuple):
    """Holds chunks of the prompts' queries with the keys that they see, padded to one size."""

    rows: Tensor  # [chunks, rows]
    slots: Tensor  # [chunks x keys]
    visible: Tensor  # [1, chunks, rows, 1, keys]


class CachedAttention:
    """Computes attention against the KV cache. Create one for each forward pass, and call it for each layer."""

    def __init__(self, prompts: Sequence[PromptRows]) -> None:
        self._written = np.concatenate([each.written for each in prompts])
        self._slots = np.concatenate([part for each in prompts for part in (each.prefix, each.replies.ravel())])
        # For each row: the start and stop of its range in a prefix, and those of its range in a reply.
        self._ranges = np.empty((len(self._written), 4), np.int64)
        self._rows: list[range] = []  # each prompt's rows of q
        row = start = 0
        for _, prefix, reach, replies in prompts:
            own = self._ranges[row : row + len(reach)]
            own[:, 0] = start
            own[:, 1] = start + reach
            own[:, 2] = start + len(prefix) + replies.shape[1] * np.arange(len(reach))
            own[:, 3] = own[:, 2] + replies.shape[1]
            self._rows.append(range(row, row + len(reach)))
            row, start = row + len(reach), start + len(prefix) + replies.size
        self._plans: dict[Any, Any] = {}  # caches what is computed once for all layers of a kind

    def __call__(self, cache: Tensor, q: Tensor, k: Tensor, v: Tensor, scoring: ScoringOptions) -> Tensor:
        """Writes `k` and `v`, [rows, kv heads, size], to the cache, and returns the attention output for `q`.

        `q` and the result are [rows, heads, size]. They may have no rows, if only the keys and values are wanted.
        """
        if cache.is_cpu and k.size(2) % _LANES == 0 and has_avx2() and (c := kernels("cached_attention", cache.dtype)):
            return self._in_c(c, cache, q.contiguous(), k.contiguous(), v.contiguous(), scoring)
        if cache.device not in self._plans:
            self._plans[cache.device] = torch.from_numpy(self._written).to(cache.device)
        cache.index_copy_(2, self._plans[cache.device], torch.stack([k, v]).transpose(1, 2))
        return self._in_blocks(cache, q, scoring) if len(q) else q

    def _windowed_ranges(self, window: int | None) -> np.ndarray:
        """Returns each row's two ranges under a sliding window. The reply counts towards the window first."""
        ranges = self._ranges.copy()
        if window:
            ranges[:, 2] = np.maximum(ranges[:, 2], ranges[:, 3] - window)
            ranges[:, 0] = np.maximum(ranges[:, 0], ranges[:, 1] - window + ranges[:, 3] - ranges[:, 2])
        return ranges

    def _in_c(self, c: Kernels, cache: Tensor, q: Tensor, k: Tensor, v: Tensor, scoring: ScoringOptions) -> Tensor:
        _, kv_heads, capacity, size = cache.shape
        queries, heads, _ = q.shape
        assert k.shape == v.shape == (len(self._written), kv_heads, size) and queries in (0, len(self._written))
        assert q.dtype == k.dtype == v.dtype == cache.dtype
        if (kind := (scoring.window, heads // kv_heads, size, capacity)) not in self._plans:
            assert max(self._slots.max(initial=0), self._written.max()) < capacity
            self._plans[kind] = self._runs(*kind[:3])
        tensors, scratch, stride = self._plans[kind]
        out = torch.empty_like(q)
        sinks = None if scoring.sinks is None else scoring.sinks.float().contiguous()
        sizes = *scratch.shape, stride, tensors[-1].numel() - 1, heads, kv_heads, capacity, size
        factors = size**-0.5 if scoring.scale is None else scoring.scale, scoring.cap or 0
        c.attend(out, q if queries else None, k, v, cache, *tensors, sinks, scratch, *sizes, *factors)
        return out

    def _runs(self, window: int | None, group: int, size: int) -> _KernelPlan:
        ranges = self._windowed_ranges(window)
        runs = np.array([*(row for rows in self._rows for row in rows[::_ROWS_PER_RUN]), len(ranges)])
        first, last = ranges[runs[:-1]], ranges[runs[1:] - 1]
        stride = (int((last[:, 1] - first[:, 0] + last[:, 3] - last[:, 2]).max()) // _LANES + 2) * _LANES
        scratch = torch.empty(torch.get_num_threads(), _ROWS_PER_RUN * group * (2 * size + stride), dtype=torch.float32)
        return _KernelPlan(tuple(map(torch.from_numpy, (self._written, self._slots, ranges, runs))), scratch, stride)

    def _in_blocks(self, cache: Tensor, q: Tensor, scoring: ScoringOptions) -> Tensor:
        _, kv_heads, _, size = cache.shape
        # For each pair of a row and a key, torch's attention takes a mask for one group, and ours all heads' scores.
        pair = q.size(1) // kv_heads if _is_plain_softmax(scoring) else q.size(1)
        if (kind := (scoring.window, pair, 2 * kv_heads * size, cache.device)) not in self._plans:
            self._plans[kind] = self._blocks(*kind)
        blocks, places = self._plans[kind]
        outputs = [_attend(block, cache, q, scoring) for block in blocks]
        return (torch.cat(outputs) if len(outputs) > 1 else outputs[0]).index_select(0, places)

    def _blocks(
        self, window: int | None, pair: int, entry: int, device: torch.device
    ) -> tuple[list[_GatheredBlock], Tensor]:
        """Returns the padded blocks, and the index of each row among their concatenated outputs.

        A pair of a query and a key takes `pair` elements of memory, and a slot takes `entry`.
        """
        ranges = self._windowed_ranges(window)
        chunks = sorted(self._chunks(ranges, pair), key=lambda chunk: -len(chunk[1]))
        groups: list[list[tuple[range, np.ndarray]]] = [[]]
        max_rows = max_keys = 0
        for rows, columns in chunks:
            is_full = (len(groups[-1]) + 1) * max_keys * (max(max_rows, len(rows)) * pair + entry) > _MAX_ELEMENTS
            if is_full or max_keys > max(_FEW_KEYS, 2 * len(columns)):
                groups.append([])
                max_rows = max_keys = 0
            groups[-1].append((rows, columns))
            max_rows, max_keys = max(max_rows, len(rows)), max(max_keys, len(columns))
        padded = [self._padded(group, ranges, device) for group in groups]
        _, places = np.unique(np.concatenate([rows.ravel() for rows, _ in padded]), return_index=True)
        return [block for _, block in padded], torch.from_numpy(places).to(device)

    def _chunks(self, ranges: np.ndarray, pair: int) -> Iterator[tuple[range, np.ndarray]]:
        """Splits each prompt's rows into chunks. Yields each with the indices into the slot list that its rows see."""
        for rows in self._rows:
            start, stop, reply_start, reply_stop = ranges[rows[-1]].tolist()
            max_rows, steps = (
                (_CANDIDATES_PER_CHUNK, reply_stop - reply_start) if reply_stop > reply_start else (len(rows), 0)
            )
            at_once = max(1, min(max_rows, _MAX_ELEMENTS // (pair * (stop - start + max_rows * steps))))
            for first in range(0, len(rows), at_once):
                own = rows[first : first + at_once]
                replies = ranges[own.start : own.stop, 2:3] + np.arange(steps)
                yield own, np.concatenate([np.arange(ranges[own[0], 0], ranges[own[-1], 1]), replies.ravel()])

    def _padded(
        self, chunks: list[tuple[range, np.ndarray]], ranges: np.ndarray, device: torch.device
    ) -> tuple[np.ndarray, _GatheredBlock]:
        """Pads chunks into a block by repeating their own rows and slots, since an unused slot could hold NaN."""
        numbers = np.arange(max(len(own) for own, _ in chunks))
        rows = np.stack([np.minimum(own.start + numbers, own[-1]) for own, _ in chunks])
        columns = np.full((len(chunks), len(chunks[0][1])), -1)
        for padded, (_, own) in zip(columns, chunks, strict=True):
            padded[: len(own)] = own
        slots = self._slots[np.where(columns < 0, columns[:, :1], columns)].ravel()
        start, stop, reply_start, reply_stop = torch.from_numpy(ranges[rows]).to(device)[..., None].unbind(2)
        place = torch.from_numpy(columns).to(device)[:, None]
        visible = ((start <= place) & (place < stop)) | ((reply_start <= place) & (place < reply_stop))
        return rows, _GatheredBlock(
            torch.from_numpy(rows).to(device), torch.from_numpy(slots).to(device), visible[None, :, :, None]
        )


def _is_plain_softmax(scoring: ScoringOptions) -> bool:
    """Returns whether `scaled_dot_product_attention` supports these options."""
    return scoring.cap is None and scoring.sinks is None


def _attend(block: _GatheredBlock, cache: Tensor, q: Tensor, scoring: ScoringOptions) -> Tensor:
    """Returns [chunks x rows, heads, size]. The heads of q that share a kv head are treated as queries of that head."""
    (chunks, rows), (_, kv_heads, _, size) = block.rows.shape, cache.shape
    keys, values = cache.flatten(0, 1).index_select(1, block.slots).view(2, kv_heads, chunks, -1, size)
    q = q.unflatten(1, (kv_heads, -1)).transpose(0, 1)[:, block.rows]  # [kv heads, chunks, rows, group, size]
    if _is_plain_softmax(scoring):
        visible = block.visible.expand(-1, -1, -1, q.size(3), -1).flatten(2, 3)
        out = scaled_dot_product_attention(q.flatten(2, 3), keys, values, visible, scale=scoring.scale)
    else:  # in float32, since half precision cannot hold large scores
        scaled = q.flatten(2, 3).float() * (size**-0.5 if scoring.scale is None else scoring.scale)
        scores = (scaled @ keys.float().mT).unflatten(2, (rows, -1))
        if scoring.cap is not None:
            scores = scores.div_(scoring.cap).tanh_().mul_(scoring.cap)
        scores.masked_fill_(~block.visible, -torch.inf)
        if scoring.sinks is not None:  # a head's sink takes a share of its weight
            sinks = scoring.sinks.float().view(kv_heads, 1, 1, -1, 1).expand(*scores.shape[:-1], 1)
            scores = torch.cat([scores, sinks], -1)
        out = scores.softmax(-1)[..., : keys.size(2)].flatten(2, 3).to(values.dtype) @ values
    return out.unflatten(2, (rows, -1)).permute(1, 2, 0, 3, 4).reshape(chunks * rows, -1, size)
