"""The operations between a block's matmuls: norms, activations, RoPE, dropout and the residual sum.

They are limited by memory bandwidth, so each kernel fuses all that can be done in one pass. Tensors are contiguous
[rows, width], with a row for each token. Autograd does not track these functions.

Each has a `_backward`, which draws any mask again from its seed. `branch` and the GELU's `x` come from a linear layer,
so the backward also sums that layer's bias gradient, if it has a bias. The gradient of a vector (a bias, or a norm's
weight) is written as partial sums, [parts, width], one for each program or thread. The caller then reduces those of all
of a block's vectors at once.

    fused.py  launches triton_kernels.py on a GPU. A CPU has the same functions in vector/pointwise.c
    check.py  the comparison of a backend with autograd
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from .. import vector
from ..backends import Backend
from ..dropout import DropoutMask
from ..launching import tiles
from . import fused

_MAX_PARTS = 256  # about two programs for each of an H100's 132 multiprocessors
GELUS = {None: 0, "none": 1, "tanh": 2}  # as the kernels number them, by torch's name for the approximation


def parts(rows: int) -> int:
    """Returns how many partial sums the gradient of a vector has, for an input of `rows` rows."""
    return min(_MAX_PARTS, tiles(rows, fused.ROWS_PER_PART))


def _scalars(x: Tensor, mask: DropoutMask) -> tuple[int, int, int, float]:
    """Returns the rows, width, seed and dropout rate. A seed beyond 31 bits would compile a second Triton kernel."""
    return x.size(0), x.size(1), mask.seed % 2**31, float(mask.rate)


@dataclass(frozen=True)
class PointwiseKernels:
    """Wraps one backend's pointwise kernels. Each method makes at most one kernel call."""

    kernels: Any

    def add(self, residual: Tensor, branch: Tensor, mask: DropoutMask) -> Tensor:
        """Returns residual + dropout(branch)."""
        out = torch.empty_like(branch)
        self.kernels.forward(branch, residual, out, GELUS[None], *_scalars(branch, mask))
        return out

    def add_backward(self, grad: Tensor, mask: DropoutMask, d_bias: Tensor | None) -> Tensor:
        """Returns the branch's gradient, and writes any `d_bias`. The residual's gradient is `grad` itself."""
        d_branch = torch.empty_like(grad) if mask.rate else None
        if mask.rate or d_bias is not None:
            self._backward(grad, None, d_branch, None, mask, d_bias)
        return grad if d_branch is None else d_branch

    def gelu(self, x: Tensor, approximate: str, mask: DropoutMask) -> Tensor:
        """Returns dropout(gelu(x))."""
        out = torch.empty_like(x)
        self.kernels.forward(x, None, out, GELUS[approximate], *_scalars(x, mask))
        return out

    def gelu_backward(
        self, grad: Tensor, x: Tensor, approximate: str, mask: DropoutMask, d_bias: Tensor | None
    ) -> Tensor:
        """Overwrites `grad` with the gradient of `x` and returns it. Also writes any `d_bias`."""
        self._backward(grad, x, grad, approximate, mask, d_bias)
        return grad

    def _backward(
        self,
        grad: Tensor,
        x: Tensor | None,
        dx: Tensor | None,
        gelu: str | None,
        mask: DropoutMask,
        d_bias: Tensor | None,
    ) -> None:
        runs = (parts(grad.size(0)), 0) if d_bias is None else (d_bias.size(0), d_bias.stride(0))
        self.kernels.backward(grad, x, dx, d_bias, GELUS[gelu], *runs, *_scalars(grad, mask))

    def swiglu(self, x: Tensor) -> Tensor:
        """Returns silu(gate) * up, where gate and up are the left and right halves of `x`."""
        out = x.new_empty(x.size(0), x.size(1) // 2)
        self.kernels.swiglu_forward(x, out, *out.shape)
        return out

    def swiglu_backward(self, grad: Tensor, x: Tensor) -> Tensor:
        """Overwrites `x` with its gradient, and returns it."""
        self.kernels.swiglu_backward(x, grad, *grad.shape)
        return x

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor, sign: float = 1.0) -> None:
        """Applies RoPE in place to [rows, heads, size], with any row stride. `cos` and `sin` are [rows, size / 2]."""
        rows, heads, size = x.shape
        self.kernels.rotate(x, cos, sin, x.stride(0), rows, heads, size // 2, sign)

    def rotate_backward(self, grad: Tensor, cos: Tensor, sin: Tensor) -> None:
        self.rotate(grad, cos, sin, sign=-1.0)

    def norm(
        self, x: Tensor, branch: Tensor | None, mask: DropoutMask, weight: Tensor, bias: Tensor | None, eps: float
    ) -> tuple[Tensor, Tensor, Tensor | None, Tensor]:
        """Returns the sum x + dropout(branch), its norm, and each row's mean and reciprocal standard deviation.

        With no branch, the sum is `x`. With no bias it is RMSNorm, which has no mean.
        """
        total = None if branch is None else torch.empty_like(x)
        normed = torch.empty_like(x)
        rstd = x.new_empty(x.size(0), dtype=torch.float32)
        means = None if bias is None else torch.empty_like(rstd)
        tensors = x, branch, weight, bias, total, normed, means, rstd
        self.kernels.norm_forward(*tensors, float(eps), *_scalars(x, mask))
        return x if total is None else total, normed, means, rstd

    def norm_backward(
        self,
        d_normed: Tensor,
        d_total: Tensor | None,
        saved: Sequence[Tensor | None],
        weight: Tensor,
        mask: DropoutMask,
        d_vectors: tuple[Tensor, Tensor | None, Tensor | None],
    ) -> tuple[Tensor, Tensor]:
        """Returns the gradients of `x` and of the branch, given those of the norm and, if it was used too, the sum.

        `saved` holds the sum, the means and the reciprocal standard deviations. `d_vectors` receives the gradients of
        the norm's weight, the norm's bias and the branch's bias, where those exist. They must be columns of one tensor.
        """
        d_weight = d_vectors[0]
        dx = torch.empty_like(d_normed)
        d_branch = torch.empty_like(dx) if mask.rate else None
        tensors = d_normed, d_total, *saved, weight, dx, d_branch, *d_vectors
        self.kernels.norm_backward(*tensors, d_weight.size(0), d_weight.stride(0), *_scalars(dx, mask))
        return dx, dx if d_branch is None else d_branch


@cache
def pointwise_kernels(backend: Backend, dtype: torch.dtype) -> PointwiseKernels | None:
    """Returns the backend's kernels for `dtype`, or None if it has none here and the caller must use PyTorch."""
    if backend == "batched":
        return None
    kernels = fused if backend == "fused" else vector.kernels("pointwise", dtype)
    return PointwiseKernels(kernels) if kernels else None
