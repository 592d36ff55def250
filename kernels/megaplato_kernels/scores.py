"""A linear layer for a few rows against a long table, as the BOW head has.

On AMD's processors MKL is slow at that shape: as a batch over slabs of the table, the forward product takes a third
less time. On Intel's, slabs take up to twice as long.
"""

from typing import Any

import torch
from torch import Tensor

from .linear import is_amd, linear, takes_onednn

_SLABS = 8
_FEW_ROWS = 256


def _cut(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """Equal slabs along `dim`, as a batch, and what is left over."""
    width = x.size(dim) // _SLABS
    even, rest = x.split([_SLABS * width, x.size(dim) % _SLABS], dim)
    return even.unflatten(dim, (_SLABS, width)).movedim(dim, 0), rest


class SlabLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, table: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, table)
        slabs, rest = _cut(table, 0)
        scores = torch.cat([*torch.bmm(x.expand(_SLABS, -1, -1), slabs.mT), x @ rest.T], 1)
        return scores if bias is None else scores.add_(bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        x, table = ctx.saved_tensors
        (slabs, rest), (grad_slabs, grad_rest) = _cut(table, 0), _cut(grad, 1)
        dx = torch.bmm(grad_slabs, slabs).sum(0).addmm_(grad_rest, rest)
        return dx, grad.T @ x, grad.sum(0) if ctx.needs_input_grad[2] else None


def table_scores(x: Tensor, table: Tensor, bias: Tensor | None) -> Tensor:
    if x.is_cpu and x.dtype == torch.float32 and len(x) <= _FEW_ROWS and is_amd() and not takes_onednn(x, table):
        return SlabLinear.apply(x, table, bias)
    return linear(x, table, bias)
