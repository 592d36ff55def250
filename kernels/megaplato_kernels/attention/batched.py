"""Plain PyTorch for any device: samples of similar length are padded into one batch. It never syncs with the host."""

from itertools import groupby

import torch
from torch import Tensor

from ..dropout import keep_mask
from .packing import Packing


def _padded(x: Tensor, rows: Tensor) -> Tensor:
    """[samples, heads, rows, size]. Padding repeats real rows, which the mask then hides."""
    return x[rows.clamp(max=x.size(0) - 1)].transpose(1, 2)


def batched_attention(q: Tensor, k: Tensor, v: Tensor, packing: Packing, rate: float, seed: int) -> Tensor:
    spare_row = q.size(0)  # receives the outputs of padding
    out = q.new_zeros(spare_row + 1, *q.shape[1:])
    first = 0
    for _, group in groupby(packing.spans, key=lambda span: span.keys.bit_length()):
        spans = list(group)
        query_start, queries, key_start, keys, prefix = packing.table[first : first + len(spans)].long().T[..., None]
        rows = torch.arange(max(span.queries for span in spans), device=q.device)
        columns = torch.arange(max(span.keys for span in spans), device=q.device)
        seen = torch.maximum(prefix, rows + keys - queries + 1)

        scores = _padded(q, query_start + rows) * q.size(2) ** -0.5 @ _padded(k, key_start + columns).mT
        weights = scores.masked_fill(columns >= seen[:, None, :, None], -torch.inf).softmax(-1)
        if rate:
            weights = weights * keep_mask(weights.shape, rate, seed + (first << 32), weights) / (1 - rate)
        result = (weights @ _padded(v, key_start + columns)).transpose(1, 2)
        out = out.index_put((torch.where(rows < queries, query_start + rows, spare_row),), result)
        first += len(spans)
    return out[:spare_row]
