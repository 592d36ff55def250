"""Megatron's tensor parallelism: the group that shares each layer, and the two operators around a split region."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def _reduced(x: Tensor, group: dist.ProcessGroup, op: Any = dist.ReduceOp.SUM) -> Tensor:
    x = x.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(x, op, group)
    return x


class _Enter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group = group
        return x

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _reduced(grad, ctx.group), None


class _Leave(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: dist.ProcessGroup) -> Tensor:
        return _reduced(x, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


@dataclass(frozen=True)
class TensorGroup:
    """With no process group the operators do nothing: right for one rank, and enough to count parameters."""

    rank: int = 0
    size: int = 1
    group: dist.ProcessGroup | None = None

    def enter(self, x: Tensor) -> Tensor:
        """Marks a replicated tensor as the input of split layers: its gradient is summed over the group."""
        return x if self.group is None else _Enter.apply(x, self.group)

    def leave(self, x: Tensor) -> Tensor:
        """Sums the ranks' partial results into a replicated one."""
        return x if self.group is None else _Leave.apply(x, self.group)

    def maximum(self, x: Tensor) -> Tensor:
        return x.detach() if self.group is None else _reduced(x.detach(), self.group, dist.ReduceOp.MAX)

    def width(self, count: int) -> int:
        """How many of `count` rows a rank holds, padding included."""
        return -(-count // self.size)

    def part(self, count: int) -> range:
        """Which of `count` rows are this rank's."""
        return range(count)[self.rank * self.width(count) : (self.rank + 1) * self.width(count)]


UNSPLIT = TensorGroup()
