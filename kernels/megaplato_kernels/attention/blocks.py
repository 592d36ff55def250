"""Attention in PyTorch, for a CPU on which the C kernels cannot be built. It takes half the time of batched.py there.

A block is a sample's queries, or some of a long one's, with the keys that they see. Nothing is padded, and a block's
scores stay in the CPU's cache. Its scores and weights are [heads, queries, keys]. The weights are saved for the
backward pass, or recomputed there if they are too many. All arithmetic is in float32, since half precision cannot hold
large scores.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..dropout import cpu_keep_masks
from ..launching import tiles
from .gradients import empty_gradients
from .packing import Packing
from .scoring import BackendScoring

_MAX_QUERIES = 128  # in a block. Smaller blocks skip more keys, but need more operator calls
MAX_SAVED_WEIGHTS = 2**24  # the attention weights that one call may save for its backward pass


class _QueryBlock(NamedTuple):
    queries: slice
    keys: slice | Tensor  # a tensor of rows if they are not consecutive
    bias: Tensor  # [queries, keys]: 0 where the query sees the key, else -inf


class _BlockWeights(NamedTuple):
    """Holds a block's attention weights, and whatever else its backward pass needs."""

    before_dropout: Tensor  # the weights before dropout
    after_dropout: Tensor  # the weights after dropout, not yet rescaled
    slopes: Tensor | None  # the soft cap's derivative at each score
    sink_weights: Tensor | None  # [heads, queries, 1]: the sinks' weights


