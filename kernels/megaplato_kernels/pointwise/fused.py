"""Launches the pointwise kernels on a GPU. Each function takes the arguments of its namesake in vector/pointwise.c."""

from typing import Any

from torch import Tensor

from .. import launching
from ..launching import tiles

ROWS_PER_PART = 16  # the fewest rows in a partial sum, so that those sums stay small beside their input
_WIDEST_NORM = 8192
TILE = {"ROWS": 4, "COLUMNS": 512, "num_warps": 4}  # the tile of the element-wise kernels


def elementwise_options(gelu: int, rate: float) -> dict[str, Any]:
    return {"GELU": gelu, "DROPOUT": rate > 0, **TILE}


def norm_options(width: int, rate: float) -> dict[str, Any]:
    """Returns the norm kernels' launch options. A tile has whole rows, and 4,096 elements: 16 for each thread."""
    if width > _WIDEST_NORM:
        raise ValueError(f"the kernels take a hidden size of up to {_WIDEST_NORM}, not {width}")
    columns = 1 << (width - 1).bit_length()
    rows = min(max(1, 4096 // columns), ROWS_PER_PART)
    return {"DROPOUT": rate > 0, "ROWS": rows, "COLUMNS": columns, "num_warps": 8 if columns <= 4096 else 16}


def rotate_options(size: int) -> dict[str, Any]:
    """Returns the RoPE kernel's launch options. A tile is some rows of one head."""
    return {"HALF": size // 2, "ROWS": 32, "COLUMNS": 1 << (size // 2 - 1).bit_length(), "num_warps": 4}


def _grid(rows: int, width: int) -> tuple[int, int]:
    return tiles(rows, TILE["ROWS"]), tiles(width, TILE["COLUMNS"])


def forward(*arguments: Any) -> None:
    *tensors, gelu, rows, width, seed, rate = arguments
    options = elementwise_options(gelu, rate)
    launching.launch("pointwise.forward", _grid(rows, width), *tensors, rows, width, seed, rate, **options)


def backward(*arguments: Any) -> None:
    *tensors, gelu, parts, stride, rows, width, seed, rate = arguments
    grid, options = (parts, tiles(width, TILE["COLUMNS"])), elementwise_options(gelu, rate)
    launching.launch("pointwise.backward", grid, *tensors, stride, rows, width, seed, rate, **options)


def swiglu_forward(x: Tensor, out: Tensor, rows: int, width: int) -> None:
    launching.launch("pointwise.swiglu_forward", _grid(rows, width), x, out, rows, width, **TILE)


def swiglu_backward(x: Tensor, grad: Tensor, rows: int, width: int) -> None:
    launching.launch("pointwise.swiglu_backward", _grid(rows, width), x, grad, rows, width, **TILE)


def rotate(x: Tensor, cos: Tensor, sin: Tensor, stride: int, rows: int, heads: int, half: int, sign: float) -> None:
    options = rotate_options(2 * half)
    grid = tiles(rows, options["ROWS"]), heads
    launching.launch("pointwise.rotate", grid, x, cos, sin, stride, rows, sign, **options)


def norm_forward(*arguments: Any) -> None:
    *_, rows, width, _, rate = arguments
    options = norm_options(width, rate)
    launching.launch("pointwise.norm_forward", (tiles(rows, options["ROWS"]),), *arguments, **options)


def norm_backward(*arguments: Any) -> None:
    *tensors, parts, stride, rows, width, seed, rate = arguments
    options = norm_options(width, rate)
    launching.launch("pointwise.norm_backward", (parts,), *tensors, stride, rows, width, seed, rate, **options)
