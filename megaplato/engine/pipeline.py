"""torch's pipeline schedules, driving one ordinary DeepSpeed engine on each rank.

DeepSpeed's own pipeline engine refuses ZeRO-3. Here DeepSpeed sees only a run of forwards and backwards on the rank's
layers, and torch moves the activations between ranks.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleInterleaved1F1B
from torch.nn import functional as F

from megaplato.objectives.generation import MicroBatch
from megaplato.parallel.grid import Grid


class _StartFrom(torch.autograd.Function):
    """A scalar whose backward starts `output` at exactly `grad`, whatever loss scale the engine applies to it.

    Only `engine.backward`, which takes a scalar, reduces the gradients of two backwards in a row.
    """

    @staticmethod
    def forward(ctx: Any, output: Tensor, grad: Tensor) -> Tensor:
        ctx.grad = grad
        return output.new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, None]:
        return ctx.grad, None


class _Stage(PipelineStage):
    """Every stage has the micro-batches. Only states travel, padded to one shape, as torch's buffers need."""

    layers: range
    rows: int
    micros: Sequence[MicroBatch]

    def forward_one_chunk(self, fwd_chunk_id: int, *args: Any, **kwargs: Any) -> Any:
        self.micro = self.micros[fwd_chunk_id]
        return super().forward_one_chunk(fwd_chunk_id, *args, **kwargs)

    def forward_maybe_with_nosync(self, x: Tensor) -> Tensor:
        out = self.submod(self.micro, self.layers, None if self.is_first else x[: self.micro.batch.tokens])
        return out if self.is_last else F.pad(out, (0, 0, 0, self.rows - len(out)))

    def backward_maybe_with_nosync(self, backward_type: str, bwd_kwargs: dict, last_backward: bool = False) -> Any:
        engine: Any = self.submod
        output = bwd_kwargs["stage_output"]
        engine.backward(output if self.is_last else _StartFrom.apply(output[0], bwd_kwargs["output_grads"][0]))
        x = bwd_kwargs["input_values"][0]
        grad, x.grad = x.grad, None
        return (grad,), None


class Pipeline:
    """1F1B, interleaved if a rank has several stages. It takes micro-batches in rounds of `round_size`."""

    def __init__(
        self, engine: Any, grid: Grid, stages: list[range], edge: tuple[int, int], dtype: torch.dtype, round_size: int
    ) -> None:
        # The schedule wants an input and a target to cut into micro-batches, and ours come with neither.
        self._nothing = torch.zeros(round_size, device=grid.device)
        self._inputs = [self._nothing] if grid.stage == 0 else []
        states = torch.empty(edge, dtype=dtype, device="meta", requires_grad=True)
        loss = torch.empty((), device="meta", requires_grad=True)
        edges = [self._nothing[:1], *[states] * (len(stages) - 1), loss]
        self._stages = []
        for index in range(grid.stage, len(stages), grid.layout.pp):
            stage = _Stage(engine, index, len(stages), grid.device, edges[index], edges[index + 1], group=grid.pp)
            stage.layers, stage.rows = stages[index], edge[0]
            self._stages.append(stage)
        options: Any = {"n_microbatches": round_size, "loss_fn": lambda loss, _: loss, "scale_grads": False}
        self._schedule = (
            ScheduleInterleaved1F1B([*self._stages], **options)
            if len(self._stages) > 1
            else Schedule1F1B(self._stages[0], **options)
        )

    def run(self, micros: Sequence[MicroBatch]) -> list[Tensor]:
        """Forward and, unless gradients are off, backward. Gives the losses on the last stage, and none elsewhere."""
        run_round = self._schedule.step if torch.is_grad_enabled() else self._schedule.eval
        size, losses = len(self._nothing), []
        for start in range(0, len(micros), size):
            for stage in self._stages:
                stage.micros = micros[start : start + size]
            found: list[Tensor] = []
            run_round(*self._inputs, target=self._nothing, losses=found, return_outputs=False)
            losses += [loss.detach() for loss in found]
        return losses
