"""Attention on a GPU: an autograd function that launches the Triton kernels.

The forward kernel saves no attention weights, only `lse`, the log-sum-exp of each softmax, from which the two backward
kernels recompute them. The first of those writes dq, and the second dk and dv.
"""

import math
from functools import cache
from typing import Any

import torch
from torch import Tensor

from .. import launching
from ..columns import cat_columns
from .gradients import empty_gradients
from .packing import Packing
from .scoring import BackendScoring
from .tiles import visits

# The supported head sizes. Triton needs powers of two, so each is the sum of a wide and a narrow part.
HEAD_PARTS = {
    32: (32, 0),
    64: (64, 0),
    80: (64, 16),
    96: (64, 32),
    128: (128, 0),
    192: (128, 64),
    256: (256, 0),
    512: (512, 0),
}

# By head size, the register limit at which an H100 fits one more program of the plain forward kernel. In half
# precision the compiler meets that limit with no spills. For other GPUs it does not.
HOPPER_REGISTERS = {64: 128, 96: 168}


def head_sizes(dtype: torch.dtype) -> list[int]:
    """Returns the head sizes that the kernels support in `dtype`. Float32 gets no tensor cores, so no large heads."""
    largest = {torch.float16: 512, torch.bfloat16: 512, torch.float32: 128}.get(dtype, 0)
    return [size for size in HEAD_PARTS if size <= largest]


def _tiling(kernel: str, size: int, dtype: torch.dtype) -> tuple[int, int, int]:
    """Returns the rows of the tile that a program owns, the rows of the tiles that it loops over, and its warps.

    `backward_keys` owns keys and loops over queries, and the other two do the reverse. Tiles have at most 64 rows,
    since dialogue is short and larger ones would be mostly empty. They have fewer where 64 would not fit in registers,
    or in the 99 KB of shared memory of a consumer GPU.
    """
    if size == 512:
        return (32, 16, 8) if kernel == "forward" else (16, 16, 8)
    if size > 128:
        return {"forward": (64, 32, 4), "backward_queries": (64, 16, 4), "backward_keys": (32, 32, 8)}[kernel]
    owned = 32 if dtype == torch.float32 else 64
    if kernel == "forward" or size <= 64:
        return owned, owned, 4
    return owned, 16 if kernel == "backward_keys" and size == 128 else 32, 4


def launch_options(
    kernel: str, heads: int, group: int, size: int, dtype: torch.dtype, dropout: bool, is_plain_hopper: bool
) -> dict[str, int]:
    """Returns one kernel's compile-time arguments, for `heads` heads of k that each serve `group` heads of q.

    `is_plain_hopper` says that the GPU is a Hopper, such as the H100, and that the kernel has no window, cap or sinks.
    """
    owned, looped, warps = _tiling(kernel, size, dtype)
    owns_keys = kernel == "backward_keys"
    wide, narrow = HEAD_PARTS[size]
    is_limited = is_plain_hopper and kernel == "forward" and dtype != torch.float32 and size in HOPPER_REGISTERS
    return {
        "HEADS": heads,
        "GROUP": group,
        "WIDE": wide,
        "NARROW": narrow,
        "QUERY_TILE": looped if owns_keys else owned,
        "KEY_TILE": owned if owns_keys else looped,
        "DROPOUT": dropout,
        "num_warps": warps,
        "num_stages": 2,
        **({"maxnreg": HOPPER_REGISTERS[size]} if is_limited else {}),
    }


@cache
def _is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9


def _visits(packing: Packing, query_tile: int, key_tile: int) -> list[Tensor]:
    """Returns the fields of `visits` as tensors on the device. They are cached in the packing."""
    if (plan := (query_tile, key_tile)) not in packing.plans:
        fields = (torch.from_numpy(each).int() for each in visits(packing, query_tile, key_tile))
        packing.plans[plan] = [each.to(packing.span_tensor.device, non_blocking=True) for each in fields]
    return packing.plans[plan]


def _launch(
    kernel: str, tensors: list[Tensor], packing: Packing, rate: float, seed: int, scoring: BackendScoring
) -> None:
    """Runs a kernel with a program for each tile of each head of k of each sample. `tensors` starts with q and k."""
    q, k = tensors[:2]
    _, heads, size = k.shape
    is_plain = packing.window is None and scoring.cap is None and scoring.sinks is None
    is_plain_hopper = is_plain and _is_hopper(q.device)
    options = launch_options(kernel, heads, q.size(1) // heads, size, q.dtype, rate > 0, is_plain_hopper)
    options |= {"Q_STRIDE": q.stride(0), "KV_STRIDE": k.stride(0)}
    mask = [packing.span_tensor, packing.query_ranges, *(packing.window or (None, None))]
    if kernel == "backward_keys":
        tiles = launching.tiles(max(span.keys for span in packing.spans), options["KEY_TILE"])
    else:
        mask += _visits(packing, options["QUERY_TILE"], options["KEY_TILE"])
        tiles = launching.tiles(max(span.queries for span in packing.spans), options["QUERY_TILE"])
    grid = (len(packing.spans), tiles, heads)
    # A seed beyond 31 bits would compile a second kernel, for 64-bit integers.
    scalars = seed % 2**31, scoring.scale, scoring.cap, float(rate)
    sinks = [scoring.sinks] if kernel == "forward" else []  # For the backward kernels they are part of `lse`.
    launching.launch(f"attention.{kernel}", grid, *tensors, *sinks, *mask, *scalars, **options)


class _FusedAttention(torch.autograd.Function):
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
        if len(q) == len(k):
            q, k, v = cat_columns([q, k, v]).split([q.size(1), k.size(1), v.size(1)], 1)
        else:
            q = cat_columns([q])
            k, v = cat_columns([k, v]).chunk(2, 1)
        out = q.new_empty(q.shape)
        lse = q.new_empty(len(q) * q.size(1) // k.size(1), k.size(1), dtype=torch.float32)
        ctx.settings = packing, rate, seed, BackendScoring(scale, cap, sinks)
        _launch("forward", [q, k, v, out, lse], *ctx.settings)
        ctx.save_for_backward(q, k, v, out, lse, sinks)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse, sinks = ctx.saved_tensors
        d_out = d_out.contiguous()
        dq, dk, dv = empty_gradients(q, k)
        deltas = torch.empty_like(lse)  # the first kernel writes them for the second
        _launch("backward_queries", [q, k, v, out, d_out, dq, lse, deltas], *ctx.settings)
        _launch("backward_keys", [q, k, v, d_out, dk, dv, lse, deltas], *ctx.settings)
        # A sink is a key whose value is zero. The kernels' logarithms are to base 2.
        d_sinks = -torch.exp(sinks - lse * math.log(2)) * deltas if ctx.needs_input_grad[-1] else None
        return dq, dk, dv, None, None, None, None, None, d_sinks


def fused_attention(
    q: Tensor, k: Tensor, v: Tensor, packing: Packing, rate: float, seed: int, scoring: BackendScoring
) -> Tensor:
    """Implements `attention` in Triton, given the grouped packing. The head size must be one of `head_sizes`."""
    return _FusedAttention.apply(q, k, v, packing, rate, seed, *scoring)
