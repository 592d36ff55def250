"""Estimates the peak memory of a layout's fullest rank. docs/planning.md compares it with measurements."""

import math
from dataclasses import dataclass, replace

import torch

from megaplato.config import GB
from megaplato.engine.rounds import round_size
from megaplato.model.stages import response_share
from megaplato.parallel.grid import ParallelLayout
from megaplato.planner import wrapped_memory
from megaplato.planner.workload import Part, Workload
from megaplato_kernels.attention.batched import MOST_SCORES
from megaplato_kernels.attention.blocks import MOST_KEPT_WEIGHTS
from megaplato_kernels.likelihood import chunk_rows

# The process before it holds a tensor. The CPU's is measured; the GPU's is an allowance for CUDA and NCCL.
RUNTIME = {"cpu": 0.5 * GB, "cuda": 2.0 * GB}
_TRANSFORMERS = 0.3 * GB  # what transformers, PEFT and the trial add to the CPU's, as measured
_BYTES_A_SCORE = 16  # in the fall-back attention's backward pass: scores, weights and their gradients, in float32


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


def estimate_memory(work: Workload, layout: ParallelLayout) -> Memory:
    if work.spec.wrapped:
        return _wrapped_memory(work, layout)
    estimates = []
    for part in work.parts(layout):
        buffers = _passing_bytes(work, layout, part) + _pipeline_bytes(work, layout)
        activations = _activation_bytes(work, layout, part)
        # The overflow check runs once the activations and the other buffers have been freed.
        buffers = max(buffers, _overflow_check_bytes(work, layout, part) - activations)
        estimates.append(Memory(_state_bytes(work, layout, part), activations, buffers, RUNTIME[work.device]))
    return max(estimates, key=lambda memory: memory.total)


def runtime_bytes(work: Workload) -> float:
    return RUNTIME[work.device] + (_TRANSFORMERS if work.spec.wrapped and work.device == "cpu" else 0)


def _wrapped_memory(work: Workload, layout: ParallelLayout) -> Memory:
    (part,), rows = work.parts(layout), _most_rows(work, layout)
    trained = replace(layout, held=True) if work.spec.lora.rank else layout  # adapters are always held
    state, buffers = _state_bytes(work, trained, part), _passing_bytes(work, trained, part)
    activations = wrapped_memory.activation_bytes(work, layout, rows)
    if work.takes_trees:
        activations += _mask_bytes(work, rows) + max(_logit_bytes(work, 1, rows), _fall_back_bytes(work, layout, rows))
    if work.spec.lora.rank:
        state += wrapped_memory.base_bytes(work, 1 if layout.held else layout.shard)
        buffers += wrapped_memory.expanded_bytes(work, layout)
    else:
        activations += work.spec.hidden * work.spec.vocab_size * work.dtype.itemsize  # the output layer's gradient
    # Each of these has the room of the activations and the other buffers.
    others = _overflow_check_bytes(work, layout, part), wrapped_memory.starting_bytes(work, layout, state)
    return Memory(state, activations, max(buffers, max(others) - activations), runtime_bytes(work))


def _state_bytes(work: Workload, layout: ParallelLayout, part: Part) -> float:
    """The shards are a float32 weight, its gradient, two moments and, in half precision, a working weight."""
    width = work.dtype.itemsize
    sharded = 16 + (width if width < 4 else 0)
    whole = width + 4 if layout.held and layout.shard > 1 else 0
    return (sharded / layout.shard + whole) * part.parameters


def _passing_bytes(work: Workload, layout: ParallelLayout, part: Part) -> float:
    """The whole weights and gradients that are alive for a while, in the backward pass."""
    gradients = part.largest
    if work.objective.passes > 1 and layout.pp == 1:  # the second pass's wait for the first's to be added to them
        gradients += part.parameters
    # A stream has this layer's weights and the next one's, and the last one's gradient is still being reduced.
    streaming = 0 if layout.held else min(2 * part.largest, part.parameters) + part.largest
    return (gradients + streaming) * work.dtype.itemsize


def _overflow_check_bytes(work: Workload, layout: ParallelLayout, part: Part) -> float:
    """In fp16, DeepSpeed calls `isinf` on the whole gradient shard. That makes a float32 copy and a boolean one."""
    return 5 * part.parameters / layout.shard if work.dtype == torch.float16 else 0


