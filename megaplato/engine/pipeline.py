"""torch's pipeline schedules, driving one ordinary DeepSpeed engine on each rank.

DeepSpeed's own pipeline engine refuses ZeRO-3. Here DeepSpeed sees only a run of forwards and backwards on the rank's
layers, and torch moves the activations between ranks.
"""

from collections.abc import Sequence
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleInterleaved1F1B
from torch.nn import functional as F

from megaplato.model.spec import ModelSpec
from megaplato.model.stages import split_layers
from megaplato.objectives.objective import MicroBatch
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
    """Every stage has the micro-batches. Only states and z travel, padded to one shape, as torch's buffers need."""

    def take_on(self, lap: int, layers: range, rows: int) -> None:
        self._lap, self._layers, self._rows = lap, layers, rows
        self.micros: Sequence[MicroBatch] = ()
        self._losses: dict[int, Tensor] = {}  # of a lap that is not the last

    def forward_one_chunk(self, fwd_chunk_id: int, *args: Any, **kwargs: Any) -> Any:
        self._current = fwd_chunk_id
        return super().forward_one_chunk(fwd_chunk_id, *args, **kwargs)

    def backward_one_chunk(self, bwd_chunk_id: int, *args: Any, **kwargs: Any) -> None:
        self._current = bwd_chunk_id
        super().backward_one_chunk(bwd_chunk_id, *args, **kwargs)

    def forward_maybe_with_nosync(self, x: Tensor) -> Tensor:
        micro = self.micros[self._current]
        rows = micro.batch.passes[self._lap].tokens if self._layers.start else len(micro.batch.targets)
        out, loss = self.submod(micro, self._lap, self._layers, None if self.is_first else x[:rows])
        if self.is_last:
            return loss
        if loss is not None and loss.requires_grad:
            self._losses[self._current] = loss
        return F.pad(out, (0, 0, 0, self._rows - len(out)))

    def backward_maybe_with_nosync(self, backward_type: str, bwd_kwargs: dict, last_backward: bool = False) -> Any:
        engine: Any = self.submod
        output = bwd_kwargs["stage_output"]
        if not self.is_last:
            output = _StartFrom.apply(output[0], bwd_kwargs["output_grads"][0]) + self._losses.pop(self._current, 0)
        engine.backward(output)
        x = bwd_kwargs["input_values"][0]
        grad, x.grad = x.grad, None
        return (grad,), None


class Pipeline:
    """1F1B, interleaved if a rank has several stages. It takes micro-batches of up to `rows` in rounds of `micros`.

    A latent model goes round twice through the same weights, and between the laps the last rank sends z to the first.
    """

    def __init__(self, engine: Any, grid: Grid, spec: ModelSpec, rows: int, micros: int, dtype: torch.dtype) -> None:
        def edge(*shape: int) -> Tensor:
            return torch.empty(shape, dtype=dtype if shape else torch.float32, device="meta", requires_grad=True)

        # The schedule wants an input and a target to cut into micro-batches, and ours come with neither.
        self._nothing = torch.zeros(micros, device=grid.device)
        self._inputs = [self._nothing] if grid.stage == 0 else []
        work = [*product(range(spec.objective.laps), split_layers(spec, grid.layout.pp, grid.layout.chunks))]
        between = [edge(rows, spec.hidden if layers.start else spec.objective.latents) for _, layers in work[1:]]
        edges = [self._nothing[:1], *between, edge()]
        self._stages = []
        for index in range(grid.stage, len(work), grid.layout.pp):
            stage = _Stage(engine, index, len(work), grid.device, edges[index], edges[index + 1], group=grid.pp)
            stage.take_on(*work[index], rows)
            self._stages.append(stage)
        options: Any = {"n_microbatches": micros, "loss_fn": lambda loss, _: loss, "scale_grads": False}
        self._schedule = (
            ScheduleInterleaved1F1B([*self._stages], **options)
            if len(self._stages) > 1
            else Schedule1F1B(self._stages[0], **options)
        )

    def run(self, micros: Sequence[MicroBatch]) -> None:
        """Forward and, unless gradients are off, backward."""
        run_round = self._schedule.step if torch.is_grad_enabled() else self._schedule.eval
        for start in range(0, len(micros), len(self._nothing)):
            for stage in self._stages:
                stage.micros = micros[start : start + len(self._nothing)]
            run_round(*self._inputs, target=self._nothing, return_outputs=False)
