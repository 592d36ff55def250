"""Attention on a CPU: an autograd function that calls vector/attention.c."""

import ctypes
import math
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from ..vector import kernels
from .gradients import empty_gradients
from .packing import Packing
from .scoring import BackendScoring

_QUERIES = 32  # in a tile, as the C file has it


class _Heads(ctypes.Structure):
    """Mirrors the struct of this name in the C file, as `_Problem` does too."""

    _fields_ = [("data", ctypes.c_void_p), ("row_stride", ctypes.c_int64), ("head_stride", ctypes.c_int64)]


class _Problem(ctypes.Structure):
    _fields_ = [
        *((name, _Heads) for name in ("q", "k", "v")),
        *((name, ctypes.c_void_p) for name in ("tiles", "query_ranges", "depths", "limits")),
        *((name, ctypes.c_int64) for name in ("tile_count", "heads", "group", "size", "seed")),
        *((name, ctypes.c_float) for name in ("scale", "cap", "rate")),
    ]


def _heads(x: Tensor) -> _Heads:
    return _Heads(x.data_ptr(), x.stride(0), x.stride(1))


def _with_unit_stride(x: Tensor) -> Tensor:
    """Makes the last axis contiguous. The kernels accept any strides for rows and heads."""
    return x if x.stride(2) == 1 else x.contiguous()


def _tiles(packing: Packing) -> Tensor:
    if "tiles" not in packing.plans:
        tiles = []
        for first, queries, key_start, keys in packing.spans:
            edges = *range(first, first + queries, _QUERIES), first + queries
            tiles += [(start, stop, key_start, key_start + keys) for start, stop in pairwise(edges)]
        packing.plans["tiles"] = torch.tensor(tiles, dtype=torch.int32)
    return packing.plans["tiles"]


def _problem(q: Tensor, k: Tensor, v: Tensor, packing: Packing, rate: float, seed: int, scoring: BackendScoring) -> Any:
    _, heads, size = k.shape
    tiles = _tiles(packing)
    window = [each.data_ptr() for each in packing.window] if packing.window else [None, None]
    mask = tiles.data_ptr(), packing.query_ranges.data_ptr(), *window
    counts = len(tiles), heads, q.size(1) // heads, size, seed % 2**32
    return ctypes.byref(_Problem(*map(_heads, (q, k, v)), *mask, *counts, scoring.scale, scoring.cap or 0, rate))


class _VectorAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        packing: Packing,
        rate: float,
        seed: int,
        scale: float,
        cap: float | None,
        sinks: Tensor | None,
    ) -> Tensor:
        q, k, v = map(_with_unit_stride, (q, k, v))
        sinks = None if sinks is None else sinks.contiguous()
        out = q.new_empty(q.shape)
        lse = q.new_empty(len(q) * q.size(1) // k.size(1), k.size(1), dtype=torch.float32)
        ctx.settings = packing, rate, seed, BackendScoring(scale, cap, None)
        ctx.kernels = kernels("attention", q.dtype)
        ctx.kernels.forward(_problem(q, k, v, *ctx.settings), _heads(out), sinks, lse)
        ctx.save_for_backward(q, k, v, out, lse, sinks)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse, sinks = ctx.saved_tensors
        d_out = _with_unit_stride(d_out)
        dq, dk, dv = empty_gradients(q, k)
        deltas = torch.empty_like(lse)
        rows, heads, size = k.shape
        parts = parts_per_head(heads)
        sums = lse.new_empty(heads, parts, rows, 2, size)
        tensors = map(_heads, (out, d_out, dq, dk, dv))
        ctx.kernels.backward(_problem(q, k, v, *ctx.settings), *tensors, lse, deltas, sums, parts, rows)
        d_sinks = -torch.exp(sinks - lse) * deltas if ctx.needs_input_grad[-1] else None  # a key whose value is 0
        return dq, dk, dv, None, None, None, None, None, d_sinks


def parts_per_head(heads: int) -> int:
    """Returns into how many parts the backward pass splits each head's work, to balance the threads' load."""
    threads = torch.get_num_threads()
    return min(threads // math.gcd(threads, heads), math.ceil(4 * threads / heads))


def vector_attention(
    q: Tensor, k: Tensor, v: Tensor, packing: Packing, rate: float, seed: int, scoring: BackendScoring
) -> Tensor:
    """Implements `attention` in C, given the grouped packing. The kernels must be built for the dtype of `q`."""
    return _VectorAttention.apply(q, k.to(q.dtype), v.to(q.dtype), packing, rate, seed, *scoring)
