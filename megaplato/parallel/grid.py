"""The grid of ranks, and the process groups that run along its axes.

The ranks form an array of shape [pp, dp, tp]. With 2 along each axis:

                         replica 0    replica 1
    pipeline rank 0       0   1        2   3        the first layers
    pipeline rank 1       4   5        6   7        the last layers

    tensor groups     {0 1} {2 3} {4 5} {6 7}    split each layer, and work on the same samples
    data groups       {0 2} {1 3} {4 6} {5 7}    have the same part of the model, and work on different samples
    pipeline groups   {0 4} {1 5} {2 6} {3 7}    pass activations forward and gradients back
    model groups      {0 1 4 5} {2 3 6 7}        together make one replica of the whole model

A tensor group communicates several times in every layer. Its ranks are consecutive, which keeps it inside a node.
"""

from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist

from megaplato.parallel.tensor import TensorGroup


@dataclass(frozen=True)
class ParallelLayout:
    """How a job's tp x pp x dp ranks divide the work."""

    tp: int = 1  # tensor parallelism: the ranks that split each layer
    pp: int = 1  # pipeline parallelism: the ranks that the layers are dealt to
    dp: int = 1  # data parallelism: the replicas of the model
    zero: int = 3  # what ZeRO shards over the replicas: at 1 the optimiser's state, at 3 gradients and weights too
    chunks: int = 1  # pipeline stages on each pipeline rank. With more than one, the schedule is interleaved

    def __str__(self) -> str:
        interleaved = f", {self.chunks} chunks a rank" if self.chunks > 1 else ""
        return f"tp{self.tp} x pp{self.pp} x dp{self.dp}, ZeRO-{self.zero}{interleaved}"


class Grid:
    """This rank's process groups. Every rank must build it at the same point, since making a group is collective.

    Its methods are the `mpu` (model parallel unit) interface that DeepSpeed calls. Its attributes are:

    - `tp`, `dp` and `model`: this rank's tensor, data and model groups.
    - `stage`: this rank's position in the pipeline, which is also the first pipeline stage that it runs.
    - `pp`: its pipeline group. Only a layout with a pipeline has it.
    - `ends`: the first and last ranks of that group, which both hold the token table, or None on the ranks between.
      Only a layout with a pipeline has it.
    """

    def __init__(self, layout: ParallelLayout, device: torch.device, timeout: timedelta) -> None:
        def group_along_last_axis(ranks: torch.Tensor) -> dist.ProcessGroup:
            """Makes a group of each run of ranks along the last axis, and returns the one that has this rank."""
            # A group does not inherit the job's time-out.
            return dist.new_subgroups_by_enumeration(ranks.flatten(0, -2).tolist(), timeout=timeout)[0]

        self.layout = layout
        self.device = device
        self.stage = dist.get_rank() // (layout.dp * layout.tp)

        ranks = torch.arange(dist.get_world_size()).view(layout.pp, layout.dp, layout.tp)
        self.dp = group_along_last_axis(ranks.permute(0, 2, 1))  # [pp, tp, dp]
        self.model = group_along_last_axis(ranks.transpose(0, 1).flatten(1))  # [dp, pp x tp]
        self.tp = TensorGroup()
        if layout.tp > 1:
            group = group_along_last_axis(ranks)
            self.tp = TensorGroup(group.rank(), layout.tp, group)
        if layout.pp > 1:
            self.pp = group_along_last_axis(ranks.permute(1, 2, 0))  # [dp, tp, pp]
            self.ends = group_along_last_axis(ranks[[0, -1]].permute(1, 2, 0))  # [dp, tp, 2]
            # NCCL needs a collective on a group before its first batched send.
            dist.all_reduce(torch.zeros(1, device=device), group=self.pp)

    def get_data_parallel_group(self) -> dist.ProcessGroup:
        return self.dp

    def get_data_parallel_rank(self) -> int:
        return self.dp.rank()

    def get_data_parallel_world_size(self) -> int:
        return self.dp.size()

    def get_model_parallel_group(self) -> dist.ProcessGroup:
        return self.model

    def get_model_parallel_rank(self) -> int:
        return self.model.rank()

    def get_model_parallel_world_size(self) -> int:
        return self.model.size()
