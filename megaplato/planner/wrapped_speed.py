"""Estimates the time of a wrapped model's layer on a GPU. The estimate has not been compared with any measurement."""

import math
from functools import cache

from megaplato.model.wrapped.quantising import BYTES_PER_ELEMENT
from megaplato.planner.gpus import Gpu
from megaplato.planner.workload import Workload

# The operators of one of Llama's layers in transformers, and those that PEFT adds for each linear layer.
_LAYER_KERNELS, _ADAPTER_KERNELS = (40, 70), (4, 7)  # in the forward pass, and in the backward
_POINTWISE_PASSES = 3  # over a layer's saved activations: each is written, and read by about two kernels
_ADAPTER_PASSES = 6  # over a linear layer's output: the adapter's is written, scaled and added


def layer_launches(work: Workload) -> tuple[float, float]:
    """Returns the number of kernel launches in an average layer's forward pass, and in its backward pass."""
    adapters = len(work.spec.structure.adapted) / work.spec.layers if work.spec.lora.rank else 0
    forward, backward = (own + adapters * more for own, more in zip(_LAYER_KERNELS, _ADAPTER_KERNELS, strict=True))
    return forward, backward


@cache
def matrix_seconds(work: Workload, gpu: Gpu, tokens: int) -> tuple[float, float]:
    """Returns the seconds of an average layer's forward and backward pass, without attention.

    A frozen matrix needs no matmul for its own gradient.
    """
    structure, width, has_base = work.spec.structure, work.dtype.itemsize, bool(work.spec.lora.rank)
    matmuls = [(tokens, each.outputs, each.inputs, 1) for each in structure.linears.values()]
    if structure.experts:  # each of which gets an even share of the tokens
        share = structure.expert_cost / sum(structure.sizes[name] for name in structure.experts)
        stacks = (structure.shapes[name] for name in structure.experts)
        matmuls += [(math.ceil(share * tokens * count), outputs, inputs, count) for count, outputs, inputs in stacks]

    forward = backward = 0.0
    for own_tokens, outputs, inputs, count in matmuls:
        size = (own_tokens * (inputs + outputs) + count * inputs * outputs) * width
        forward += gpu.matmul_seconds(own_tokens, outputs, inputs, size)
        backward += gpu.matmul_seconds(own_tokens, inputs, outputs, size)
        if not has_base:
            backward += gpu.matmul_seconds(count * outputs, inputs, own_tokens // count, size)

    traffic = _POINTWISE_PASSES * tokens * sum(each.bytes for each in work.saved_activations)  # in each direction
    if has_base:
        traffic += (
            tokens * width * sum(each.inputs + _ADAPTER_PASSES * each.outputs for each in structure.linears.values())
        )
        if work.spec.lora.base in BYTES_PER_ELEMENT:  # each matrix is dequantised
            traffic += (work.base_width + 2) * sum(work.matrix_sizes)
    both = gpu.memory_seconds(traffic)
    return (forward + both) / work.spec.layers, (backward + both) / work.spec.layers
