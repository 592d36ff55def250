"""LoRA, in PEFT's layers. A frozen W gains alpha / rank x B A, where A is [rank, inputs] and B is [outputs, rank].

A and B of the module NAME are stored as NAME.lora_A.weight and NAME.lora_B.weight.
"""

import warnings
from typing import Any

import torch
from torch import Tensor

from megaplato.config import LoraConfig
from megaplato.model.weights import Shapes, Weights
from megaplato.model.wrapped.anatomy import Anatomy
from megaplato.model.wrapped.quantising import bitsandbytes, has_bitsandbytes
from megaplato.seeds import derive_seed

A, B = ".lora_A.weight", ".lora_B.weight"


def adapter_shapes(anatomy: Anatomy, rank: int) -> Shapes:
    shapes: Shapes = {}
    for name in anatomy.adapted:
        shapes |= {name + A: (rank, anatomy.linears[name].inputs), name + B: (anatomy.linears[name].outputs, rank)}
    return shapes


def add_adapters(network: Any, anatomy: Anatomy, lora: LoraConfig) -> dict[str, str]:
    """Returns the stored name of each new parameter of `network`. They are on the meta device."""
    assert lora.rank
    if has_bitsandbytes():
        bitsandbytes()  # before PEFT imports it in its own way
    import peft

    # Given the layers alone, PEFT takes these names as they are. Given a model with experts, it would rewrite them.
    targets = [name.removeprefix(f"{anatomy.layers}.") for name in anatomy.adapted]
    config = peft.LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules=targets, init_lora_weights=False)
    with torch.device("meta"), warnings.catch_warnings(action="ignore"):  # it warns that GPT-2's are transposed
        peft.inject_adapter_in_model(config, network.get_submodule(anatomy.layers))
    return {name.removesuffix("weight") + "default.weight": name for name in adapter_shapes(anatomy, lora.rank)}


def fresh_adapter(shapes: Shapes, seed: int) -> Weights:
    """As PEFT starts one: B is zero, so the model equals its base, and A is uniform within 1 / sqrt(inputs)."""

    def draw(name: str) -> Tensor:
        tensor = torch.zeros(shapes[name])
        if name.endswith(A):
            bound = tensor.size(1) ** -0.5
            tensor.uniform_(-bound, bound, generator=torch.Generator().manual_seed(derive_seed(seed, name)))
        return tensor

    return draw


def with_update(weight: Tensor, module: str, adapter: Weights, anatomy: Anatomy, lora: LoraConfig) -> Tensor:
    """Returns an adapted module's weight with its adapter merged in, in float32."""
    assert lora.rank and lora.alpha
    a, b = adapter(module + A).float(), adapter(module + B).float()
    factors = (a.T, b.T) if anatomy.linears[module].is_transposed else (b, a)
    return weight.to(torch.float32, copy=True).addmm_(*factors, alpha=lora.alpha / lora.rank)
