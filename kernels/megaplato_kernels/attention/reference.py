"""Attention under one dense mask. It is slow and plain, and the backends are compared with it."""

import torch
from torch import Tensor

from .packing import Packing


def dense_mask(packing: Packing) -> Tensor:
    """[queries, keys], true where the query sees the key."""
    blocks = []
    for span in packing.spans:
        rows = torch.arange(span.keys - span.queries, span.keys)[:, None]
        keys = torch.arange(span.keys)
        blocks.append((keys < span.prefix) | (keys <= rows))
    return torch.block_diag(*blocks)


def reference_attention(q: Tensor, k: Tensor, v: Tensor, packing: Packing, factors: Tensor | float = 1.0) -> Tensor:
    """`attention`, with `factors`, [heads, queries, keys], multiplying the weights in place of dropout."""
    scores = torch.einsum("qhd,khd->hqk", q, k) * q.size(-1) ** -0.5
    weights = scores.masked_fill(~dense_mask(packing).to(q.device), -torch.inf).softmax(-1)
    return torch.einsum("hqk,khd->qhd", weights * factors, v)
