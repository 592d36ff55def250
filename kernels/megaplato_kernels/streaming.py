"""Matmuls for inference on a CPU, by vector/matmul.c.

With few rows, a matmul's time is that of reading its weights, and this kernel streams them at the memory's bandwidth.
It accumulates in float32, so a float32 input with bf16 weights gives a float32 result. It is also batch-invariant: a
row's result is the same bit for bit whichever rows are beside it. So batching changes no reply even in bf16, whose
rounding would magnify any difference.
"""

from functools import cache

import torch
from torch import Tensor

from .linear import has_avx2, has_avx512, has_bf16_matmul
from .vector import Kernels, kernels

_VECTOR_BYTES = 64
_TILE_ROWS = 4


@cache
def _kernel(dtype: torch.dtype) -> Kernels | None:
    is_suited = has_avx512() and has_bf16_matmul() if dtype == torch.bfloat16 else has_avx2()
    return kernels("matmul", dtype) if is_suited else None


def can_stream(dtype: torch.dtype, inputs: int) -> bool:
    """Returns whether this CPU can stream weights of this dtype that have `inputs` columns."""
    return inputs * dtype.itemsize % _VECTOR_BYTES == 0 and _kernel(dtype) is not None


def streamed(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Returns x @ weight.T + bias, outside autograd. `x` and the result have the weight's dtype, or are float32.

    The weight must be contiguous. If it is bf16, `x` is rounded to that.
    """
    (rows, inputs), (outputs, columns), kernel = x.shape, weight.shape, _kernel(weight.dtype)
    is_float = x.dtype == torch.float32
    assert kernel and inputs == columns and (is_float or x.dtype == weight.dtype) and weight.is_contiguous()
    out = x.new_empty(rows, outputs)
    bias = None if bias is None else bias.to(x.dtype).contiguous()
    packed = weight.new_empty(rows + _TILE_ROWS - 1, inputs)
    kernel.matmul(out, x.contiguous(), weight, bias, packed, rows, outputs, inputs, is_float)
    return out
