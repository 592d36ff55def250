"""The grid of ranks, and the process groups that run along its axes.

The ranks form an array of shape [pp, dp, tp]. With 2 along each axis:

                         replica 0    replica 1
    pipeline rank 0       0   1        2   3        the first layers
    pipeline rank 1       4   5        6   7        the last layers

    tensor groups     {0 1} {2 3} {4 5} {6 7}    split each layer, and work on the same samples
    data groups       {0 2} {1 3} {4 6} {5 7}    have the same part of the model, and work on different samples
    pipeline groups   {0 4} {1 5} {2 6} {3 7}    pass activations forward and gradients back
    model groups      {0 1 4 5} {2 3 6 7}        together make one replica of the whole model

A data group is an array again, of shape [replicate, shard], as in hybrid sharding (HSDP). With 8 replicas and a shard
of 4:

    shard groups      {0 1 2 3} {4 5 6 7}        ZeRO shards the weights over these, so they communicate for every layer
    replicate groups  {0 4} {1 5} {2 6} {3 7}    hold replicas of one shard, and all-reduce its gradient once a step

Tensor groups and then shard groups communicate most. Their ranks are consecutive, which keeps them inside a node if
they fit.
"""

from dataclasses import dataclass
from datetime import timedelta
from functools import cache

import torch
import torch.distributed as dist
from torch import Tensor

from megaplato.parallel.stopwatch import Stopwatch
from megaplato.parallel.tensor import TensorGroup


@dataclass(frozen=True, kw_only=True)
class ParallelLayout:
    """Says how a job's tp x pp x dp ranks divide the work. planner/layouts.py creates these."""

    tp: int  # tensor parallelism: the ranks that split each layer
    pp: int  # pipeline parallelism: the ranks that the layers are dealt to
    dp: int  # data parallelism: the replicas of the model
    shard: int  # the replicas that ZeRO shards over. It divides dp
    zero: int  # as parallel.zero
    chunks: int  # pipeline stages on each pipeline rank. With more than one, the schedule is interleaved
    held: bool  # whether a rank keeps its layers gathered, and reduces their gradients once a step
    micro_tokens: int  # the most tokens in a micro-batch
    recomputed: int  # how many of a rank's layers, from its first, use activation checkpointing

    @property
    def replicate(self) -> int:
        """Returns how many ranks hold a replica of each shard."""
        return self.dp // self.shard

    def __str__(self) -> str:
        words = [f"tp{self.tp} x pp{self.pp} x dp{self.dp}", f"ZeRO-{self.zero}"]
        if self.replicate > 1:
            words.append(f"shard {self.shard}")
        if self.held and self.zero == 3 and self.shard > 1:
            words.append("gathered once a step")
        if self.chunks > 1:
            words.append(f"{self.chunks} chunks a rank")
        return ", ".join(words)


@cache
def _own_group(world: dist.ProcessGroup, groups: tuple[tuple[int, ...], ...], timeout: timedelta) -> dist.ProcessGroup:
    """Divides the job into `groups`, and returns the one that has this rank. A group does not inherit the time-out.

    On a GPU each group keeps buffers of its own. So axes with the same ranks share one, as do the phases of a run.
    """
    ranks = [list(group) for group in groups]
    if world.bound_device_id is None:
        return dist.new_subgroups_by_enumeration(ranks, timeout=timeout)[0]
    own = dist.split_group(world, ranks, timeout)  # NCCL makes them all in one collective, and not in one for each
    assert own is not None
    return own


def sum_over(group: dist.ProcessGroup | None, x: Tensor) -> Tensor:
    """Sums `x` in place over the group, or over the whole job if that is None, and returns it."""
    if dist.get_world_size(group) > 1:
        dist.all_reduce(x, group=group)
    return x


class Grid:
    """Holds this rank's process groups. Every rank must build it at the same point, since making a group is collective.

    Its methods are the `mpu` (model parallel unit) interface that DeepSpeed calls. To DeepSpeed, the shard group is all
    the replicas that there are. Its attributes are:

    - `tp`, `dp`, `shard`, `replicate` and `model`: this rank's groups of those kinds.
    - `stage`: this rank's position in the pipeline, which is also the first pipeline stage that it runs.
    - `pp`: its pipeline group. Only a layout with a pipeline has it.
    - `ends`: the first and last ranks of that group, which both hold the token embedding. The ranks between have a
      group that they never use. Only a layout with a pipeline has it.
    """

    def __init__(self, layout: ParallelLayout, device: torch.device, timeout: timedelta) -> None:
        def group_along_last_axis(*arrays: Tensor) -> dist.ProcessGroup:
            groups = tuple(tuple(run) for ranks in arrays for run in ranks.flatten(0, -2).tolist() if run)
            return _own_group(dist.group.WORLD, groups, timeout)

        self.layout = layout
        self.device = device
        self.stopwatch = Stopwatch(device)
        self.stage = dist.get_rank() // (layout.dp * layout.tp)

        ranks = torch.arange(dist.get_world_size()).view(layout.pp, layout.dp, layout.tp)
        replicas = ranks.permute(0, 2, 1)  # [pp, tp, dp]
        self.dp = group_along_last_axis(replicas)
        self.shard = group_along_last_axis(replicas.unflatten(2, (layout.replicate, layout.shard)))
        self.replicate = group_along_last_axis(replicas.unflatten(2, (layout.replicate, layout.shard)).mT)
        self.model = group_along_last_axis(ranks.transpose(0, 1).flatten(1))  # [dp, pp x tp]
        self.tp = TensorGroup()
        if layout.tp > 1:
            group = group_along_last_axis(ranks)
            self.tp = TensorGroup(group.rank(), layout.tp, group, self.stopwatch)
        if layout.pp > 1:
            pipelines = ranks.permute(1, 2, 0)  # [dp, tp, pp]
            self.pp = group_along_last_axis(pipelines)
            self.ends = group_along_last_axis(pipelines[..., [0, -1]], pipelines[..., 1:-1])
            # NCCL needs a collective on a group before its first batched send.
            dist.all_reduce(torch.zeros(1, device=device), group=self.pp)

    def axes(self) -> dict[dist.ProcessGroup | None, str]:
        """Returns a name for each group. One that serves several axes is named for the one that communicates most."""
        groups = {name: getattr(self, name, None) for name in ("model", "dp", "ends", "pp")}
        groups |= {"copies": self.replicate, "shard": self.shard, "tp": self.tp.group}
        return {group: name for name, group in groups.items() if group is not None}

    def get_data_parallel_group(self) -> dist.ProcessGroup:
        return self.shard

    def get_data_parallel_rank(self) -> int:
        return self.shard.rank()

    def get_data_parallel_world_size(self) -> int:
        return self.shard.size()

    def get_model_parallel_group(self) -> dist.ProcessGroup:
        return self.model

    def get_model_parallel_rank(self) -> int:
        return self.model.rank()

    def get_model_parallel_world_size(self) -> int:
        return self.model.size()
