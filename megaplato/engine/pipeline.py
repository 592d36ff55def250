"""torch's pipeline schedules, driving one ordinary DeepSpeed engine on each rank.

DeepSpeed's own pipeline engine refuses ZeRO-3. Here DeepSpeed sees only a run of forwards and backwards on the rank's
layers, and torch moves the activations between ranks. To torch, each pass through each range of layers is a stage. For
a latent model of four layers on two ranks:

    rank 0:   stage 0: pass 0, layers 0-1              stage 2: pass 1, layers 0-1
                     | hidden states       ^ z               | hidden states
    rank 1:   stage 1: pass 0, layers 2-3 -+           stage 3: pass 1, layers 2-3  ->  loss

Every rank builds the micro-batches itself, so only hidden states and z are sent. They are padded to a fixed number of
tokens, since torch receives them into buffers of a fixed shape. The schedule is 1F1B, interleaved if a rank has several
stages.
"""

from collections.abc import Sequence
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleInterleaved1F1B
from torch.nn import functional as F

from megaplato.engine.gathering import Gathering
from megaplato.model.stages import split_layers
from megaplato.objectives.objective import MicroBatch, Objective
from megaplato.parallel.grid import Grid


class _BackwardSeed(torch.autograd.Function):
    """Makes a scalar whose backward pass gives `output` exactly `grad`, whatever the scalar is multiplied by.

    A stage before the last has a gradient to start from, and no loss. But only DeepSpeed's own `backward`, which takes
    a scalar, reduces the gradients of two backwards in a row.
    """

    @staticmethod
    def forward(ctx: Any, output: Tensor, grad: Tensor) -> Tensor:
        ctx.grad = grad
        return output.new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, None]:
        return ctx.grad, None


class _Stage(PipelineStage):
    """Runs one pass through one range of layers. All stages of a rank share its `Gathering`.

    It overrides four of torch's internal methods. Every pipeline test fails if one of them is no longer called.
    """

    def assign(self, gathering: Gathering, pass_number: int, layers: range, padded_tokens: int) -> None:
        self._gathering = gathering
        self._pass_number = pass_number
        self._layers = layers
        self._padded_tokens = padded_tokens
        self.micros: Sequence[MicroBatch] = ()  # the current round's micro-batches
        self.is_last_round = False
        self._early_losses: dict[int, Tensor] = {}  # the losses of a pass before the last, until its backward

    def forward_one_chunk(self, fwd_chunk_id: int, *args: Any, **kwargs: Any) -> Any:
        """Notes which micro-batch is meant, since torch does not tell the method that does the work."""
        self._current = fwd_chunk_id
        return super().forward_one_chunk(fwd_chunk_id, *args, **kwargs)

    def backward_one_chunk(self, bwd_chunk_id: int, *args: Any, **kwargs: Any) -> None:
        """Notes which micro-batch is meant, as `forward_one_chunk` does."""
        self._current = bwd_chunk_id
        super().backward_one_chunk(bwd_chunk_id, *args, **kwargs)

    def forward_maybe_with_nosync(self, x: Tensor) -> Tensor | None:
        """Runs the forward pass: strips the padding, runs the layers, and pads the output for the next stage."""
        micro = self.micros[self._current]
        receives_hidden_states = self._layers.start > 0  # or else the previous pass's output, a row for each sample
        num_tokens = (
            micro.batch.passes[self._pass_number].num_tokens if receives_hidden_states else len(micro.batch.targets)
        )
        passes = range(self._pass_number, self._pass_number + 1)
        carried, loss = self._gathering.forward(micro, passes, self._layers, None if self.is_first else x[:num_tokens])
        if carried is None:  # the last stage
            return loss
        if loss is not None and loss.requires_grad:
            self._early_losses[self._current] = loss
        return F.pad(carried, (0, 0, 0, self._padded_tokens - len(carried)))

    def backward_maybe_with_nosync(self, backward_type: str, bwd_kwargs: dict, last_backward: bool = False) -> Any:
        """Runs the backward pass, and returns the gradient for the stage before."""
        if self.is_last:
            loss = bwd_kwargs["stage_output"]
        else:
            loss = _BackwardSeed.apply(bwd_kwargs["stage_output"][0], bwd_kwargs["output_grads"][0])
            loss = loss + self._early_losses.pop(self._current, 0)
        # A micro-batch's backward goes through its passes in reverse, and so ends with the first.
        is_last_micro_batch = self.is_last_round and self._current == len(self.micros) - 1
        self._gathering.backward(loss, is_last=is_last_micro_batch and self._pass_number == 0)
        x = bwd_kwargs["input_values"][0]
        grad = x.grad
        x.grad = None
        return (grad,), None


class Pipeline:
    """Runs a step's micro-batches through this rank's stages, in rounds of exactly `round_size`."""

    def __init__(
        self, gathering: Gathering, grid: Grid, objective: Objective, round_size: int, dtype: torch.dtype
    ) -> None:
        """Builds this rank's stages and their schedule."""
        spec, layout = objective.spec, grid.layout
        max_tokens = layout.micro_tokens
        self._round_size = round_size
        # The schedule wants an input and a target to cut into micro-batches, and ours come with neither.
        self._dummy = torch.zeros(round_size, device=grid.device)
        self._inputs = [self._dummy] if grid.stage == 0 else []

        stages = list(product(range(objective.passes), split_layers(spec, layout.pp, layout.chunks)))
        # An example of each stage's input, and last of the loss, from which torch sizes its buffers.
        examples = [self._dummy[:1]]
        for _, layers in stages[1:]:
            width = spec.hidden if layers.start > 0 else objective.latents
            examples.append(torch.empty(max_tokens, width, dtype=dtype, device="meta", requires_grad=True))
        examples.append(torch.empty((), dtype=torch.float32, device="meta", requires_grad=True))

        self._stages = []
        for index in range(grid.stage, len(stages), layout.pp):
            received, sent = examples[index], examples[index + 1]
            # Its module is never called, since `_Stage` overrides the methods that would.
            stage = _Stage(nn.Identity(), index, len(stages), grid.device, received, sent, group=grid.pp)
            stage.assign(gathering, *stages[index], max_tokens)
            self._stages.append(stage)
        # The last stage's output is the loss already, and is its share of the whole step's mean.
        options: Any = {"n_microbatches": round_size, "loss_fn": lambda loss, _: loss, "scale_grads": False}
        self._schedule = (
            ScheduleInterleaved1F1B([*self._stages], **options)
            if len(self._stages) > 1
            else Schedule1F1B(self._stages[0], **options)
        )

    def run(self, micros: Sequence[MicroBatch]) -> None:
        """Runs the forward and, unless gradients are off, the backward of every micro-batch."""
        run_round = self._schedule.step if torch.is_grad_enabled() else self._schedule.eval
        for start in range(0, len(micros), self._round_size):
            for stage in self._stages:
                stage.micros = micros[start : start + self._round_size]
                stage.is_last_round = start + self._round_size == len(micros)
            run_round(*self._inputs, target=self._dummy, return_outputs=False)