def _stages_of_a_rank(work: Workload, layout: ParallelLayout) -> int:
    return layout.chunks * work.objective.passes if layout.pp > 1 else 1


def _pipeline_bytes(work: Workload, layout: ParallelLayout) -> float:
    """Each micro-batch of a round has a buffer for what a stage receives in each direction, and holds what it sends."""
    if layout.pp == 1:
        return 0
    buffers = 4 * round_size(work.config, layout) * _stages_of_a_rank(work, layout)
    return buffers * layout.micro_tokens * work.spec.hidden * work.dtype.itemsize


def _most_rows(work: Workload, layout: ParallelLayout) -> int:
    spread = 2 if work.config.step_shape else 1  # steps that are sized by what they learn differ in what they feed
    return max(work.config.longest_sample, min(layout.micro_tokens, spread * work.rows(layout)))


def _activation_bytes(work: Workload, layout: ParallelLayout, part: Part) -> float:
    spec, rows = work.spec, _most_rows(work, layout)
    # The numbers that a layer keeps of a token. Two norms' inputs and outputs are whole. q, k, v, attention's output
    # and both sides of the activation are split.
    layer = 4 * spec.hidden + (2 * spec.query_width + 2 * spec.key_width + spec.inner_width + spec.ffn) / layout.tp
    if spec.traits.head_norm:
        layer += (spec.query_width + spec.key_width) / layout.tp
    if not work.has_kernels:
        layer += _kept_without_kernels(work, layout.tp, rows)
    recomputed = min(layout.recomputed, part.layers)
    kept = work.passes * (recomputed * spec.hidden + (part.layers - recomputed) * layer)

    backward = 2 * spec.ffn / layout.tp
    if recomputed:
        backward += layer

    # How many micro-batches have had their forward and not yet their backward, under 1F1B or its interleaved form.
    stages = _stages_of_a_rank(work, layout)
    in_flight: float = layout.pp - part.rank
    if stages > 1:
        in_flight = (2 * (layout.pp - 1 - part.rank) + (stages - 1) * layout.pp + 1) / stages
    in_flight = min(in_flight, round_size(work.config, layout))

    numbers = rows * (in_flight * kept + backward)
    logits = 0.0
    if part.rank == layout.pp - 1:
        logits = _logit_bytes(work, layout.tp, rows)
        numbers += spec.hidden * math.ceil(spec.vocab_size / layout.tp)  # the output table's gradient
    return numbers * work.dtype.itemsize + _mask_bytes(work, rows) + max(logits, _fall_back_bytes(work, layout, rows))


def _kept_without_kernels(work: Workload, tp: int, rows: int) -> float:
    """The further numbers that a plain block keeps of a token."""
    spec, dropout, in_float32 = work.spec, work.config.model.dropout, 4 / work.dtype.itemsize
    numbers = 2 * spec.hidden + spec.traits.inner_dropout * spec.ffn / tp if dropout else 0  # the masks
    if spec.traits.rms_norm:  # The gate's activation, and each norm's input before and after it is divided.
        normed = 2 * spec.hidden + spec.traits.head_norm * (spec.query_width + spec.key_width) / tp
        numbers += spec.ffn / tp + normed * (2 * in_float32 - 1)
    if work.attends_by_blocks:  # q and the output in a second order, and the weights before dropout and after
        weights = min(spec.heads / tp * work.sample_rows, MOST_KEPT_WEIGHTS / rows)
        numbers += (2 * spec.query_width / tp + (2 if dropout else 1) * weights) * in_float32
    return numbers


def _logit_bytes(work: Workload, tp: int, rows: int) -> float:
    """Three copies of one chunk's logits, which are float32 if there are no kernels."""
    ids, width = math.ceil(work.spec.vocab_size / tp), work.dtype.itemsize if work.has_kernels else 4
    return 3 * min(response_share(work.spec) * rows, chunk_rows(ids, work.device)) * ids * width


def _mask_bytes(work: Workload, rows: int) -> float:
    """All layers share them."""
    return 4 * rows * work.sample_rows if work.attends_by_blocks else 0


def _fall_back_bytes(work: Workload, layout: ParallelLayout, rows: int) -> float:
    """One block of the fall-back attention. Any GPU may need it, since the kernels are checked after the plan."""
    if work.device == "cpu":
        return 0
    return _BYTES_A_SCORE * min(MOST_SCORES, rows * work.spec.heads / layout.tp * work.config.longest_sample)
