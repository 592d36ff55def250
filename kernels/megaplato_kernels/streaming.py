"""Inference's products on a CPU, by vector/product.c.

With few rows, a product's time is that of reading its weights, and this kernel reads them at the memory's rate. Its
sums are in float32, so float32 rows against bf16 weights give a float32 result. And a row's result is the same bit for
bit whichever rows are beside it, so in bf16, whose rounding would magnify any difference, a batch changes no reply.
"""

from functools import cache

import torch
from torch import Tensor

from .linear import has_avx2, has_avx512, multiplies_bf16
from .vector import Kernels, kernels

_VECTOR_BYTES = 64
_TILE_ROWS = 4


@cache
def _kernel(dtype: torch.dtype) -> Kernels | None:
    is_suited = has_avx512() and multiplies_bf16() if dtype == torch.bfloat16 else has_avx2()
    return kernels("product", dtype) if is_suited else None


def can_stream(dtype: torch.dtype, inputs: int) -> bool:
    """Whether this CPU can stream weights of this type, with so many columns."""
    return inputs * dtype.itemsize % _VECTOR_BYTES == 0 and _kernel(dtype) is not None


def streamed(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """x @ weight.T + bias, with no gradient. `x` is of the weight's type or float32, and so is the result.

    The weight must be contiguous. If it is bf16, `x` is rounded to that.
    """
    (rows, inputs), (outputs, columns), kernel = x.shape, weight.shape, _kernel(weight.dtype)
    is_float = x.dtype == torch.float32
    assert kernel and inputs == columns and (is_float or x.dtype == weight.dtype) and weight.is_contiguous()
    out = x.new_empty(rows, outputs)
    bias = None if bias is None else bias.to(x.dtype).contiguous()
    packed = weight.new_empty(rows + _TILE_ROWS - 1, inputs)
    kernel.product(out, x.contiguous(), weight, bias, packed, rows, outputs, inputs, is_float)
    return out
