"""LoRA, in PEFT's layers. A frozen W becomes W + alpha / rank x B A, with A [rank, inputs] and B [outputs, rank].

A and B of the module NAME are stored as NAME.lora_A.weight and NAME.lora_B.weight.
"""

import warnings
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from megaplato.config import LoraConfig
from megaplato.model.weights import Shapes, Weights
from megaplato.model.wrapped.quantising import bitsandbytes, has_bitsandbytes
from megaplato.model.wrapped.structure import ModelStructure
from megaplato.seeds import derive_seed
from megaplato_kernels.linear import input_gradient

A, B = ".lora_A.weight", ".lora_B.weight"


def adapter_shapes(structure: ModelStructure, rank: int) -> Shapes:
    shapes: Shapes = {}
    for name in structure.adapted:
        shapes |= {name + A: (rank, structure.linears[name].inputs), name + B: (structure.linears[name].outputs, rank)}
    return shapes


def add_adapters(network: Any, structure: ModelStructure, lora: LoraConfig) -> dict[str, str]:
    """Adds LoRA's layers to `network`, on the meta device. Returns the stored name of each new parameter."""
    assert lora.rank
    if has_bitsandbytes():
        bitsandbytes()  # before PEFT imports it in its own way
    import peft
    from transformers.pytorch_utils import Conv1D

    # Given the layers alone, PEFT takes these names as they are. Given a model with experts, it would rewrite them.
    targets = [name.removeprefix(f"{structure.layers}.") for name in structure.adapted]
    config = peft.LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules=targets, init_lora_weights=False)
    with torch.device("meta"), warnings.catch_warnings(action="ignore"):  # it warns that GPT-2's are transposed
        peft.inject_adapter_in_model(config, network.get_submodule(structure.layers))
    for name in structure.adapted:
        layer = network.get_submodule(name)
        if type(layer.base_layer).forward in (nn.Linear.forward, Conv1D.forward):
            layer.forward = partial(_adapted_linear, layer)
    return {name.removesuffix("weight") + "default.weight": name for name in adapter_shapes(structure, lora.rank)}


def _adapted_linear(layer: Any, x: Tensor) -> Tensor:
    a, b = (each["default"].weight.to(x.dtype) for each in (layer.lora_A, layer.lora_B))
    return _LoraLinear.apply(x.reshape(-1, x.size(-1)), a, b, layer).view(*x.shape[:-1], -1)


class _LoraLinear(torch.autograd.Function):
    """Computes what PEFT's linear layer does, with fewer passes over memory.

    PEFT writes the adapter's output, scales it and adds it, which is three passes in each direction. Here the adapter's
    matmuls accumulate into the base's results in place.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, a: Tensor, b: Tensor, layer: Any) -> Tensor:
        low_rank = (x @ a.T).mul_(layer.scaling["default"])
        ctx.save_for_backward(x, low_rank, a, b)
        ctx.layer = layer
        return layer.base_layer(x).addmm_(low_rank, b.T).detach()  # a model could not change a view in place

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, low_rank, a, b), layer = ctx.saved_tensors, ctx.layer
        grad, dx = grad.contiguous(), None
        d_low_rank = (grad @ b).mul_(layer.scaling["default"])
        if ctx.needs_input_grad[0]:
            weight = layer.base_layer.weight.to(grad.dtype)
            dx = input_gradient(grad, weight.T if layer.fan_in_fan_out else weight).addmm_(d_low_rank, a)
        return dx, d_low_rank.T @ x, grad.T @ low_rank, None


def initial_adapter(shapes: Shapes, seed: int) -> Weights:
    """Initialises as PEFT does: B is zero, so the model equals its base, and A is uniform within 1 / sqrt(inputs)."""

    def draw(name: str) -> Tensor:
        tensor = torch.zeros(shapes[name])
        if name.endswith(A):
            bound = tensor.size(1) ** -0.5
            tensor.uniform_(-bound, bound, generator=torch.Generator().manual_seed(derive_seed(seed, name)))
        return tensor

    return draw


def merge_adapter(weight: Tensor, module: str, adapter: Weights, structure: ModelStructure, lora: LoraConfig) -> Tensor:
    """Returns an adapted module's weight with its adapter merged in, in float32."""
    assert lora.rank and lora.alpha
    a, b = adapter(module + A).float(), adapter(module + B).float()
    factors = (a.T, b.T) if structure.linears[module].is_transposed else (b, a)
    return weight.to(torch.float32, copy=True).addmm_(*factors, alpha=lora.alpha / lora.rank)
