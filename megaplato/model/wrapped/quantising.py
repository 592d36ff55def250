"""A matrix in 8 or 4 bits, by bitsandbytes: a code for each number, and a float32 scale for each block of them."""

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
_AT_ONCE = 2**20  # numbers. A CPU makes several float32 copies of what it quantises, which leave holes in its heap
BYTES = {"int8": 1 + 4 / _BLOCK, "nf4": 1 / 2 + 4 / _BLOCK}  # of a number, by lora.base


def has_bitsandbytes() -> bool:
    return find_spec("bitsandbytes") is not None


@cache
def bitsandbytes() -> Any:
    """Returns its functions. On some CPUs its import would fetch code from the hub, through the package `kernels`."""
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
    """The value of each code. Even steps err less at 8 bits than the library's usual ones, which are for optimisers."""
    if kind == "nf4":
        return bitsandbytes().get_4bit_type("nf4", device=device)
    return bitsandbytes().create_linear_map(signed=True, total_bits=8).to(device)


def quantised(tensor: Tensor, kind: str, device: torch.device) -> list[Tensor]:
    """Returns the codes and the scales, both flat."""
    blocks = math.ceil(tensor.numel() / _BLOCK)
    codes = torch.empty(blocks, _BLOCK // 2 if kind == "nf4" else _BLOCK, dtype=torch.uint8, device=device)
    scales = torch.empty(blocks, device=device)
    places = codes.split(_AT_ONCE // _BLOCK), scales.split(_AT_ONCE // _BLOCK)
    for run, own_codes, own_scales in zip(tensor.reshape(-1).split(_AT_ONCE), *places, strict=True):
        run = F.pad(run.to(device).float(), (0, -len(run) % _BLOCK)).view(-1, _BLOCK)
        if kind == "nf4":
            found, state = bitsandbytes().quantize_4bit(run, blocksize=_BLOCK, quant_type="nf4")
        else:
            found, state = bitsandbytes().quantize_blockwise(run, _levels(kind, device), blocksize=_BLOCK)
        own_codes.copy_(found.view_as(own_codes))
        own_scales.copy_(state.absmax)
    return [codes.view(-1), scales]


def expanded(codes: Tensor, scales: Tensor, kind: str, shape: tuple[int, ...]) -> Tensor:
    """Always in bf16, so that a base is the same in every precision of training, and in an export."""
    library, blocks = bitsandbytes(), torch.Size([len(scales), _BLOCK])
    state = library.QuantState(scales, blocks, _levels(kind, codes.device), _BLOCK, kind, torch.bfloat16)
    if kind == "nf4":
        values = library.dequantize_4bit(codes.view(-1, 1), state)
    else:
        values = library.dequantize_blockwise(codes, state)
    return values.view(-1)[: math.prod(shape)].view(shape)
