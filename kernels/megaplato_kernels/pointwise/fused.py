"""The pointwise functions on a GPU, with one Triton launch each. pytorch.py has their arguments and results."""

from typing import Any

import torch
from torch import Tensor

from .. import launching
from ..dropout import Mask

_MOST_PARTS = 256  # about two programs for each of an H100's 132 multiprocessors
_ROWS_A_PART = 16  # at least, so that the partial sums stay small beside what is summed
_WIDEST_NORM = 8192
TILE = {"ROWS": 4, "COLUMNS": 512, "num_warps": 4}  # of the kernels that treat each element alone
_GELUS = {None: 0, "none": 1, "tanh": 2}  # the kernels' constant GELU, by torch's name for the approximation


def parts(rows: int) -> int:
    return min(_MOST_PARTS, launching.tiles(rows, _ROWS_A_PART))


def elementwise_options(approximate: str | None, mask: Mask) -> dict[str, Any]:
    return {"GELU": _GELUS[approximate], "DROPOUT": mask.rate > 0, **TILE}


def norm_options(width: int, mask: Mask) -> dict[str, Any]:
    """A tile is whole rows, as many as make 4,096 elements. That is 16 for each thread."""
    if width > _WIDEST_NORM:
        raise ValueError(f"the kernels take states of up to {_WIDEST_NORM} numbers, not {width}")
    columns = 1 << (width - 1).bit_length()
    rows = min(max(1, 4096 // columns), _ROWS_A_PART)
    return {"DROPOUT": mask.rate > 0, "ROWS": rows, "COLUMNS": columns, "num_warps": 8 if columns <= 4096 else 16}


def _scalars(x: Tensor, mask: Mask) -> tuple[int, int, int, float]:
    """The rows, width, seed and rate. A seed beyond 31 bits would compile a second kernel, for 64-bit integers."""
    return len(x), x.size(1), mask.seed % 2**31, float(mask.rate)


def _forward(x: Tensor, residual: Tensor | None, approximate: str | None, mask: Mask) -> Tensor:
    out = torch.empty_like(x)
    options = elementwise_options(approximate, mask)
    grid = launching.tiles(len(x), options["ROWS"]), launching.tiles(x.size(1), options["COLUMNS"])
    launching.launch("pointwise.forward", grid, x, residual, out, *_scalars(x, mask), **options)
    return out


def _backward(
    grad: Tensor, x: Tensor | None, dx: Tensor | None, approximate: str | None, mask: Mask, d_bias: Tensor | None
) -> None:
    options = elementwise_options(approximate, mask)
    programs, stride = (parts(len(grad)), 0) if d_bias is None else (len(d_bias), d_bias.stride(0))
    grid = programs, launching.tiles(grad.size(1), options["COLUMNS"])
    scalars = stride, *_scalars(grad, mask)
    launching.launch("pointwise.backward", grid, grad, x, dx, d_bias, *scalars, **options)


def add(residual: Tensor, branch: Tensor, mask: Mask) -> Tensor:
    return _forward(branch, residual, None, mask)


def add_backward(grad: Tensor, mask: Mask, d_bias: Tensor | None) -> Tensor:
    d_branch = torch.empty_like(grad) if mask.rate else None
    if mask.rate or d_bias is not None:
        _backward(grad, None, d_branch, None, mask, d_bias)
    return grad if d_branch is None else d_branch


def gelu(x: Tensor, approximate: str, mask: Mask) -> Tensor:
    return _forward(x, None, approximate, mask)


def gelu_backward(grad: Tensor, x: Tensor, approximate: str, mask: Mask, d_bias: Tensor | None) -> Tensor:
    _backward(grad, x, grad, approximate, mask, d_bias)
    return grad


def _swiglu(kernel: str, x: Tensor, half: Tensor) -> None:
    grid = launching.tiles(len(x), TILE["ROWS"]), launching.tiles(half.size(1), TILE["COLUMNS"])
    launching.launch(kernel, grid, x, half, len(x), half.size(1), **TILE)


def swiglu(x: Tensor) -> Tensor:
    out = x.new_empty(len(x), x.size(1) // 2)
    _swiglu("pointwise.swiglu_forward", x, out)
    return out


def swiglu_backward(grad: Tensor, x: Tensor) -> Tensor:
    _swiglu("pointwise.swiglu_backward", x, grad)
    return x


def rotate_options(size: int) -> dict[str, Any]:
    """A tile is some rows of one head."""
    return {"HALF": size // 2, "ROWS": 32, "COLUMNS": 1 << (size // 2 - 1).bit_length(), "num_warps": 4}


def rotate(x: Tensor, cos: Tensor, sin: Tensor, sign: int = 1) -> None:
    rows, heads, size = x.shape
    options = rotate_options(size)
    grid = launching.tiles(rows, options["ROWS"]), heads
    launching.launch("pointwise.rotate", grid, x, cos, sin, x.stride(0), rows, float(sign), **options)


def rotate_backward(grad: Tensor, cos: Tensor, sin: Tensor) -> None:
    rotate(grad, cos, sin, sign=-1)


def norm(
    x: Tensor, branch: Tensor | None, mask: Mask, gain: Tensor, shift: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor | None, Tensor]:
    total = None if branch is None else torch.empty_like(x)
    normed = torch.empty_like(x)
    inverses = x.new_empty(len(x), dtype=torch.float32)
    means = None if shift is None else torch.empty_like(inverses)
    options = norm_options(x.size(1), mask)
    grid = (launching.tiles(len(x), options["ROWS"]),)
    tensors = x, branch, gain, shift, total, normed, means, inverses
    launching.launch("pointwise.norm_forward", grid, *tensors, eps, *_scalars(x, mask), **options)
    return x if total is None else total, normed, means, inverses


def norm_backward(
    d_normed: Tensor,
    d_total: Tensor | None,
    saved: tuple[Tensor, Tensor | None, Tensor],
    gain: Tensor,
    mask: Mask,
    d_vectors: tuple[Tensor, Tensor | None, Tensor | None],
) -> tuple[Tensor, Tensor]:
    d_gain = d_vectors[0]
    dx = torch.empty_like(d_normed)
    d_branch = torch.empty_like(dx) if mask.rate else None
    tensors = d_normed, d_total, *saved, gain, dx, d_branch, *d_vectors
    scalars = d_gain.stride(0), *_scalars(dx, mask)  # the three gradients are columns of one tensor
    launching.launch("pointwise.norm_backward", (len(d_gain),), *tensors, *scalars, **norm_options(dx.size(1), mask))
    return dx, dx if d_branch is None else d_branch
