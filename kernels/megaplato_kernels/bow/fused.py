"""Launches the Triton kernels, as an autograd function."""

from typing import Any

import torch
import triton
from torch import Tensor

from . import triton_kernels
from .bags import Bags

TILE, BAG_TILE = 1024, 32


class _FusedBagTerms(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, bags: Bags, first_id: int) -> tuple[Tensor, Tensor]:
        log_sums, sums = (logits.new_empty(len(bags), dtype=torch.float32) for _ in range(2))
        ctx.bags, ctx.sizes = bags, (logits.stride(0), logits.size(1), first_id)
        triton_kernels.forward[len(bags),](logits, bags.ids, bags.offsets, log_sums, sums, *ctx.sizes, TILE, BAG_TILE)
        ctx.save_for_backward(logits, log_sums)
        return log_sums, sums

    @staticmethod
    def backward(ctx: Any, d_log_sums: Tensor, d_sums: Tensor) -> tuple[Tensor, None, None]:
        (logits, log_sums), bags = ctx.saved_tensors, ctx.bags
        d_logits = logits.new_empty(logits.shape)
        tensors = logits, bags.ids, bags.offsets, log_sums, d_log_sums.contiguous(), d_sums.contiguous(), d_logits
        triton_kernels.backward[len(bags), triton.cdiv(logits.size(1), TILE)](*tensors, *ctx.sizes, TILE)
        return d_logits, None, None


def fused_bag_terms(logits: Tensor, bags: Bags, first_id: int) -> tuple[Tensor, Tensor]:
    return _FusedBagTerms.apply(logits if logits.stride(1) == 1 else logits.contiguous(), bags, first_id)
