"""What the kernels have in common: how a backend is chosen, and how one is judged against its reference."""

from collections.abc import Callable, Sequence
from typing import Literal

import torch
from torch import Tensor

Backend = Literal["fused", "cpu", "batched"]

TOLERANCES = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def fastest_backend(x: Tensor) -> Backend:
    return "fused" if x.is_cuda else "cpu" if x.is_cpu else "batched"


def worst_difference(got: Sequence[Tensor], wanted: Sequence[Tensor]) -> float:
    """Relative to each tensor's size. NaN counts as infinite."""
    errors = [(a - b).abs().max() / b.abs().max().clamp(min=1) for a, b in zip(got, wanted, strict=True)]
    return torch.stack(errors).nan_to_num(torch.inf).max().item()


def fault(measure_error: Callable[[], float], dtype: torch.dtype) -> str | None:
    """Why some kernels must not be used, or None if they work."""
    try:
        error = measure_error()
    except Exception as failure:  # Triton, its compiler and the driver each raise their own kinds
        cause: BaseException = failure
        while cause.__cause__:  # an error in a helper is wrapped once for each caller
            cause = cause.__cause__
        last_line = str(cause).strip().rpartition("\n")[2]
        return f"they failed to compile or run ({type(cause).__name__}: {last_line})"
    return f"they differ from the reference by {error:.1e}" if error > TOLERANCES[dtype] else None
