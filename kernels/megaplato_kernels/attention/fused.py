"""Launches the Triton kernels, as an autograd function."""

from typing import Any

import torch
import triton
from torch import Tensor

from . import triton_kernels
from .packing import Packing

HEAD_PARTS = {32: (32, 0), 64: (64, 0), 96: (64, 32), 128: (128, 0)}


def launch_options(kernel: Any, heads: int, size: int, dtype: torch.dtype, dropout: bool) -> dict[str, int]:
    """A kernel's compile-time arguments.

    Dialogue is short, so larger tiles would be mostly empty. The tile that a kernel loops over is halved where 64
    rows would not fit in registers.
    """
    if size not in HEAD_PARTS:
        raise ValueError(f"the kernels take heads of size {', '.join(map(str, HEAD_PARTS))}, not {size}")
    owned, looped = (32, 32) if dtype == torch.float32 else (64, 64)
    if kernel is not triton_kernels.forward and size > 64:
        looped = 32
    query_tile, key_tile = (looped, owned) if kernel is triton_kernels.backward_keys else (owned, looped)
    wide, narrow = HEAD_PARTS[size]
    return {
        "HEADS": heads,
        "WIDE": wide,
        "NARROW": narrow,
        "QUERY_TILE": query_tile,
        "KEY_TILE": key_tile,
        "DROPOUT": dropout,
        "num_warps": 4,
        "num_stages": 2,
    }


def _launch(kernel: Any, tensors: list[Tensor], packing: Packing, rate: float, seed: int) -> None:
    q = tensors[0]
    _, heads, size = q.shape
    options = launch_options(kernel, heads, size, q.dtype, rate > 0)
    if kernel is triton_kernels.backward_keys:
        tiles = triton.cdiv(max(span.keys for span in packing.spans), options["KEY_TILE"])
    else:
        tiles = triton.cdiv(max(span.queries for span in packing.spans), options["QUERY_TILE"])
    # A seed beyond 31 bits would compile a second kernel, for 64-bit integers.
    kernel[len(packing.spans), tiles, heads](*tensors, packing.table, seed % 2**31, size**-0.5, float(rate), **options)


class _FusedAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, packing: Packing, rate: float, seed: int) -> Tensor:
        out, log_sums = torch.empty_like(q), q.new_empty(q.shape[:2], dtype=torch.float32)
        ctx.settings = packing, rate, seed
        _launch(triton_kernels.forward, [q, k, v, out, log_sums], *ctx.settings)
        ctx.save_for_backward(q, k, v, out, log_sums)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, log_sums = ctx.saved_tensors
        d_out = d_out.contiguous()
        dq, dk, dv, deltas = (torch.empty_like(x) for x in (q, k, v, log_sums))
        _launch(triton_kernels.backward_queries, [q, k, v, out, d_out, dq, log_sums, deltas], *ctx.settings)
        _launch(triton_kernels.backward_keys, [q, k, v, d_out, dk, dv, log_sums, deltas], *ctx.settings)
        return dq, dk, dv, None, None, None


def fused_attention(q: Tensor, k: Tensor, v: Tensor, packing: Packing, rate: float, seed: int) -> Tensor:
    return _FusedAttention.apply(q.contiguous(), k.contiguous(), v.contiguous(), packing, rate, seed)
