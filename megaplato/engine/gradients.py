"""Takes a rank's float32 gradient shards from a step's last backward pass to the optimiser.

ZeRO adds up the gradients within a shard group. Where there are several such groups, the ranks that hold the same shard
then add theirs up too. That sum crosses the slow network, so it is made once a step, and that of each block's
matrices starts as soon as their gradient is complete, while the backward pass goes on. Only the blocks are sure to come
in the same order on all ranks, so the other parameters, which are small, wait for the end.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from deepspeed import get_accelerator
from torch import Tensor, nn

from megaplato.engine import internals
from megaplato.parallel.flat import MATRICES
from megaplato.parallel.grid import Grid, sum_over

_NORM_RUN = 1024  # elements that are summed in float32. A CPU's sum of millions would lose digits


class GradientReducer:
    """All-reduces each gradient shard over the ranks that hold a replica of it."""

    def __init__(self, engine: Any, grid: Grid) -> None:
        self._grid = grid
        self.stream = internals.reducing_stream(engine)  # where the shards are written, or None on a CPU
        self.shards = internals.gradient_shards(engine)
        self.is_last_backward = False  # whether the parameters that the current backward pass reaches get no other
        self._buffer = internals.gradient_buffer(engine)  # in which the shards lie end to end
        self._matrices = {each for name, each in engine.module.named_parameters() if name.endswith(f".{MATRICES}")}
        self._written: set[nn.Parameter] = set()
        self._summed: list[Tensor] = []  # the shards whose all-reduce over their replicas has started
        self._sums: list[Any] = []

    def may_start_early(self, parameter: nn.Parameter) -> bool:
        """Returns whether collectives on this parameter's new gradient can start before the backward pass ends."""
        return self.is_last_backward and parameter in self._matrices

    def note_written(self, parameter: nn.Parameter) -> None:
        """Notes that the parameter's gradient shard is written. Call it on the stream that wrote it."""
        self._written.add(parameter)
        if self.may_start_early(parameter):
            self._summed.append(self.shards[parameter])
            self._start_sum(self.shards[parameter])

    def _start_sum(self, run: Tensor) -> None:
        if self._grid.layout.replicate > 1 and len(run):
            self._sums.append(dist.all_reduce(run, group=self._grid.replicate, async_op=True))

    def finish(self, tied: Sequence[nn.Parameter]) -> None:
        """Completes the step's gradient in the shards. `tied` are the parameters that both ends of a pipeline hold."""
        if self.stream:
            get_accelerator().current_stream().wait_stream(self.stream)
        for parameter, shard in self.shards.items():
            if parameter not in self._written:
                shard.zero_()
        # What is left lies in a few runs, between the shards that have started.
        start = 0
        for shard in sorted(self._summed, key=Tensor.storage_offset):
            self._start_sum(self._buffer[start : shard.storage_offset()])
            start = int(shard.storage_offset()) + len(shard)
        self._start_sum(self._buffer[start:])
        for work in self._sums:
            work.wait()
        for parameter in tied:
            dist.all_reduce(self.shards[parameter], group=self._grid.ends)  # both ends have the same shards
        if self.stream:  # on which DeepSpeed looks for an overflow
            self.stream.wait_stream(get_accelerator().current_stream())
        self._written.clear()
        self._summed.clear()
        self._sums.clear()


def global_norm(runs: Sequence[Tensor], grid: Grid) -> Tensor:
    """Returns the global norm of a gradient, from this rank's flat `runs` of it.

    The ranks of the shard and model groups together must pass each element exactly once.
    """
    norms = [torch.zeros(1, device=grid.device)]
    for run in runs:
        even = len(run) - len(run) % _NORM_RUN
        norms += [torch.linalg.vector_norm(run[:even].view(-1, _NORM_RUN), dim=1), run[even:]]
    squares = torch.cat(norms).double().square_().sum()
    return sum_over(grid.model, sum_over(grid.shard, squares)).sqrt()
