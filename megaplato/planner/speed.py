"""Estimates a layout's step time by formula, fast enough to compare thousands. A rehearsal is slower but more exact.

A micro-batch takes the longest of three things that overlap: the GPU's kernels, ZeRO's collectives, and the host's work
to launch both. A step adds the pipeline's bubble, the part of the gradient reduction that does not overlap with the
last backward pass, and the optimizer's update.
"""

import math
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from megaplato.engine.rounds import round_size, tokens_per_step
from megaplato.model.cost import TRAINING_FLOPS_PER_MULTIPLY_ADD, head_cost, layer_cost, layer_weights, trained_share
from megaplato.model.stages import response_share
from megaplato.parallel.grid import ParallelLayout
from megaplato.planner.gpus import COLLECTIVE_SHARE, HOST_COLLECTIVE, HOST_FETCH, HOST_KERNEL, Gpu
from megaplato.planner.workload import RankPartition, Workload
from megaplato.planner.wrapped_memory import base_bytes
from megaplato.planner.wrapped_speed import layer_launches, matrix_seconds

# These were counted in a rehearsal: a layer's kernel launches, and the further ones of a micro-batch or an update.
_FORWARD_KERNELS, _BACKWARD_KERNELS, _ZERO_KERNELS = 9, 16, 6
_OTHER_KERNELS, _OTHER_FETCHES = 110, 20
_UPDATE_BYTES = 46  # for each parameter: the norm 4, clipping 8, Adam 28, and the working copy 6
# Per-layer gathers across nodes make every layer wait for the network's slowest link, which the planner cannot know.
# This factor is a judgement, and the only allowance here that the replay of a rehearsal does not also make.
_ACROSS_NODES = 1.1
_TILE = 64  # attention rounds a sample's keys up to a multiple of this


class SpeedEstimate(NamedTuple):
    step_seconds: float
    mfu: float


@dataclass(frozen=True)
class Cluster:
    """The kind of GPU that a job runs on, and how its ranks are placed on nodes."""

    gpu: Gpu
    per_node: int  # each group of this many consecutive ranks is inside one node

    def spans_nodes(self, ranks: int) -> bool:
        """Returns whether any group of this many consecutive ranks spans more than one node."""
        return self.per_node % ranks != 0

    def collective_seconds(self, kind: str, size: float, ranks: int, stride: int) -> float:
        """Returns the time of a collective among `ranks` whose numbers are `stride` apart."""
        in_node = math.gcd(ranks * stride, self.per_node) // math.gcd(stride, self.per_node)
        return self.gpu.collective_seconds(kind, size, ranks, in_node)


def estimate_speed(work: Workload, layout: ParallelLayout, cluster: Cluster) -> SpeedEstimate:
    seconds = max(_step_seconds(work, layout, part, cluster) for part in work.partitions(layout))
    per_token = _layers_worth(work, work.spec.layers, has_head=True) * _cost_of_a_token(work)
    flops = TRAINING_FLOPS_PER_MULTIPLY_ADD * per_token * work.passes * tokens_per_step(work.config)
    return SpeedEstimate(seconds, flops / (layout.tp * layout.pp * layout.dp) / seconds / cluster.gpu.peak)


def bubble(work: Workload, layout: ParallelLayout) -> float:
    """Returns a pipeline rank's idle time while each round fills and drains, as a share of its working time."""
    return (layout.pp - 1) / (round_size(work.config, layout) * layout.chunks * work.objective.passes)


def _cost_of_a_token(work: Workload) -> float:
    """Returns the multiply-adds of one token in one layer."""
    if work.spec.wrapped:
        return trained_share(work.spec) * layer_weights(work.spec) + 2 * work.spec.query_width * work.sample_tokens
    return layer_cost(work.spec, tokens=1, queries=1, visible_pairs=round(work.sample_tokens))


def _layers_worth(work: Workload, layers: int, *, has_head: bool) -> float:
    """Returns the cost of these layers and any head, in units of one layer.

    The head follows the model's last layer, which computes only the output tokens.
    """
    if not has_head:
        return layers
    share = response_share(work.spec)
    if work.spec.wrapped:  # whose last layer is like the others
        return layers + head_cost(work.spec, share) / _cost_of_a_token(work)
    last = layer_cost(work.spec, tokens=1, queries=share) + head_cost(work.spec, share)
    return layers - 1 + last / _cost_of_a_token(work)


def _step_seconds(work: Workload, layout: ParallelLayout, part: RankPartition, cluster: Cluster) -> float:
    micro_batch = _micro_batch_seconds(work, layout, part, cluster)
    seconds = work.micro_batches(layout) * micro_batch * (1 + bubble(work, layout))

    shard = part.parameters / layout.shard
    sums = cluster.collective_seconds("all_reduce", 4 * shard, layout.replicate, layout.tp * layout.shard)
    if layout.held or work.spec.lora.rank:
        sums = max(sums, cluster.collective_seconds("reduce_scatter", 4 * part.parameters, layout.shard, layout.tp))
        whole = work.dtype.itemsize * part.parameters
        seconds += cluster.collective_seconds("all_gather", whole, layout.shard, layout.tp)
    hidden = min(sums * (1 - 1 / part.layers), 2 / 3 * micro_batch / work.passes)  # behind the last backward pass
    seconds += sums - hidden + COLLECTIVE_SHARE * hidden
    return seconds + cluster.gpu.memory_seconds(_UPDATE_BYTES * shard) + _OTHER_KERNELS * HOST_KERNEL


