"""Compares a backend with autograd in float64: in the tests, and once at the start of every run on a GPU."""

import torch
from torch import Tensor
from torch.nn import functional as F

from ..backends import Backend, check_kernels, max_relative_error
from ..dropout import DropoutMask
from . import parts, pointwise_kernels

_EPS = 1e-5


class PointwiseCheck:
    """Holds random operands of one shape. Each method returns the largest error of one kernel and its backward."""

    def __init__(self, backend: Backend, like: Tensor, rate: float) -> None:
        functions = pointwise_kernels(backend, like.dtype)
        assert functions
        self.functions = functions
        self.mask = DropoutMask(rate, seed=1234)
        generator = torch.Generator().manual_seed(0)
        self.x, self.branch, self.grad, self.d_total, vectors = (
            torch.randn(like.shape, generator=generator).to(like) for _ in range(5)
        )
        self.weight, self.bias = vectors[0].clone(), vectors[-1].flip(0)
        # As in a block, the gradients of the vectors are columns of one tensor, which starts undefined.
        self.d_vectors = like.new_full((parts(len(like)), 3, like.size(1)), torch.nan).unbind(1)
        # No backend returns its mask, so it is read off a sum of ones.
        self.kept = self.functions.add(torch.zeros_like(like), torch.ones_like(like), self.mask) > 0
        self.factors = self.kept.double() / (1 - rate)

    def has_right_dropout_rate(self) -> bool:
        """Returns whether the mask drops the right fraction of elements, to six standard deviations.

        The reference borrows the backend's mask, and so would agree with a wrong one.
        """
        return abs(self.kept.double().mean().item() - (1 - self.mask.rate)) <= 3 / self.kept.numel() ** 0.5

    def add(self) -> float:
        d_bias = self.d_vectors[0]
        total = self.functions.add(self.x, self.branch, self.mask)
        d_branch = self.functions.add_backward(self.grad, self.mask, d_bias)
        unbiased = self.functions.add_backward(self.grad, self.mask, None)
        dropped = self.grad * self.factors
        wanted = [self.x + self.branch * self.factors, dropped, dropped, dropped.sum(0)]
        return max_relative_error([total, d_branch, unbiased, d_bias.sum(0)], wanted)

    def gelu(self, approximate: str) -> float:
        d_bias = self.d_vectors[0]
        out = self.functions.gelu(self.x, approximate, self.mask)
        dx = self.functions.gelu_backward(self.grad.clone(), self.x, approximate, self.mask, d_bias)
        x = self.x.double().requires_grad_()
        expected = F.gelu(x, approximate=approximate) * self.factors
        (expected_dx,) = torch.autograd.grad(expected, x, self.grad.double())
        return max_relative_error([out, dx, d_bias.sum(0)], [expected, expected_dx, expected_dx.sum(0)])

    def swiglu(self) -> float:
        both = torch.cat([self.x, self.branch], 1)
        exact = both.double().requires_grad_()
        expected = F.silu(exact.chunk(2, 1)[0]) * exact.chunk(2, 1)[1]
        got = [self.functions.swiglu(both), self.functions.swiglu_backward(self.grad, both)]
        return max_relative_error(got, [expected, *torch.autograd.grad(expected, exact, self.grad.double())])

    def rotate(self, size: int) -> float:
        """Checks RoPE on two heads out of three, against a multiplication of complex numbers."""
        generator = torch.Generator().manual_seed(0)
        heads = torch.randn(len(self.x), 3, size, generator=generator).to(self.x)
        angles = 9 * torch.rand(len(self.x), size // 2, generator=generator).to(self.x.device)
        got, wanted = [], []
        for function, sign in (self.functions.rotate, 1), (self.functions.rotate_backward, -1):
            got.append(heads.clone())
            function(got[-1][:, :2], angles.cos(), angles.sin())
            rotated = torch.complex(*heads[:, :2].double().chunk(2, 2)) * (sign * 1j * angles.double()).exp()[:, None]
            wanted.append(torch.cat([torch.cat([rotated.real, rotated.imag], 2), heads[:, 2:]], 1))
        return max_relative_error(got, wanted)

    def norm(self, has_branch: bool, uses_total: bool, is_rms: bool = False) -> float:
        """Checks LayerNorm or RMSNorm. An RMSNorm's branch has no bias."""
        d_weight, d_bias, d_branch_bias = self.d_vectors
        total, normed, *statistics = self.functions.norm(
            self.x, self.branch if has_branch else None, self.mask, self.weight, None if is_rms else self.bias, _EPS
        )
        d_vectors = (d_weight, None, None) if is_rms else (d_weight, d_bias, d_branch_bias if has_branch else None)
        dx, d_branch = self.functions.norm_backward(
            self.grad, self.d_total if uses_total else None, (total, *statistics), self.weight, self.mask, d_vectors
        )
        got = [total, normed, dx, d_weight.sum(0)]

        x, weight = (each.double().requires_grad_() for each in (self.x, self.weight))
        summed = x + self.branch * self.factors if has_branch else x
        if is_rms:
            expected = F.rms_norm(summed, x.shape[1:], weight, _EPS)
        else:
            expected = F.layer_norm(summed, x.shape[1:], weight, self.bias.double(), _EPS)
        loss = (expected * self.grad).sum() + ((summed * self.d_total).sum() if uses_total else 0)
        gradients = torch.autograd.grad(loss, (x, weight))
        wanted = [summed, expected, *gradients]
        if has_branch:
            got.append(d_branch)
            wanted.append(gradients[0] * self.factors)
        if has_branch and not is_rms:
            got.append(d_branch_bias.sum(0))
            wanted.append(wanted[-1].sum(0))
        if not is_rms:
            got.append(d_bias.sum(0))
            wanted.append(self.grad.double().sum(0))
        return max_relative_error(got, wanted)


def max_error(backend: Backend, like: Tensor, activation: str, rate: float, head_size: int = 64) -> float:
    """Returns the largest error of the kernels that a block needs, on tensors shaped and typed as `like`.

    `activation` is a GELU's approximation, or "swiglu", which comes with RMSNorm and RoPE.
    """
    check = PointwiseCheck(backend, like, rate)
    if not check.has_right_dropout_rate():
        return torch.inf
    is_gated = activation == "swiglu"
    norms = check.norm(False, True, is_gated), check.norm(True, True, is_gated), check.norm(True, False, is_gated)
    others = [check.swiglu(), check.rotate(head_size)] if is_gated else [check.gelu(activation)]
    return max(check.add(), *norms, *others)


def check_fused(
    device: torch.device, width: int, activation: str, dtype: torch.dtype, rate: float, head_size: int = 64
) -> str | None:
    """Tests the Triton kernels with a run's settings. Returns None if they work, and otherwise the reason."""
    like = torch.empty(37, width, dtype=dtype, device=device)
    errors = (max_error("fused", like, activation, each, head_size) for each in {0.0, rate})
    return check_kernels(lambda: max(errors), dtype)  # a rate of 0 compiles different kernels
