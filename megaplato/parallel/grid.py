"""The rank grid, pp x dp x tp. Tensor groups are consecutive ranks, which keeps them inside a node."""

from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist

from megaplato.parallel.tensor import TensorGroup


@dataclass(frozen=True)
class ParallelLayout:
    tp: int = 1
    pp: int = 1
    dp: int = 1
    zero: int = 3
    chunks: int = 1  # stages on each pipeline rank

    def __str__(self) -> str:
        interleaved = f", {self.chunks} chunks a rank" if self.chunks > 1 else ""
        return f"tp{self.tp} x pp{self.pp} x dp{self.dp}, ZeRO-{self.zero}{interleaved}"


class Grid:
    """This rank's process groups. Its methods are the `mpu` interface that DeepSpeed calls."""

    def __init__(self, layout: ParallelLayout, device: torch.device, timeout: timedelta) -> None:
        def mine(rows: torch.Tensor) -> dist.ProcessGroup:
            # A group does not inherit the job's time-out.
            return dist.new_subgroups_by_enumeration(rows.flatten(0, -2).tolist(), timeout=timeout)[0]

        self.layout, self.device = layout, device
        ranks = torch.arange(dist.get_world_size()).view(layout.pp, layout.dp, layout.tp)
        self.dp = mine(ranks.permute(0, 2, 1))
        self.model = mine(ranks.transpose(0, 1).flatten(1))
        self.tp, self.stage = TensorGroup(), dist.get_rank() // (layout.dp * layout.tp)
        if layout.tp > 1:
            group = mine(ranks)
            self.tp = TensorGroup(group.rank(), layout.tp, group)
        if layout.pp > 1:
            self.pp = mine(ranks.permute(1, 2, 0))
            self.ends = mine(ranks[[0, -1]].permute(1, 2, 0))  # None on the stages between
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
