"""Estimates the peak memory of a layout's fullest rank. docs/parallelism.md compares it with measurements."""

import math
from dataclasses import dataclass

import torch

from megaplato.config import GB, Config
from megaplato.engine.optimizer import parameter_groups
from megaplato.engine.rounds import round_size, step_rows
from megaplato.engine.settings import deepspeed_settings
from megaplato.model.spec import ModelSpec
from megaplato.model.stages import RESPONSE_SHARE, layers_of_rank
from megaplato.model.transformer import Transformer
from megaplato.objectives import objective_of
from megaplato.parallel.grid import ParallelLayout
from megaplato.parallel.tensor import TensorGroup

# The process before it holds a tensor. The CPU's is measured; the GPU's is an allowance for CUDA and NCCL.
_RUNTIME = {"cpu": 0.5 * GB, "cuda": 2.0 * GB}


@dataclass(frozen=True)
class Memory:
    """In bytes."""

    state: float  # weights, gradients and Adam's moments
    activations: float
    buffers: float  # ZeRO's, and the pipeline's
    runtime: float

    @property
    def total(self) -> float:
        return self.state + self.activations + self.buffers + self.runtime


def estimate_memory(config: Config, spec: ModelSpec, layout: ParallelLayout, device: str, dtype: torch.dtype) -> Memory:
    """Of the fullest rank, which is at one end of the pipeline or has the most layers."""
    layers = [layers_of_rank(spec, layout.pp, layout.chunks, rank) for rank in range(layout.pp)]
    fullest = max(range(layout.pp), key=lambda rank: len(layers[rank]))
    estimates = []
    for rank in {0, fullest, layout.pp - 1}:
        with torch.device("meta"):
            model = objective_of(spec).network(layers[rank], TensorGroup(size=layout.tp))
        state, buffers = _parameter_bytes(config, model, layout, dtype)
        activations, pipeline_buffers = _activation_bytes(config, model, layout, rank, device, dtype)
        estimates.append(Memory(state, activations, buffers + pipeline_buffers, _RUNTIME[device]))
    return max(estimates, key=lambda memory: memory.total)


def _parameter_bytes(
    config: Config, model: Transformer, layout: ParallelLayout, dtype: torch.dtype
) -> tuple[float, float]:
    """The bytes of the weights, gradients and moments; and those of ZeRO's largest passing buffers."""
    sizes = {name: parameter.numel() for name, parameter in model.named_parameters()}
    count = sum(sizes.values())
    largest = max(sizes.values())
    width = dtype.itemsize
    zero = deepspeed_settings(config, model.spec, layout, dtype)["zero_optimization"]
    bucket = min(count, max(largest, zero["reduce_bucket_size"]))
    step_copy = 4 * max(sum(sizes[name] for name in group) for group in parameter_groups(model)) / layout.dp
    # A float32 master and two moments are always sharded. The working weights and gradients are only under
    # ZeRO-3, where in float32 the master is the working weights.
    if layout.zero == 3:
        gathered = min(count, largest + zero["stage3_max_live_parameters"])
        return (16 + (width if width < 4 else 0)) * count / layout.dp, max(step_copy, width * (gathered + 2 * bucket))
    unaccumulated = 0 if dtype == torch.float32 else width
    return (12 / layout.dp + width + 4 + unaccumulated) * count, max(step_copy, 2 * 4 * bucket)


def _activation_bytes(
    config: Config, model: Transformer, layout: ParallelLayout, rank: int, device: str, dtype: torch.dtype
) -> tuple[float, float]:
    """The bytes of the activations that are alive at once; and those of the pipeline's buffers."""
    spec, train = model.spec, config.train
    objective = objective_of(spec)
    micros = round_size(config, layout)
    tokens = min(train.micro_tokens, max(spec.sample_layout.longest, step_rows(config) / layout.dp / micros))

    # The numbers that a layer keeps of a token. Two norms' inputs and outputs are whole, as are two dropout masks.
    # q, k, v, attention's output and both sides of the GELU are split.
    masks = 1 if config.model.dropout > 0 else 0
    layer = (4 + 2 * masks) * spec.hidden + (4 * spec.hidden + 2 * spec.ffn) / layout.tp
    if device == "cpu":  # which also keeps the attention weights; a sample is taken to be half the longest
        layer += (1 + masks) * spec.heads / layout.tp * spec.sample_layout.longest / 2
    # In units of the first pass's rows. Later passes have no false pairs.
    passes = 1 + (objective.passes - 1) / objective.pairs_per_sample
    kept = passes * len(model.blocks) * (spec.hidden if train.recompute else layer)

    backward = 2 * spec.ffn / layout.tp
    if train.recompute:
        backward += layer
    if rank == layout.pp - 1:  # three float32 copies of the logits
        backward += RESPONSE_SHARE * spec.vocab_size / layout.tp * 12 / dtype.itemsize

    # How many micro-batches have had their forward and not yet their backward, under 1F1B or its interleaved form.
    stages = layout.chunks * objective.passes if layout.pp > 1 else 1
    if stages == 1:
        in_flight: float = min(micros, layout.pp - rank)
    else:
        in_flight = min(micros, (2 * (layout.pp - 1 - rank) + (stages - 1) * layout.pp + 1) / stages)
    # Each micro-batch of a round has a buffer for what a stage receives in each direction, and holds what it sends.
    buffers = 4 * micros * stages * train.micro_tokens * spec.hidden if layout.pp > 1 else 0
    return math.ceil(tokens * (in_flight * kept + backward)) * dtype.itemsize, buffers * dtype.itemsize
