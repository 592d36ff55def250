"""Quantises a matrix to 8 or 4 bits: a code for each element, and a float32 scale for each block of them.

A base is quantised anew wherever it is loaded, so every device must find the same codes. Otherwise an export would
merge an adapter into another base than the one that it was trained on. bitsandbytes dequantises the codes.
"""

import logging
import math
import sys
from functools import cache
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from megaplato.errors import UserError

_BLOCK = 64
_ZERO, _STEPS = 128, 127  # in 8 bits: the code of zero, and how many lie on each side of it
_AT_ONCE = 2**20  # elements. A CPU makes several float32 copies of what it quantises, which leave holes in its heap
BYTES_PER_ELEMENT = {"int8": 1 + 4 / _BLOCK, "nf4": 1 / 2 + 4 / _BLOCK}  # by lora.base, scales included


def has_bitsandbytes() -> bool:
    return find_spec("bitsandbytes") is not None


@cache
def bitsandbytes() -> Any:
    """Imports and returns `bitsandbytes.functional`.

    The package `kernels` is hidden meanwhile, since on some CPUs the import would use it to fetch code from the hub.
    """
    if not has_bitsandbytes():
        raise UserError("A base in 8 or 4 bits needs bitsandbytes: `pip install bitsandbytes`, or set lora.base=bf16.")
    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)  # it would warn that the fetch has failed
    modules: dict[str, Any] = sys.modules
    kernels, modules["kernels"] = modules.get("kernels"), None
    try:
        from bitsandbytes import functional
    finally:
        del modules["kernels"]
        if kernels:
            modules["kernels"] = kernels
    return functional


@cache
def _levels(kind: str, device: torch.device) -> Tensor:
    """Returns each code's value. At 8 bits, even steps err less than the library's defaults, which suit optimisers."""
    if kind == "nf4":
        return bitsandbytes().get_4bit_type("nf4", device=device)
    return ((torch.arange(256) - _ZERO) / _STEPS).to(device)


def _quantise_int8(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the nearest codes, and the scales. bitsandbytes misses the nearest for 1 number in 500 on a CPU."""
    scales = blocks.abs().amax(1, keepdim=True)
    return (blocks / scales).nan_to_num_().mul_(_STEPS).round_().add_(_ZERO), scales.squeeze(1)


def _quantise_nf4(blocks: Tensor) -> tuple[Tensor, Tensor]:
    codes, state = bitsandbytes().quantize_4bit(blocks, blocksize=_BLOCK, quant_type="nf4")
    return codes, state.absmax


def quantise(tensor: Tensor, kind: str, device: torch.device) -> list[Tensor]:
    """Returns the codes and the scales, both flat."""
    blocks = math.ceil(tensor.numel() / _BLOCK)
    codes = torch.empty(blocks, _BLOCK // 2 if kind == "nf4" else _BLOCK, dtype=torch.uint8, device=device)
    scales = torch.empty(blocks, device=device)
    places = codes.split(_AT_ONCE // _BLOCK), scales.split(_AT_ONCE // _BLOCK)
    for run, own_codes, own_scales in zip(tensor.reshape(-1).split(_AT_ONCE), *places, strict=True):
        run = F.pad(run.to(device).float(), (0, -len(run) % _BLOCK)).view(-1, _BLOCK)
        found_codes, found_scales = _quantise_nf4(run) if kind == "nf4" else _quantise_int8(run)
        own_codes.copy_(found_codes.view_as(own_codes))
        own_scales.copy_(found_scales)
    return [codes.view(-1), scales]


def dequantise(codes: Tensor, scales: Tensor, kind: str, shape: tuple[int, ...]) -> Tensor:
    """Dequantises a matrix, always to bf16, so that a base is the same in every training precision and in an export."""
    library, blocks = bitsandbytes(), torch.Size([len(scales), _BLOCK])
    state = library.QuantState(scales, blocks, _levels(kind, codes.device), _BLOCK, kind, torch.bfloat16)
    if kind == "nf4":
        values = library.dequantize_4bit(codes.view(-1, 1), state)
    else:
        values = library.dequantize_blockwise(codes, state)
    return values.view(-1)[: math.prod(shape)].view(shape)
