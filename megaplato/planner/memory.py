"""Estimates the peak memory of a layout's fullest rank. docs/parallelism.md compares it with measurements."""

import math
from dataclasses import dataclass

import torch

from megaplato.config import Config
from megaplato.engine.optimizer import parameter_groups
from megaplato.engine.rounds import round_size, step_rows
from megaplato.engine.settings import deepspeed_settings
from megaplato.model.spec import ModelSpec
from megaplato.model.stages import RESPONSE_SHARE, split_layers
from megaplato.model.transformer import Transformer
from megaplato.parallel.grid import ParallelLayout
from megaplato.parallel.tensor import TensorGroup

GB = 2**30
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
    stages = split_layers(spec, layout.pp, layout.chunks)
    layers = [[layer for stage in stages[rank :: layout.pp] for layer in stage] for rank in range(layout.pp)]
    fullest = max(range(layout.pp), key=lambda rank: len(layers[rank]))
    estimates = []
    for rank in {0, fullest, layout.pp - 1}:
        with torch.device("meta"):
            model = Transformer(spec, layers[rank], TensorGroup(size=layout.tp))
        state, buffers = _parameter_bytes(config, model, layout, dtype)
        activations, edges = _activation_bytes(config, model, layout, rank, device, dtype)
        estimates.append(Memory(state, activations, buffers + edges, _RUNTIME[device]))
    return max(estimates, key=lambda memory: memory.total)


def _parameter_bytes(
    config: Config, model: Transformer, layout: ParallelLayout, dtype: torch.dtype
) -> tuple[float, float]:
    sizes = {name: parameter.numel() for name, parameter in model.named_parameters()}
    count, largest, width = sum(sizes.values()), max(sizes.values()), dtype.itemsize
    zero = deepspeed_settings(config, model.spec, layout, dtype)["zero_optimization"]
    bucket = min(count, max(largest, zero["reduce_bucket_size"]))
    step_copy = 4 * max(sum(sizes[name] for name in group) for group in parameter_groups(model)) / layout.dp
    # A float32 master and two moments are sharded at either stage. The working weights and gradients are only at
    # stage 3, where in float32 the master is the working weights.
    if layout.zero == 3:
        gathered = min(count, largest + zero["stage3_max_live_parameters"])
        return (16 + (width if width < 4 else 0)) * count / layout.dp, max(step_copy, width * (gathered + 2 * bucket))
    unaccumulated = 0 if dtype == torch.float32 else width
    return (12 / layout.dp + width + 4 + unaccumulated) * count, max(step_copy, 2 * 4 * bucket)


def _activation_bytes(
    config: Config, model: Transformer, layout: ParallelLayout, rank: int, device: str, dtype: torch.dtype
) -> tuple[float, float]:
    spec, train, width = model.spec, config.train, dtype.itemsize
    micros = round_size(config, layout)
    tokens = min(train.micro_tokens, max(spec.sample_layout.longest, step_rows(config) / layout.dp / micros))

    # What a layer keeps of a token: two norms' inputs and outputs and two dropout masks, whole; q, k, v, attention's
    # output and both sides of the GELU, split.
    dropping = config.model.dropout > 0
    layer = (4 + 2 * dropping) * spec.hidden + (4 * spec.hidden + 2 * spec.ffn) / layout.tp
    if device == "cpu":  # which also keeps the attention weights; a sample is taken to be half the longest
        layer += (1 + dropping) * spec.heads / layout.tp * spec.sample_layout.longest / 2
    # PLATO's second lap has no false pairs, and so half the rows of its first.
    laps = 1.5 if spec.objective.name == "plato" else spec.objective.laps
    chunks = layout.chunks * spec.objective.laps if layout.pp > 1 else 1
    kept = laps * len(model.blocks) * (spec.hidden if train.recompute else layer)
    backward = layer * train.recompute + 2 * spec.ffn / layout.tp
    if rank == layout.pp - 1:
        backward += RESPONSE_SHARE * spec.vocab_size / layout.tp * 12 / width  # three float32 copies of the logits

    if chunks == 1:
        in_flight: float = min(micros, layout.pp - rank)
    else:
        in_flight = min(micros, (2 * (layout.pp - 1 - rank) + (chunks - 1) * layout.pp + 1) / chunks)
    # Each micro-batch of a round has a buffer for what a stage receives in each direction, and holds what it sends.
    edges = 4 * micros * chunks * train.micro_tokens * spec.hidden if layout.pp > 1 else 0
    return math.ceil(tokens * (in_flight * kept + backward)) * width, edges * width
