"""A linear layer that uses the faster of the CPU's two matmul libraries.

torch's float32 matmuls go to MKL, which leaves AVX-512 unused on AMD's processors. oneDNN uses it, and is twice as
fast there. On AMD's without AVX-512 it leads only in inference, and on Intel's only with a few rows, as in decoding.
The choice follows from the hardware and the shapes, never from a timing, so that runs repeat bit for bit.
"""

from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

_MIN_WORK = 2**22  # multiply-adds. In a smaller matmul, oneDNN's set-up costs more than it saves
FEW_ROWS = 32  # beyond these, the arithmetic takes longer than reading the weights


def _in_cpuinfo(word: str) -> bool:
    processors = Path("/proc/cpuinfo")
    return processors.exists() and word in processors.read_text()


@cache
def is_amd() -> bool:
    return _in_cpuinfo("AuthenticAMD")


@cache
def has_avx512() -> bool:
    return torch.backends.cpu.get_cpu_capability() == "AVX512"


@cache
def has_avx2() -> bool:
    return torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


@cache
def has_amx() -> bool:
    return _in_cpuinfo("amx_bf16")


@cache
def has_bf16_matmul() -> bool:
    """Returns whether the CPU has bf16 matmul instructions. Without them, bf16 is far slower than float32."""
    return has_avx512() and _in_cpuinfo("avx512_bf16")


def uses_onednn(x: Tensor, weight: Tensor) -> bool:
    """Returns whether `linear` uses oneDNN for `x`, [rows, inputs], and `weight`, [outputs, inputs]."""
    if not (x.is_cpu and x.dtype == torch.float32 and torch.backends.mkldnn.is_available()):
        return False
    if len(x) * weight.numel() < _MIN_WORK:
        return False
    if is_amd():
        return has_avx512() or torch.is_inference_mode_enabled()
    return has_avx512() and len(x) <= FEW_ROWS


def _onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Returns x @ weight.T + bias, computed by oneDNN outside autograd."""
    # The operator that torch.compile uses. The public way in, to_mkldnn, copies every operand.
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def _weight_gradient(grad: Tensor, x: Tensor) -> Tensor:
    """Returns grad.T @ x, computed by oneDNN.

    oneDNN copies a transposed first operand. So this chooses the order that copies less: x and the result, or grad.
    """
    if x.numel() + grad.size(1) * x.size(1) < grad.numel():
        return _onednn_linear(x.T, grad.T).T
    return _onednn_linear(grad.T, x.contiguous().T)


def _forward(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if uses_onednn(x, weight):
        return _onednn_linear(x, weight, bias)
    return x @ weight.T if bias is None else torch.addmm(bias, x, weight.T)


def input_gradient(grad: Tensor, weight: Tensor) -> Tensor:
    """Returns the gradient of `linear`'s input."""
    return _onednn_linear(grad, weight.T) if uses_onednn(grad, weight) else grad @ weight


def write_weight_gradient(grad: Tensor, x: Tensor, d_weight: Tensor) -> None:
    """Writes the gradient of `linear`'s weight to `d_weight`. On a GPU that needs no temporary tensor."""
    if uses_onednn(x, d_weight):
        d_weight.copy_(_weight_gradient(grad, x))
    else:
        torch.mm(grad.T, x, out=d_weight)


def add_weight_gradient(grad: Tensor, x: Tensor, d_weight: Tensor) -> None:
    """Adds the gradient of `linear`'s weight to `d_weight`."""
    if uses_onednn(x, d_weight):
        d_weight.add_(_weight_gradient(grad, x))
    else:
        torch.addmm(d_weight, grad.T, x, out=d_weight)


class _LinearFunction(torch.autograd.Function):
    """Makes a linear layer one node of the autograd graph, whichever library its shapes call for.

    Replicas have different numbers of tokens. If their graphs differed too, their gradients would come in different
    orders, and ZeRO's collectives would not match.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _forward(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        x, weight = ctx.saved_tensors
        grad = grad.contiguous()
        d_weight = weight.new_empty(weight.shape)
        write_weight_gradient(grad, x, d_weight)
        return input_gradient(grad, weight), d_weight, grad.sum(0) if ctx.needs_input_grad[2] else None


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Returns x @ weight.T + bias, on any device: [rows, inputs] and [outputs, inputs] give [rows, outputs]."""
    return _LinearFunction.apply(x, weight, bias) if torch.is_grad_enabled() else _forward(x, weight, bias)
