"""Attention in plain PyTorch, for any device. A GPU falls back on it when the Triton kernels cannot be used.

Neighbouring samples of similar length are padded into one block. Its shape comes from the host's copy of the packing,
so the host never waits for the device. A block has a bounded number of scores, and is recomputed in the backward pass.
So this backend saves no more activations than the fused one does.

Scores are never rounded to half precision: Qwen2.5's reach the thousands, where bf16 moves in steps of 8 or more.
"""

from collections.abc import Iterator
from functools import partial
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from ..dropout import keep_mask
from .packing import Packing
from .scoring import BackendScoring

MAX_SCORES = 2**25  # in a block, over all its heads


class _PaddedBlock(NamedTuple):
    samples: slice
    rows: range  # the queries that it covers in each sample, counted from that sample's first
    keys: int  # the number of keys in its longest sample


def _blocks(packing: Packing, heads: int) -> Iterator[_PaddedBlock]:
    """Groups neighbouring samples whose lengths round to one power of 2, and splits each group by sample and query."""
    stop = 0
    for _, group in groupby(packing.spans, key=lambda span: span.keys.bit_length()):
        spans = list(group)
        start, stop = stop, stop + len(spans)
        rows, keys = range(max(span.queries for span in spans)), max(span.keys for span in spans)
        max_rows = max(1, MAX_SCORES // (heads * keys))
        max_samples = max(1, max_rows // max(1, len(rows)))
        for first in range(start, stop, max_samples):
            for row in rows[::max_rows]:
                yield _PaddedBlock(slice(first, min(first + max_samples, stop)), rows[row : row + max_rows], keys)


def _padded(x: Tensor, rows: Tensor) -> Tensor:
    """Returns `x[rows]`, where `rows` is [samples, longest].

    A shorter sample is padded with whatever rows follow it, which the caller masks or discards.
    """
    return x[rows.clamp(max=x.size(0) - 1)]


def _attend_manually(
    q: Tensor, k: Tensor, v: Tensor, visible: Tensor, rate: float, seed: int, scoring: BackendScoring
) -> Tensor:
    """Computes attention on a padded batch, since torch's own has no soft cap, no sinks and no dropout seed.

    The sinks are padded too, to [samples, heads, rows, 1].
    """
    scale, cap, sinks = scoring
    scores = q.float() * scale @ k.float().mT
    if cap is not None:
        scores = cap * torch.tanh(scores / cap)
    scores = scores.masked_fill_(~visible, -torch.inf)
    weights = scores.softmax(-1) if sinks is None else torch.cat([scores, sinks], -1).softmax(-1)[..., :-1]
    weights = weights.to(v.dtype)
    return (weights * keep_mask(weights.shape, rate, seed, weights)) @ v / (1 - rate) if rate else weights @ v


def _attend(
    block: _PaddedBlock,
    packing: Packing,
    rate: float,
    seed: int,
    scoring: BackendScoring,
    q: Tensor,
    k: Tensor,
    v: Tensor,
) -> tuple[Tensor, Tensor]:
    """Returns a block's output, [samples x rows, heads, size], and the row of q that each output belongs to.

    An output that is padding gets the row `len(q)`.
    """
    # The fields of the block's spans, on the device, each [samples, 1].
    query_start, queries, key_start, keys = packing.span_tensor[block.samples].long().T[..., None]
    rows = torch.arange(block.rows.start, block.rows.stop, device=q.device)
    columns = torch.arange(block.keys, device=q.device)
    query_rows, key_rows = query_start + rows, key_start + columns
    query_index = query_rows[:, :, None]
    first, end = packing.query_ranges[key_start + columns.minimum(keys - 1)][:, None].unbind(3)
    visible = (first <= query_index) & (query_index < end) & (columns < keys)[:, None]  # [samples, rows, columns]
    if packing.window:
        visible &= _padded(packing.window.depths, query_index) < _padded(packing.window.limits, key_rows)[:, None]
    visible |= (rows >= queries)[:, :, None]  # a softmax needs some key, also in a row of padding

    # These are [samples, heads, rows or columns, size].
    padded_q = _padded(q, query_rows).transpose(1, 2)
    padded_k, padded_v = (_padded(each, key_rows).transpose(1, 2) for each in (k, v))
    if scoring.sinks is not None:
        scoring = scoring._replace(sinks=_padded(scoring.sinks, query_rows).mT[..., None])
    if rate or scoring.cap is not None or scoring.sinks is not None:
        out = _attend_manually(padded_q, padded_k, padded_v, visible[:, None], rate, seed, scoring)
    else:
        out = scaled_dot_product_attention(padded_q, padded_k, padded_v, visible[:, None], scale=scoring.scale)
    return out.transpose(1, 2).flatten(0, 1), torch.where(rows < queries, query_rows, len(q)).flatten()


def batched_attention(
    q: Tensor, k: Tensor, v: Tensor, packing: Packing, rate: float, seed: int, scoring: BackendScoring
) -> Tensor:
    """Implements `attention`, one padded block at a time."""
    results = []
    for number, block in enumerate(_blocks(packing, q.size(1))):
        # Each block has a dropout mask of its own.
        attend = partial(_attend, block, packing, rate, seed + (number << 32), scoring)
        if torch.is_grad_enabled():
            attend = partial(checkpoint, attend, use_reentrant=False, preserve_rng_state=False)
        results.append(attend(q, k, v))
    outputs, destinations = map(torch.cat, zip(*results, strict=True))
    return q.new_zeros(len(q) + 1, *q.shape[1:]).index_put_((destinations,), outputs)[:-1]
