"""Attention on a CPU, a sample at a time. Nothing is padded, and each sample's scores stay in the CPU's cache.

A sample's scores and weights are [heads, queries, keys]. The weights are kept for the backward pass.
"""

from typing import Any

import torch
from torch import Tensor

from ..dropout import keep_mask
from .packing import Packing


def _by_sample(x: Tensor, sizes: list[int]) -> tuple[Tensor, ...]:
    """[rows, heads, size] as one [heads, rows, size] view per sample."""
    return x.transpose(0, 1).split(sizes, dim=1)


def _joined(parts: list[Tensor]) -> Tensor:
    """The inverse of `_by_sample`: the samples end to end again, as [rows, heads, size]."""
    return torch.cat([part.transpose(0, 1) for part in parts])


class _CpuAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, packing: Packing, rate: float, seed: int) -> Tensor:
        ctx.queries = [span.queries for span in packing.spans]
        ctx.keys = [span.keys for span in packing.spans]
        ctx.scale = q.size(2) ** -0.5
        ctx.gain = 1 / (1 - rate)  # makes up for the weights that dropout removes
        sizes = [q.size(1) * span.queries * span.keys for span in packing.spans]
        masks = keep_mask([sum(sizes)], rate, seed, q).split(sizes) if rate else None

        samples = zip(
            _by_sample(q, ctx.queries),
            _by_sample(k, ctx.keys),
            _by_sample(v, ctx.keys),
            packing.cpu_biases,
            strict=True,
        )
        weights = []  # each sample's, before dropout
        kept = []  # and after
        outputs = []
        for i, (query, key, value, bias) in enumerate(samples):
            weight = torch.baddbmm(bias.to(q.dtype), query, key.mT, alpha=ctx.scale).softmax(-1)
            weights.append(weight)
            kept.append(masks[i].view_as(weight) * weight if masks else weight)
            outputs.append(torch.bmm(kept[i], value))
        ctx.save_for_backward(q, k, v, *weights, *kept)
        return _joined(outputs).mul_(ctx.gain)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, *saved = ctx.saved_tensors
        count = len(ctx.keys)
        samples = zip(
            _by_sample(grad * ctx.gain, ctx.queries),
            _by_sample(q, ctx.queries),
            _by_sample(k, ctx.keys),
            _by_sample(v, ctx.keys),
            saved[:count],  # the weights before dropout
            saved[count:],  # and after
            strict=True,
        )
        dq = []
        dk = []
        dv = []
        for d_out, query, key, value, weight, kept in samples:
            dv.append(torch.bmm(kept.mT, d_out))
            # Softmax's gradient. `kept` is weight x mask, so the mask itself is not needed again.
            d_scores = torch.bmm(d_out, value.mT).mul_(kept)
            d_scores.addcmul_(weight, d_scores.sum(-1, keepdim=True), value=-1)
            dq.append(torch.bmm(d_scores, key))
            dk.append(torch.bmm(d_scores.mT, query))
        return _joined(dq).mul_(ctx.scale), _joined(dk).mul_(ctx.scale), _joined(dv), None, None, None


def cpu_attention(q: Tensor, k: Tensor, v: Tensor, packing: Packing, rate: float, seed: int) -> Tensor:
    """`attention`, for tensors on the CPU."""
    return _CpuAttention.apply(q, k, v, packing, rate, seed)
