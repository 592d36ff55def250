"""A linear layer for skinny matmuls: a few tokens and a large weight, as in decoding and in the bag-of-words head.

Inference on a CPU uses streaming.py's kernel if it can. Otherwise, and in training, the matmul is torch's. MKL is slow
at this shape on AMD's processors. There the weight is split into equal blocks of rows, called slabs, and one batched
matmul over them takes a third less time than the plain forward matmul. On Intel's processors slabs take up to twice as
long, and are not used.
"""

from typing import Any

import torch
from torch import Tensor

from . import aligned
from .linear import FEW_ROWS, has_amx, is_amd, linear, uses_onednn
from .streaming import can_stream, streamed

_SLABS = 8
_MAX_ROWS_FOR_SLABS = 256


def _cut(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """Cuts `x` along `dim` into equal slabs, stacked on a new first axis. Returns them, and what is left over."""
    width = x.size(dim) // _SLABS
    even, rest = x.split([_SLABS * width, x.size(dim) % _SLABS], dim)
    return even.unflatten(dim, (_SLABS, width)).movedim(dim, 0), rest


class SlabLinear(torch.autograd.Function):
    """Computes `F.linear` as a batched matmul over slabs of the weight."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        slabs, rest = _cut(weight, 0)  # [slabs, entries // slabs, width] and [entries % slabs, width]
        out = torch.cat([*torch.bmm(x.expand(_SLABS, -1, -1), slabs.mT), x @ rest.T], 1)
        return out if bias is None else out.add_(bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        x, weight = ctx.saved_tensors
        slabs, rest = _cut(weight, 0)
        grad_slabs, grad_rest = _cut(grad, 1)
        dx = torch.bmm(grad_slabs, slabs).sum(0).addmm_(grad_rest, rest)
        d_weight = grad.T @ x
        d_bias = grad.sum(0) if ctx.needs_input_grad[2] else None
        return dx, d_weight, d_bias


def _streams(x: Tensor, weight: Tensor) -> bool:
    """Returns whether the streaming kernel takes this matmul.

    In bf16 it takes any number of rows, so that a row's result does not depend on that number.
    """
    if not (x.is_cpu and torch.is_inference_mode_enabled() and weight.is_contiguous()):
        return False
    return (weight.dtype == torch.bfloat16 or x.size(0) <= FEW_ROWS) and can_stream(weight.dtype, weight.size(1))


def inference_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Returns x @ weight.T + bias for a layer in inference. With a bf16 weight, it may have only bf16's precision."""
    is_bf16 = weight.dtype == torch.bfloat16
    if _streams(x, weight) and not (is_bf16 and has_amx() and x.size(0) > FEW_ROWS):  # the kernel leaves AMX unused
        return streamed(x, weight, bias)
    if not is_bf16:
        return skinny_linear(x, weight, bias)
    if x.dtype == weight.dtype:
        return linear(x, weight, bias)
    out = linear(x.to(weight.dtype), weight).to(x.dtype)
    return out if bias is None else out.add_(bias)


def skinny_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Returns x @ weight.T + bias, on any device: [rows, inputs] and [outputs, inputs] give [rows, outputs].

    In inference, `x` and the result may be float32 with a bf16 weight, if that weight can be streamed.
    """
    if _streams(x, weight):
        return streamed(x, weight, bias)
    suits_slabs = x.is_cpu and x.dtype == torch.float32 and len(x) <= _MAX_ROWS_FOR_SLABS and is_amd()
    if suits_slabs and not uses_onednn(x, weight):
        return SlabLinear.apply(x, weight, bias)
    if torch.is_grad_enabled() and aligned.is_needed(weight):
        return aligned.AlignedLinear.apply(x, weight, bias)
    return linear(x, weight, bias)
