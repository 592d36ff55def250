"""A linear layer, by the CPU's faster library.

torch's float32 products go to MKL, which leaves AVX-512 unused on AMD's processors. oneDNN uses it, and is twice as
fast there. On AMD's without AVX-512 it leads only in inference, and on Intel's only with a few rows, as in decoding.
The choice follows from the hardware and the shapes, never from a timing, so that runs repeat bit for bit.
"""

from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

_LEAST_WORK = 2**22  # multiplications. For fewer, setting a product up costs more than it saves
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
def multiplies_bf16() -> bool:
    """Whether the CPU has instructions for products in bf16. Any other is far slower in it than in float32."""
    return has_avx512() and _in_cpuinfo("avx512_bf16")


def takes_onednn(x: Tensor, weight: Tensor) -> bool:
    """Whether `linear` gives this product to oneDNN. `x` is [rows, inputs], and `weight` is [outputs, inputs]."""
    if not (x.is_cpu and x.dtype == torch.float32 and torch.backends.mkldnn.is_available()):
        return False
    if len(x) * weight.numel() < _LEAST_WORK:
        return False
    if is_amd():
        return has_avx512() or torch.is_inference_mode_enabled()
    return has_avx512() and len(x) <= FEW_ROWS


def _product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x @ weight.T + bias, by oneDNN, with no gradient."""
    # The operator that torch.compile uses. The public way in, to_mkldnn, copies every operand.
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def _weight_gradient(grad: Tensor, x: Tensor) -> Tensor:
    """grad.T @ x, by oneDNN.

    It copies a first operand that is transposed, so choose the order that copies less: x and then the result, or grad.
    """
    if x.numel() + grad.size(1) * x.size(1) < grad.numel():
        return _product(x.T, grad.T).T
    return _product(grad.T, x.contiguous().T)


def _forward(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if takes_onednn(x, weight):
        return _product(x, weight, bias)
    return x @ weight.T if bias is None else torch.addmm(bias, x, weight.T)


def input_gradient(grad: Tensor, weight: Tensor) -> Tensor:
    """The gradient of `linear`'s input."""
    return _product(grad, weight.T) if takes_onednn(grad, weight) else grad @ weight


def write_weight_gradient(grad: Tensor, x: Tensor, d_weight: Tensor) -> None:
    """The gradient of its weight. A GPU's product writes straight into `d_weight`."""
    if takes_onednn(x, d_weight):
        d_weight.copy_(_weight_gradient(grad, x))
    else:
        torch.mm(grad.T, x, out=d_weight)


def add_weight_gradient(grad: Tensor, x: Tensor, d_weight: Tensor) -> None:
    """The same, added to what `d_weight` holds."""
    if takes_onednn(x, d_weight):
        d_weight.add_(_weight_gradient(grad, x))
    else:
        torch.addmm(d_weight, grad.T, x, out=d_weight)


class _Linear(torch.autograd.Function):
    """One node of the graph, whichever library the shapes call for.

    Replicas have different numbers of rows. Were their graphs to differ too, their gradients would come in different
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
    """x @ weight.T + bias: [rows, inputs] and [outputs, inputs] give [rows, outputs]. It runs on any device."""
    return _Linear.apply(x, weight, bias) if torch.is_grad_enabled() else _forward(x, weight, bias)
