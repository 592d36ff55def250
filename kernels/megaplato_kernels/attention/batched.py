"""Attention in plain PyTorch, for any device. A GPU falls back on it when the Triton kernels fail their check.

Neighbouring samples of similar length are padded into one batch. Its shape comes from the host's copy of the packing,
so the host never waits for the device.
"""

from itertools import groupby

import torch
from torch import Tensor

from ..dropout import keep_mask
from .packing import Packing


def _padded(x: Tensor, rows: Tensor) -> Tensor:
    """Gathers `rows`, [samples, longest], of `x` into a batch of [samples, heads, longest, size].

    A shorter sample is padded with whatever rows follow it, which the caller masks or discards.
    """
    return x[rows.clamp(max=x.size(0) - 1)].transpose(1, 2)


def batched_attention(q: Tensor, k: Tensor, v: Tensor, packing: Packing, rate: float, seed: int) -> Tensor:
    """`attention`, with one batched product for each run of samples whose lengths lie between the same powers of 2."""
    spare_row = q.size(0)  # receives the outputs of padding
    out = q.new_zeros(spare_row + 1, *q.shape[1:])
    done = 0  # samples, in the batches before this one
    for _, group in groupby(packing.spans, key=lambda span: span.keys.bit_length()):
        spans = list(group)
        # The fields of the batch's spans, on the device, each [samples, 1].
        query_start, queries, key_start, keys = packing.table[done : done + len(spans)].long().T[..., None]
        rows = torch.arange(max(span.queries for span in spans), device=q.device)
        columns = torch.arange(max(span.keys for span in spans), device=q.device)
        viewer = (query_start + rows)[:, :, None]
        first, end = packing.viewers[key_start + columns.minimum(keys - 1)][:, None].unbind(3)
        is_hidden = (viewer < first) | (viewer >= end) | (columns >= keys)[:, None]  # [samples, rows, columns]
        is_hidden &= (rows < queries)[:, :, None]  # a softmax needs some key, also in a row of padding

        # Scores and weights are [samples, heads, rows, columns].
        scores = _padded(q, query_start + rows) * q.size(2) ** -0.5 @ _padded(k, key_start + columns).mT
        weights = scores.masked_fill(is_hidden[:, None], -torch.inf).softmax(-1)
        if rate:
            batch_seed = seed + (done << 32)  # so that each batch has a mask of its own
            weights = weights * keep_mask(weights.shape, rate, batch_seed, weights) / (1 - rate)
        result = (weights @ _padded(v, key_start + columns)).transpose(1, 2)  # [samples, rows, heads, size]
        destinations = torch.where(rows < queries, query_start + rows, spare_row)
        out = out.index_put((destinations,), result)
        done += len(spans)
    return out[:spare_row]
