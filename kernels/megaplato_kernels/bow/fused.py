"""An autograd function for the bag-of-words terms, which launches the Triton kernels or calls those of vector/bow.c."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .. import launching
from ..vector import Kernels
from .bags import Bags

TILE = 1024  # the logits that a program handles at a time
BAG_TILE = 32  # the ids of a bag that it handles at a time


class _FusedBagTerms(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, bags: Bags, first_id: int, c_kernels: Kernels | None
    ) -> tuple[Tensor, Tensor]:
        lse = logits.new_empty(len(bags), dtype=torch.float32)
        sums = logits.new_empty(len(bags), dtype=torch.float32)
        ctx.bags, ctx.c_kernels = bags, c_kernels
        ctx.scalars = logits.stride(0), logits.size(1), first_id  # the kernels' stride, width and first_id
        tensors = logits, bags.ids, bags.offsets, lse, sums
        if c_kernels:
            c_kernels.forward(*tensors, *ctx.scalars, len(bags))
        else:
            launching.launch("bow.forward", (len(bags),), *tensors, *ctx.scalars, TILE, BAG_TILE)
        ctx.save_for_backward(logits, lse)
        return lse, sums

    @staticmethod
    def backward(ctx: Any, d_lse: Tensor, d_sums: Tensor) -> tuple[Tensor | None, ...]:
        logits, lse = ctx.saved_tensors
        bags = ctx.bags
        d_logits = logits.new_empty_strided(logits.shape, logits.stride())
        tensors = logits, bags.ids, bags.offsets, lse, d_lse.contiguous(), d_sums.contiguous(), d_logits
        if ctx.c_kernels:
            ctx.c_kernels.backward(*tensors, *ctx.scalars, len(bags))
        else:
            grid = (len(bags), launching.tiles(logits.size(1), TILE))
            launching.launch("bow.backward", grid, *tensors, *ctx.scalars, TILE)
        return d_logits, None, None, None


def fused_bag_terms(
    logits: Tensor, bags: Bags, first_id: int, c_kernels: Kernels | None = None
) -> tuple[Tensor, Tensor]:
    """Implements `bag_terms` with `c_kernels` if given, and otherwise with Triton.

    `logits` may have any row stride, so a slice of its columns is not copied.
    """
    bags = replace(bags, ids=bags.ids.long().contiguous())
    return _FusedBagTerms.apply(logits if logits.stride(1) == 1 else logits.contiguous(), bags, first_id, c_kernels)
