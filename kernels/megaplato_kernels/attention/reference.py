"""Attention under one dense mask. It is slow and plain, and the backends are compared with it."""

import numpy as np
import torch
from torch import Tensor

from .packing import Packing


def dense_mask(packing: Packing) -> Tensor:
    """[queries, keys], true where the query sees the key."""
    rows = np.arange(sum(span.queries for span in packing.spans))[:, None]
    return torch.from_numpy((packing.first <= rows) & (rows < packing.end))


def reference_attention(q: Tensor, k: Tensor, v: Tensor, packing: Packing, factors: Tensor | float = 1.0) -> Tensor:
    """`attention`, with `factors`, [heads, queries, keys], multiplying the weights in place of dropout."""
    k, v = (each.repeat_interleave(q.size(1) // each.size(1), 1) for each in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) * q.size(-1) ** -0.5
    weights = scores.masked_fill(~dense_mask(packing).to(q.device), -torch.inf).softmax(-1)
    return torch.einsum("hqk,khd->qhd", weights * factors, v)
