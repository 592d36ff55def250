"""Estimates the peak memory of a layout's fullest rank. docs/planning.md compares it with measurements."""

import math
from dataclasses import dataclass, replace

import torch

from megaplato.config import GB
from megaplato.engine.rounds import round_size
from megaplato.model.stages import response_share
from megaplato.parallel.grid import ParallelLayout
from megaplato.planner import wrapped_memory
from megaplato.planner.workload import RankPartition, Workload
from megaplato_kernels.attention.batched import MAX_SCORES
from megaplato_kernels.attention.blocks import MAX_SAVED_WEIGHTS
from megaplato_kernels.likelihood import chunk_tokens

# The memory of a process with no tensors. The CPU's is measured, and the GPU's is an allowance for CUDA and NCCL.
RUNTIME = {"cpu": 0.5 * GB, "cuda": 2.0 * GB}
_TRANSFORMERS = 0.3 * GB  # what transformers, PEFT and the equivalence check add on a CPU, as measured
_BYTES_A_SCORE = 16  # in the fall-back attention's backward pass: scores, weights and their gradients, in float32


@dataclass(frozen=True)
class MemoryEstimate:
    """The estimated peak memory of one rank, in bytes."""

    state: float  # weights, gradients and Adam's moments
    activations: float
    buffers: float  # ZeRO's, and the pipeline's
    runtime: float

    @property
    def total(self) -> float:
        return self.state + self.activations + self.buffers + self.runtime


def estimate_memory(work: Workload, layout: ParallelLayout) -> MemoryEstimate:
    if work.spec.wrapped:
        return _wrapped_memory(work, layout)
    estimates = []
    for part in work.partitions(layout):
        buffers = _temporary_bytes(work, layout, part) + _pipeline_bytes(work, layout)
        activations = _activation_bytes(work, layout, part)
        # The overflow check runs once the activations and the other buffers have been freed.
        buffers = max(buffers, _overflow_check_bytes(work, layout, part) - activations)
        estimates.append(MemoryEstimate(_state_bytes(work, layout, part), activations, buffers, RUNTIME[work.device]))
    return max(estimates, key=lambda memory: memory.total)


def runtime_bytes(work: Workload) -> float:
    return RUNTIME[work.device] + (_TRANSFORMERS if work.spec.wrapped and work.device == "cpu" else 0)


def _wrapped_memory(work: Workload, layout: ParallelLayout) -> MemoryEstimate:
    (part,), tokens = work.partitions(layout), _most_tokens(work, layout)
    trained = replace(layout, held=True) if work.spec.lora.rank else layout  # adapters always stay gathered
    state, buffers = _state_bytes(work, trained, part), _temporary_bytes(work, trained, part)
    activations = wrapped_memory.activation_bytes(work, layout, tokens)
    if work.takes_trees:
        activations += _mask_bytes(work, tokens) + max(
            _logit_bytes(work, 1, tokens), _fallback_bytes(work, layout, tokens)
        )
    if work.spec.lora.rank:
        state += wrapped_memory.base_bytes(work, 1 if layout.held else layout.shard)
        buffers += wrapped_memory.expanded_bytes(work, layout)
    else:
        activations += work.spec.hidden * work.spec.vocab_size * work.dtype.itemsize  # the output layer's gradient
    # These peaks come when no activations or other buffers are alive, so they can reuse that memory.
    others = _overflow_check_bytes(work, layout, part), wrapped_memory.starting_bytes(work, layout, state)
    return MemoryEstimate(state, activations, max(buffers, max(others) - activations), runtime_bytes(work))


def _state_bytes(work: Workload, layout: ParallelLayout, part: RankPartition) -> float:
    """Returns the bytes of the weights, the gradients and the optimizer's state.

    A sharded parameter has a float32 weight, its gradient, two moments and, in half precision, a working copy. Weights
    that stay gathered add a whole working copy and a whole float32 gradient.
    """
    width = work.dtype.itemsize
    sharded = 16 + (width if width < 4 else 0)
    whole = width + 4 if layout.held and layout.shard > 1 else 0
    return (sharded / layout.shard + whole) * part.parameters


def _temporary_bytes(work: Workload, layout: ParallelLayout, part: RankPartition) -> float:
    """Returns the bytes of the unsharded weights and gradients that are briefly alive in the backward pass."""
    gradients = part.largest
    if work.objective.passes > 1 and layout.pp == 1:  # one pass's gradients stay alive until the other's are added
        gradients += part.parameters
    # With per-layer gathers, this layer's and the next one's weights are alive, and the previous one's gradient.
    streaming = 0 if layout.held else min(2 * part.largest, part.parameters) + part.largest
    return (gradients + streaming) * work.dtype.itemsize