def _blocks(packing: Packing) -> Iterator[_QueryBlock]:
    for span in packing.spans:
        own = slice(span.key_start, span.key_start + span.keys)
        first, end = packing.first[own], packing.end[own]
        count = tiles(span.queries, _MAX_QUERIES)
        edges = [span.query_start + span.queries * number // max(1, count) for number in range(count + 1)]
        for start, stop in pairwise(edges):
            seen = np.flatnonzero(np.maximum(first, start) < np.minimum(end, stop))
            rows = np.arange(start, stop)[:, None]
            visible = (first[seen] <= rows) & (rows < end[seen])
            seen += own.start
            if packing.window:
                visible &= packing.window.depths.numpy()[rows] < packing.window.limits.numpy()[seen]
            bias = np.where(visible, np.float32(0), np.float32(-np.inf))
            is_run = seen[-1] - seen[0] == len(seen) - 1
            keys = slice(int(seen[0]), int(seen[-1]) + 1) if is_run else torch.from_numpy(seen)
            yield _QueryBlock(slice(start, stop), keys, torch.from_numpy(bias))


def _by_head(x: Tensor, rows: slice | Tensor) -> Tensor:
    """Selects rows of `x`, [rows, heads, size], and returns them as [heads, rows, size]."""
    return (x[rows] if isinstance(rows, slice) else x.index_select(0, rows)).transpose(0, 1)


def _add(x: Tensor, rows: slice | Tensor, by_head: Tensor, factor: float) -> None:
    if isinstance(rows, slice):
        x[rows].add_(by_head.transpose(0, 1), alpha=factor)
    else:
        x.index_add_(0, rows, by_head.transpose(0, 1), alpha=factor)


def _weights(
    q: Tensor, k: Tensor, blocks: list[_QueryBlock], rate: float, seed: int, scoring: BackendScoring
) -> Iterator[_BlockWeights]:
    scale, cap, sinks = scoring
    masks = cpu_keep_masks([(q.size(1), *block.bias.shape) for block in blocks], rate, seed, q.dtype)
    for queries, keys, bias in blocks:
        slopes = sink_weights = None
        if cap is None:
            scores = torch.baddbmm(bias, _by_head(q, queries), _by_head(k, keys).mT, alpha=scale)
        else:
            tanh = torch.bmm(_by_head(q, queries), _by_head(k, keys).mT).mul_(scale / cap).tanh_()
            scores, slopes = torch.add(bias, tanh, alpha=cap), 1 - tanh.square()
        if sinks is None:
            weights = torch.softmax(scores, -1, out=scores)
        else:
            weights, sink_weights = (
                torch.cat([scores, sinks[queries].T[..., None]], -1).softmax(-1).tensor_split([-1], -1)
            )
        yield _BlockWeights(weights, next(masks).mul_(weights) if rate else weights, slopes, sink_weights)


class _CpuAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        blocks: list[_QueryBlock],
        rate: float,
        seed: int,
        scale: float,
        cap: float | None,
        sinks: Tensor | None,
    ) -> Tensor:
        ctx.blocks = blocks
        ctx.scale = scale
        ctx.dropout_scale = 1 / (1 - rate)  # makes up for the weights that dropout removes
        ctx.settings = blocks, rate, seed, BackendScoring(scale, cap, sinks)
        saves_weights = q.size(1) * sum(block.bias.numel() for block in blocks) <= MAX_SAVED_WEIGHTS

        out = q.new_empty(q.shape)
        saved: list[Tensor | None] = []
        for (queries, keys, _), weights in zip(blocks, _weights(q, k, *ctx.settings), strict=True):
            torch.mul(
                torch.bmm(weights.after_dropout, _by_head(v, keys)), ctx.dropout_scale, out=_by_head(out, queries)
            )
            saved += weights if saves_weights else []
        ctx.save_for_backward(q, k, v, out, *saved)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, *saved = ctx.saved_tensors
        count = len(_BlockWeights._fields)
        stored = (_BlockWeights(*saved[start : start + count]) for start in range(0, len(saved), count))
        all_weights = stored if saved else _weights(q, k, *ctx.settings)
        d_sinks = q.new_empty(q.shape[:2]) if ctx.needs_input_grad[-1] else None
        dq, dk, dv = empty_gradients(q, k)
        dk.zero_()
        dv.zero_()
        # The softmax's gradient is weights x (d_weights - delta), where delta = sum(weights x d_weights) = out . d_out.
        # Dropout's scale is left out here, and applied last.
        deltas = (out * grad).sum(2, keepdim=True).div_(ctx.dropout_scale)
        # The weights after dropout already include the mask, so it is not drawn again.
        for (queries, keys, _), (weights, after_dropout, slopes, sink_weights) in zip(
            ctx.blocks, all_weights, strict=True
        ):
            d_out = _by_head(grad, queries)
            _add(dv, keys, torch.bmm(after_dropout.mT, d_out), ctx.dropout_scale)
            d_scores = torch.bmm(d_out, _by_head(v, keys).mT).mul_(after_dropout)
            d_scores.addcmul_(weights, _by_head(deltas, queries), value=-1)
            if slopes is not None:
                d_scores.mul_(slopes)
            if d_sinks is not None and sink_weights is not None:  # A sink is a key whose value is zero.
                d_sinks[queries] = -ctx.dropout_scale * sink_weights[..., 0].T * deltas[queries, :, 0]
            torch.mul(torch.bmm(d_scores, _by_head(k, keys)), ctx.dropout_scale * ctx.scale, out=_by_head(dq, queries))
            _add(dk, keys, torch.bmm(d_scores.mT, _by_head(q, queries)), ctx.dropout_scale * ctx.scale)
        return dq, dk, dv, None, None, None, None, None, d_sinks


def cpu_attention(
    q: Tensor, k: Tensor, v: Tensor, packing: Packing, rate: float, seed: int, scoring: BackendScoring
) -> Tensor:
    """Implements `attention` for tensors on the CPU."""
    if "blocks" not in packing.plans:
        packing.plans["blocks"] = list(_blocks(packing))
    blocks = packing.plans["blocks"]
    return _CpuAttention.apply(q.float(), k.float(), v.float(), blocks, rate, seed, *scoring).to(q.dtype)