def _micro_batch_seconds(work: Workload, layout: ParallelLayout, part: RankPartition, cluster: Cluster) -> float:
    gpu, width, tokens = cluster.gpu, work.dtype.itemsize, work.mean_tokens(layout)
    layers = work.passes * _layers_worth(work, part.layers, has_head=part.rank == layout.pp - 1)
    recomputed = work.passes * min(layout.recomputed, part.layers)
    forward, backward = _layer_seconds(work, gpu, tokens, layout.tp)
    # Tensor parallelism all-reduces twice for each layer and direction. In the backward pass, that overlaps a matmul.
    all_reduce = cluster.collective_seconds("all_reduce", tokens * work.spec.hidden * width, layout.tp, 1)
    forward += 2 * all_reduce
    backward += max(0, 2 * all_reduce - backward / 4)
    device = layers * (forward + backward) + recomputed * forward

    visits = work.objective.passes * part.layers
    kernels = layer_launches(work) if work.spec.wrapped else (_FORWARD_KERNELS, _BACKWARD_KERNELS)
    launches = visits * sum(kernels) + recomputed * kernels[0] + _OTHER_KERNELS
    host = launches * HOST_KERNEL + (4 * visits * HOST_COLLECTIVE if layout.tp > 1 else 0)
    if layout.pp > 1:
        sent = layout.micro_tokens * work.spec.hidden * width
        send = cluster.collective_seconds("send", sent, layout.pp, layout.tp * layout.dp)
        device += 2 * layout.chunks * work.objective.passes * send
    if work.spec.lora.rank and not layout.held:  # each pass gathers each matrix of the base, and waits for it
        count = len(work.matrix_sizes)
        gathers = count * (2 + recomputed / part.layers)
        device += gathers * cluster.collective_seconds("all_gather", base_bytes(work) / count, layout.shard, 1)
        host += gathers * HOST_COLLECTIVE
    if layout.held or work.spec.lora.rank:  # each gradient is accumulated in float32
        return max(host + 2 * part.layers * HOST_KERNEL, device + gpu.memory_seconds((8 + width) * part.parameters))

    # Each pass gathers a layer twice, and the backward reduces it once. Each of the three moves the same bytes.
    one = cluster.collective_seconds("all_gather", width * part.block, layout.shard, layout.tp)
    one *= part.parameters / part.block
    gathers = 2 * work.objective.passes * one
    host += (2 * visits + _OTHER_FETCHES) * HOST_FETCH + visits * (4 * HOST_COLLECTIVE + _ZERO_KERNELS * HOST_KERNEL)
    device += gpu.memory_seconds((16 + 3 * width) * part.parameters / layout.shard)  # the mean, a cast and the sum
    if layout.pp > 1:  # nothing is prefetched
        seconds = max(host, device + gathers + COLLECTIVE_SHARE * one)
    else:
        seconds = max(host, gathers + one, device + COLLECTIVE_SHARE * (gathers + one))
    return seconds * _ACROSS_NODES if cluster.spans_nodes(layout.shard * layout.tp) else seconds


@cache
def _layer_seconds(work: Workload, gpu: Gpu, tokens: int, tp: int) -> tuple[float, float]:
    """Returns the kernel time of one layer's forward pass, and that of its backward pass."""
    spec, width, hidden = work.spec, work.dtype.itemsize, work.spec.hidden
    own, keys, inner, ffn = (each // tp for each in (spec.query_width, spec.key_width, spec.inner_width, spec.ffn))

    # Attention has two matmuls in the forward pass and seven in the backward, of which three are computed twice.
    matmul_flops = 2 * tokens * own * (work.sample_tokens + _TILE / 2)
    forward = gpu.attention_seconds(2 * matmul_flops, 2 * tokens * (own + keys) * width)
    backward = gpu.attention_seconds(7 * matmul_flops, 6 * tokens * (own + keys) * width)

    if spec.wrapped:
        own_forward, own_backward = matrix_seconds(work, gpu, tokens)
        return forward + own_forward, backward + own_backward

    for inputs, outputs in (hidden, own + 2 * keys), (own, hidden), (hidden, inner), (ffn, hidden):
        size = (tokens * (inputs + outputs) + inputs * outputs) * width
        forward += gpu.matmul_seconds(tokens, outputs, inputs, size)
        backward += gpu.matmul_seconds(tokens, inputs, outputs, size) + gpu.matmul_seconds(
            outputs, inputs, tokens, size
        )

    # The elements that the pointwise kernels read and write for each token.
    rotated = 2 * (own + keys) * (spec.traits.rotary + 3 * spec.traits.head_norm)  # a norm copies out and back
    biased = own + 2 * keys if "query" in spec.traits.biases else 0
    forward += gpu.memory_seconds((9 * hidden + inner + ffn + rotated) * tokens * width)
    backward += gpu.memory_seconds((11 * hidden + biased + 2 * inner + ffn + rotated) * tokens * width)
    return forward, backward
