"""Chooses a kernel backend for a device, and checks a backend against its reference."""

from collections.abc import Callable, Sequence
from typing import Literal

import torch
from torch import Tensor

# "fused" is Triton, for a GPU. "cpu" is the C of vector/ or, where that cannot be built, PyTorch.
# "batched" is plain PyTorch, and runs on any device.
Backend = Literal["fused", "cpu", "batched"]

# The largest `max_relative_error` against a float64 reference that a backend may show, by the dtype of its inputs.
TOLERANCES = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def fastest_backend(x: Tensor) -> Backend:
    """Returns the fastest backend for the device that `x` is on."""
    if x.is_cuda:
        return "fused"
    return "cpu" if x.is_cpu else "batched"


def max_relative_error(got: Sequence[Tensor], wanted: Sequence[Tensor]) -> float:
    """Returns the largest difference between corresponding elements of `got` and `wanted`. NaN counts as infinite.

    Each difference is divided by the largest magnitude in its wanted tensor, if that is above 1.
    """
    errors = [(a - b).abs().max() / b.abs().max().clamp(min=1) for a, b in zip(got, wanted, strict=True)]
    return torch.stack(errors).nan_to_num(torch.inf).max().item()


def check_kernels(measure_error: Callable[[], float], dtype: torch.dtype) -> str | None:
    """Tests some kernels. Returns None if they work, and otherwise the reason, as a clause that starts with "they".

    `measure_error` runs the kernels on inputs of type `dtype`, and returns their `max_relative_error`.
    """
    try:
        error = measure_error()
    except Exception as failure:  # Triton, its compiler and the driver each raise their own kinds
        cause: BaseException = failure
        while cause.__cause__:  # an error in a helper is wrapped once for each caller
            cause = cause.__cause__
        last_line = str(cause).strip().rpartition("\n")[2]
        return f"they failed to compile or run ({type(cause).__name__}: {last_line})"
    return f"they differ from the reference by {error:.1e}" if error > TOLERANCES[dtype] else None