def _overflow_check_bytes(work: Workload, layout: ParallelLayout, part: RankPartition) -> float:
    """Returns the bytes of fp16's overflow check.

    DeepSpeed calls `isinf` on the whole gradient shard, which makes a float32 copy and a boolean one.
    """
    return 5 * part.parameters / layout.shard if work.dtype == torch.float16 else 0


def _stages_of_a_rank(work: Workload, layout: ParallelLayout) -> int:
    return layout.chunks * work.objective.passes if layout.pp > 1 else 1


def _pipeline_bytes(work: Workload, layout: ParallelLayout) -> float:
    """Returns the bytes of the pipeline's buffers.

    For each micro-batch of a round, a stage holds what it receives and what it sends, in both directions.
    """
    if layout.pp == 1:
        return 0
    buffers = 4 * round_size(work.config, layout) * _stages_of_a_rank(work, layout)
    return buffers * layout.micro_tokens * work.spec.hidden * work.dtype.itemsize


def _most_tokens(work: Workload, layout: ParallelLayout) -> int:
    spread = 2 if work.config.step_shape else 1  # steps sized by their loss tokens vary in their input tokens
    return max(work.config.longest_sample, min(layout.micro_tokens, spread * work.mean_tokens(layout)))


def _activation_bytes(work: Workload, layout: ParallelLayout, part: RankPartition) -> float:
    spec, tokens = work.spec, _most_tokens(work, layout)
    # The elements that a layer saves for a token. The two norms' inputs and outputs are replicated. Tensor parallelism
    # splits q, k, v, attention's output, and the activation function's input and output.
    layer = 4 * spec.hidden + (2 * spec.query_width + 2 * spec.key_width + spec.inner_width + spec.ffn) / layout.tp
    if spec.traits.head_norm:
        layer += (spec.query_width + spec.key_width) / layout.tp
    if not work.has_kernels:
        layer += _saved_without_kernels(work, layout.tp, tokens)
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

    elements = tokens * (in_flight * kept + backward)
    logits = 0.0
    if part.rank == layout.pp - 1:
        logits = _logit_bytes(work, layout.tp, tokens)
        elements += spec.hidden * math.ceil(spec.vocab_size / layout.tp)  # the output embedding's gradient
    return (
        elements * work.dtype.itemsize + _mask_bytes(work, tokens) + max(logits, _fallback_bytes(work, layout, tokens))
    )


def _saved_without_kernels(work: Workload, tp: int, tokens: int) -> float:
    """Returns the extra elements that a block saves for each token when it runs without the fused kernels."""
    spec, dropout, in_float32 = work.spec, work.config.model.dropout, 4 / work.dtype.itemsize
    elements = 2 * spec.hidden + spec.traits.inner_dropout * spec.ffn / tp if dropout else 0  # the dropout masks
    if spec.traits.rms_norm:  # The gate's activation, and each norm's input before and after it is divided.
        normed = 2 * spec.hidden + spec.traits.head_norm * (spec.query_width + spec.key_width) / tp
        elements += spec.ffn / tp + normed * (2 * in_float32 - 1)
    if work.attends_by_blocks:  # permuted copies of q and the output, and attention weights before and after dropout
        weights = min(spec.heads / tp * work.sample_tokens, MAX_SAVED_WEIGHTS / tokens)
        elements += (2 * spec.query_width / tp + (2 if dropout else 1) * weights) * in_float32
    return elements


def _logit_bytes(work: Workload, tp: int, tokens: int) -> float:
    """Returns the bytes of three copies of one chunk's logits, which are float32 without the fused kernels."""
    ids, width = math.ceil(work.spec.vocab_size / tp), work.dtype.itemsize if work.has_kernels else 4
    return 3 * min(response_share(work.spec) * tokens, chunk_tokens(ids, work.device)) * ids * width


def _mask_bytes(work: Workload, tokens: int) -> float:
    """Returns the bytes of the attention masks, which all layers share."""
    return 4 * tokens * work.sample_tokens if work.attends_by_blocks else 0


def _fallback_bytes(work: Workload, layout: ParallelLayout, tokens: int) -> float:
    """Returns the bytes of one block of the fall-back attention.

    Any GPU may need it, since the fused kernels are checked only after the layout is chosen.
    """
    if work.device == "cpu":
        return 0
    return _BYTES_A_SCORE * min(MAX_SCORES, tokens * work.spec.heads / layout.tp * work.config.longest_sample)
