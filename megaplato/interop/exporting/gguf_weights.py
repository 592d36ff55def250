"""Gives a Llama's or a Qwen's tensors the names, the order of rows and the types that llama.cpp reads."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, quantize
from torch import Tensor

from megaplato.interop.exporting.precision import check_range
from megaplato.model.llama_terms import their_name
from megaplato.model.rotary import angles_of
from megaplato.model.spec import ModelSpec
from megaplato.model.weights import StoredModel

_MODULES = {
    "tokens": "token_embd",
    "attention_norm": "blk.{}.attn_norm",
    "query": "blk.{}.attn_q",
    "key": "blk.{}.attn_k",
    "value": "blk.{}.attn_v",
    "query_norm": "blk.{}.attn_q_norm",
    "key_norm": "blk.{}.attn_k_norm",
    "output": "blk.{}.attn_output",
    "ffn_norm": "blk.{}.ffn_norm",
    "gate": "blk.{}.ffn_gate",
    "up": "blk.{}.ffn_up",
    "down": "blk.{}.ffn_down",
    "final_norm": "output_norm",
    "unembedding": "output",
}
_LIMITS = {  # the largest magnitude that each type holds
    GGMLQuantizationType.F32: torch.finfo(torch.float32).max,
    GGMLQuantizationType.BF16: torch.finfo(torch.bfloat16).max,
    GGMLQuantizationType.F16: torch.finfo(torch.float16).max,
    GGMLQuantizationType.Q8_0: 127 * torch.finfo(torch.float16).max,  # a byte times its block's scale
}


class GgufTensor(NamedTuple):
    """A tensor that is still unread. The file's header lists all names, shapes and types before any data."""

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


def gguf_tensors(model: StoredModel, matrix_type: GGMLQuantizationType) -> Iterator[GgufTensor]:
    for name, shape in model.shapes.items():
        yield GgufTensor(their_name(name, _MODULES), shape, _type_of(shape, matrix_type), partial(_read, model, name))
    if model.spec.rope.factor != 1:
        shape = (model.spec.head_size // 2,)
        yield GgufTensor("rope_freqs.weight", shape, GGMLQuantizationType.F32, partial(_rope_divisors, model.spec))


def _type_of(shape: tuple[int, ...], matrix_type: GGMLQuantizationType) -> GGMLQuantizationType:
    """Norms and biases stay in fp32. A matrix whose rows are no whole number of blocks cannot be quantised."""
    if len(shape) == 1:
        return GGMLQuantizationType.F32
    block, _ = GGML_QUANT_SIZES[matrix_type]
    return GGMLQuantizationType.F16 if shape[-1] % block else matrix_type


def _read(model: StoredModel, name: str) -> Tensor:
    """Our RoPE pairs each dimension of a head with the one half a head on. llama.cpp's Llama pairs neighbours."""
    tensor = model.read(name)
    if model.spec.architecture == "llama" and name.split(".")[-2] in ("query", "key"):
        return tensor.unflatten(0, (-1, 2, model.spec.head_size // 2)).transpose(1, 2).flatten(0, 2)
    return tensor


def _rope_divisors(spec: ModelSpec) -> Tensor:
    """Returns what Llama 3's scaling divides each of RoPE's frequencies by. A frequency is its angle at position 1."""
    cosines, sines = angles_of(torch.ones(1), spec)[:, 0]
    return spec.rope.theta ** -(torch.arange(0, spec.head_size, 2) / spec.head_size) / sines.atan2(cosines)
