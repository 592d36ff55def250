"""Attention under one dense mask. It is slow and plain, and the backends are compared with it."""

import numpy as np
import torch
from torch import Tensor

from .packing import Packing
from .scoring import PLAIN, ScoringOptions


def dense_mask(packing: Packing, window: int | None = None) -> Tensor:
    """Returns [queries, keys], true where the query sees the key. With a `window`, it sees only its last so many."""
    rows = np.arange(sum(span.queries for span in packing.spans))[:, None]
    mask = torch.from_numpy((packing.first <= rows) & (rows < packing.end))
    return mask if window is None else mask & (mask.sum(1, keepdim=True) - mask.cumsum(1) < window)


def reference_attention(
    q: Tensor, k: Tensor, v: Tensor, packing: Packing, factors: Tensor | float = 1.0, scoring: ScoringOptions = PLAIN
) -> Tensor:
    """Implements `attention`. In place of dropout, it multiplies the weights by `factors`, [heads, queries, keys]."""
    k, v = (each.repeat_interleave(q.size(1) // each.size(1), 1) for each in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) * (q.size(-1) ** -0.5 if scoring.scale is None else scoring.scale)
    if scoring.cap is not None:
        scores = scoring.cap * torch.tanh(scores / scoring.cap)
    scores = scores.masked_fill(~dense_mask(packing, scoring.window).to(q.device), -torch.inf)
    if scoring.sinks is not None:
        scores = torch.cat([scores, scoring.sinks.to(scores.dtype)[:, None, None].expand(-1, len(q), 1)], -1)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., : len(k)] * factors, v)
