"""The two ways in which a rank runs layers whose weights ZeRO has sharded.

    gathering   weights                             gradients                             memory
    per layer   gathered, used and released         reduced after each layer's backward   the shards, and two layers
    per step    gathered once, after each update    summed in float32, and reduced once   the shards, and the stage

Gathering per layer communicates for every micro-batch. That overlaps with the computation inside a node, but not under
a pipeline, whose order of passes upsets DeepSpeed's prefetching. The planner chooses, and sets `layout.held` for
gathering per step.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from deepspeed import get_accelerator
from torch import Tensor, nn

from megaplato.engine import internals
from megaplato.engine.gradients import GradientReducer
from megaplato.objectives.objective import MicroBatch, PassOutput
from megaplato.parallel.grid import Grid

# Runs some passes of a micro-batch through a range of layers, given the output of the stage or pass before.
Forward = Callable[[MicroBatch, range, range, Tensor | None], PassOutput]


class PerLayerGathering:
    """Runs ZeRO-3 as DeepSpeed does: its hooks gather, prefetch, release and reduce."""

    def __init__(self, engine: Any, grid: Grid, gradients: GradientReducer, passes: int) -> None:
        self.forward: Forward = engine
        self._engine = engine
        self._shard = grid.layout.shard
        self._gradients = gradients
        internals.scatter_without_copies()
        internals.report_written_gradients(engine, gradients.note_written)
        if grid.layout.pp > 1 or passes > 1:
            internals.release_after_every_backward(engine)

    def backward(self, loss: Tensor, *, is_last: bool) -> None:
        """Runs a backward pass. `is_last` says that no later one of this step reaches the same parameters."""
        self._gradients.is_last_backward = is_last
        self._engine.backward(loss * self._shard)  # DeepSpeed takes a mean, and the losses are already parts of one

    def reduce(self) -> None:
        """Does nothing, since every backward pass has reduced its gradients."""

    def gather(self) -> None:
        """Does nothing, since every forward pass gathers its weights."""

    def close(self) -> None:
        """Does nothing, since DeepSpeed removes its own hooks."""


class PerStepGathering:
    """Keeps this rank's layers gathered, and reduces their gradients once a step.

    DeepSpeed stores and updates the shards, and has no part in the forward and backward passes.
    """

    def __init__(self, engine: Any, grid: Grid, gradients: GradientReducer) -> None:
        self.forward: Forward = engine.module.forward
        self._engine = engine
        self._group = grid.shard
        self._gradients = gradients
        self._weights: dict[nn.Parameter, Tensor] = {}  # flat, and padded as ZeRO pads them
        self._sums: dict[nn.Parameter, Tensor] = {}  # this rank's gradients of those, over the step so far
        self._unreduced: set[nn.Parameter] = set()
        self._hooks = []
        internals.remove_hooks(engine)
        for parameter, gradient in gradients.shards.items():
            weight = internals.working_shard(parameter)
            if self._group.size() > 1:  # or else the shards are the whole
                weight = weight.new_empty(self._group.size() * len(weight))
                gradient = gradient.new_zeros(len(weight))
            internals.point_at(parameter, weight)
            self._hooks.append(parameter.register_post_accumulate_grad_hook(self._accumulate))
            self._weights[parameter] = weight
            self._sums[parameter] = gradient

    def backward(self, loss: Tensor, *, is_last: bool) -> None:
        """Runs a backward pass. `is_last` says that no later one of this step reaches the same parameters."""
        self._gradients.is_last_backward = is_last
        (loss * self._engine.optimizer.loss_scale).backward()

    def _accumulate(self, parameter: Any) -> None:
        total = self._sums[parameter][: parameter.numel()].view_as(parameter)
        if parameter in self._unreduced:
            total.add_(parameter.grad)
        else:
            total.copy_(parameter.grad)
        parameter.grad = None
        self._unreduced.add(parameter)
        if self._gradients.may_start_early(parameter):
            self._reduce(parameter)

    def _reduce(self, parameter: nn.Parameter) -> None:
        self._unreduced.remove(parameter)
        if stream := self._gradients.stream:
            stream.wait_stream(get_accelerator().current_stream())
        with get_accelerator().stream(stream):
            if self._group.size() > 1:
                dist.reduce_scatter_tensor(self._gradients.shards[parameter], self._sums[parameter], group=self._group)
            self._gradients.note_written(parameter)

    def reduce(self) -> None:
        """Reduces the gradients that are left, in the order of the parameters, which all ranks share."""
        for parameter in self._sums:
            if parameter in self._unreduced:
                self._reduce(parameter)

    @torch.no_grad()
    def gather(self) -> None:
        """All-gathers the weights. Call it whenever the shards have changed."""
        if self._group.size() > 1:
            for parameter, weight in self._weights.items():
                dist.all_gather_into_tensor(weight, internals.working_shard(parameter), group=self._group)

    def close(self) -> None:
        """Removes the hooks. The garbage collector cannot see through them, so they would keep the model alive."""
        for hook in self._hooks:
            hook.remove()


Gathering = PerLayerGathering | PerStepGathering
