"""Converts a model's tensors to the names, row order and types that llama.cpp reads."""

import math
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, quantize
from torch import Tensor

from megaplato.interop.exporting.gguf_networks import GgufNetwork
from megaplato.interop.exporting.precision import check_range
from megaplato.model.weights import StoredModel

_LAYER = re.compile(r"model\.layers\.(\d+)\.")
_LIMITS = {  # the largest magnitude that each type holds
    GGMLQuantizationType.F32: torch.finfo(torch.float32).max,
    GGMLQuantizationType.BF16: torch.finfo(torch.bfloat16).max,
    GGMLQuantizationType.F16: torch.finfo(torch.float16).max,
    GGMLQuantizationType.Q8_0: 127 * torch.finfo(torch.float16).max,  # a byte times its block's scale
}


class GgufTensor(NamedTuple):
    """A tensor that is read lazily, since a GGUF header lists all names, shapes and types before any data."""

    name: str
    shape: tuple[int, ...]
    type: GGMLQuantizationType
    read: Callable[[], Tensor]

    @property
    def nbytes(self) -> int:
        block, block_bytes = GGML_QUANT_SIZES[self.type]
        return math.prod(self.shape) // block * block_bytes

    def encoded(self) -> np.ndarray:
        tensor = self.read()
        check_range(tensor, self.name, _LIMITS[self.type])
        return quantize(tensor.float().contiguous().numpy(), self.type)


def gguf_tensors(model: StoredModel, network: GgufNetwork, matrix_type: GGMLQuantizationType) -> Iterator[GgufTensor]:
    """Yields the GGUF tensors of a model with transformers' names. One that llama.cpp lacks raises ValueError."""

    def read(name: str, part: int, parts: int) -> Tensor:
        return network.change(_LAYER.sub("", name), model.read(name)).chunk(parts)[part]

    for name, stored in model.shapes.items():
        if (own_name := _LAYER.sub("", name)) not in network.names:
            raise ValueError(f"it has the tensor {name}, which is not written for llama.cpp's {network.architecture}")
        prefix = f"blk.{layer[1]}." if (layer := _LAYER.match(name)) else ""
        parts = network.names[own_name].split()
        shape = (stored[0] // len(parts), *stored[1:][-1:])  # a convolution's [channels, 1, taps] loses its 1
        kind = _type_of(stored, matrix_type)
        for number, part in enumerate(parts):
            yield GgufTensor(prefix + part, shape, kind, partial(read, name, number, len(parts)))
    for name, tensor in network.extras.items():
        yield GgufTensor(name, tuple(tensor.shape), GGMLQuantizationType.F32, tensor.clone)


def _type_of(shape: tuple[int, ...], matrix_type: GGMLQuantizationType) -> GGMLQuantizationType:
    """Returns a tensor's GGUF type. Only matrices leave fp32, and one whose rows are not whole blocks gets fp16."""
    if len(shape) != 2:
        return GGMLQuantizationType.F32
    block, _ = GGML_QUANT_SIZES[matrix_type]
    return GGMLQuantizationType.F16 if shape[-1] % block else matrix_type
