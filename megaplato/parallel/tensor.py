"""Megatron's tensor parallelism: the group of ranks that splits each layer, and its two operators.

Outside a split region, every rank of the group has the same activations: they are replicated. Inside, each rank has
its own columns. For a feed-forward layer on `tp` ranks:

    x                        [tokens, hidden]      replicated
    tp.enter(x)              [tokens, hidden]      forward: nothing.     backward: all-reduce
    column-parallel linear   [tokens, ffn / tp]    this rank's columns
    row-parallel linear      [tokens, hidden]      this rank's term of a sum
    tp.leave(...)            [tokens, hidden]      forward: all-reduce.  backward: nothing

`enter` and `leave` are the operators that Megatron-LM's paper calls f and g. Attention is split likewise, by heads.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megaplato.parallel.stopwatch import Stopwatch


def _all_reduced(x: Tensor, group: dist.ProcessGroup, op: Any = dist.ReduceOp.SUM) -> Tensor:
    """Returns the sum of `x` over the group, or another reduction, in a new tensor."""
    x = x.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(x, op, group)
    return x


class _CopyToTensorGroup(torch.autograd.Function):
    """Passes its input through unchanged, and sums its gradient over the group."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group = group
        return x

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _all_reduced(grad, ctx.group), None


class _ReduceFromTensorGroup(torch.autograd.Function):
    """Sums its input over the group, and passes its gradient through unchanged."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: dist.ProcessGroup) -> Tensor:
        return _all_reduced(x, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


@dataclass(frozen=True)
class TensorGroup:
    """Describes the ranks that split each layer between them, as one of them sees them.

    With no process group the operators do nothing. That is right for one rank, and is also enough to build any rank's
    part of a model in order to count its parameters.
    """

    rank: int = 0  # within the group
    size: int = 1
    group: dist.ProcessGroup | None = None
    stopwatch: Stopwatch | None = None  # it is paused during the forward pass's all-reduces

    def _waiting(self) -> AbstractContextManager[None]:
        return self.stopwatch.paused() if self.stopwatch else nullcontext()

    def enter(self, x: Tensor) -> Tensor:
        """Marks a replicated tensor as the input of split layers: its gradient is summed over the group."""
        return x if self.group is None else _CopyToTensorGroup.apply(x, self.group)

    def leave(self, x: Tensor) -> Tensor:
        """Sums the ranks' partial results into a replicated one."""
        with self._waiting():
            return x if self.group is None else _ReduceFromTensorGroup.apply(x, self.group)

    @contextmanager
    def async_all_reduce(self, x: Tensor) -> Iterator[None]:
        """All-reduces `x` in place, overlapped with the block's body. It is for use outside autograd."""
        with self._waiting():
            work = None if self.group is None else dist.all_reduce(x, group=self.group, async_op=True)
            yield
            if work:
                work.wait()

    def broadcast_from_first(self, x: Tensor) -> None:
        """Overwrites `x` with that of the group's first rank."""
        if self.group is not None:
            dist.broadcast(x, dist.get_global_rank(self.group, 0), group=self.group)

    def maximum(self, x: Tensor) -> Tensor:
        """Returns the element-wise maximum over the group. No gradient flows through it."""
        return x.detach() if self.group is None else _all_reduced(x.detach(), self.group, dist.ReduceOp.MAX)

    def width(self, count: int) -> int:
        """Returns how many of `count` rows each rank allocates: `count` / `size`, rounded up."""
        return -(-count // self.size)

    def part(self, count: int) -> range:
        """Returns which of `count` rows are this rank's. The last ranks may have fewer than `width(count)`."""
        width = self.width(count)
        return range(count)[self.rank * width : (self.rank + 1) * width]


UNSPLIT = TensorGroup()  # a group of one rank
