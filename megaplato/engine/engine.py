"""One rank's part of a model, with its optimiser, inside a DeepSpeed engine."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.runtime.config import DeepSpeedConfig
from torch import Tensor, nn

from megaplato.config import Config
from megaplato.data.loader import Step
from megaplato.engine import internals
from megaplato.engine.optimizer import build_optimizer
from megaplato.engine.pipeline import Pipeline
from megaplato.engine.rounds import round_size
from megaplato.engine.settings import deepspeed_settings
from megaplato.errors import UserError
from megaplato.model.dropout import NO_DROPOUT, Dropout
from megaplato.model.spec import ModelSpec
from megaplato.model.stages import split_layers
from megaplato.model.transformer import TIED, Transformer
from megaplato.model.weights import Weights
from megaplato.objectives.generation import Generation, MicroBatch
from megaplato.parallel.grid import Grid
from megaplato.parallel.layers import placements
from megaplato.parallel.shards import Shard


class Update(NamedTuple):
    loss: float
    grad_norm: float
    loss_scale: float

    @property
    def skipped(self) -> bool:
        return not math.isfinite(self.grad_norm)


class _Part(nn.Module):
    """What DeepSpeed wraps. Its hooks need each piece of work to be one call of one module."""

    def __init__(self, model: Transformer, objective: Generation, replicas: int) -> None:
        super().__init__()
        self.model, self.objective, self.replicas = model, objective, replicas

    def forward(self, micro: MicroBatch, layers: range, x: Tensor | None) -> Tensor:
        out = self.objective(self.model, micro, layers, x)
        # DeepSpeed averages gradients over the replicas, whose losses are already parts of one mean.
        return out * self.replicas if layers.stop == self.model.spec.layers else out


class Engine:
    """Its weights are undefined until `set_weights`, or a load into `shards` followed by `restore`."""

    def __init__(self, config: Config, spec: ModelSpec, objective: Generation, grid: Grid, dtype: torch.dtype) -> None:
        layout, self._grid = grid.layout, grid
        settings = deepspeed_settings(config, spec, layout, dtype)
        try:
            DeepSpeedConfig(settings, grid)
        except (ValueError, TypeError, AssertionError) as error:
            raise UserError(f"DeepSpeed refuses parallel.deepspeed: {error}") from None

        stages = split_layers(spec, layout.pp, layout.chunks)
        layers = [layer for stage in stages[grid.stage :: layout.pp] for layer in stage]
        # zero.Init shards each layer as it is made, so the whole stage never exists on one rank.
        sharding = {"data_parallel_group": grid.dp, "mpu": grid, "config_dict_or_path": settings, "dtype": dtype}
        with deepspeed.zero.Init(**sharding) if layout.zero == 3 else nullcontext():
            self.model = Transformer(spec, layers, grid.tp, config.train.recompute)
        self._placements = placements(self.model)
        for name, parameter in self.model.named_parameters():
            internals.count_in_gradient_norm(parameter, self._is_original(name))

        self._adam = build_optimizer(self.model, config.train)
        part = _Part(self.model, objective, layout.dp)
        self._deepspeed = deepspeed.initialize(model=part, optimizer=self._adam, config=settings, mpu=grid)[0]
        internals.create_adam_state(self._deepspeed)
        if dtype == torch.float16:
            internals.keep_going_at_least_scale(self._deepspeed)

        self._pipeline = None
        if layout.pp > 1:
            if layout.zero == 3:
                internals.allow_stages_to_differ()
                internals.release_after_every_backward(self._deepspeed)
            edge = (config.train.micro_tokens, spec.hidden)
            self._pipeline = Pipeline(self._deepspeed, grid, stages, edge, dtype, round_size(config.train, layout))

    def train(self, step: Step, lr: float, dropout: Dropout) -> Update:
        """A non-finite gradient on any rank leaves the weights as they were on all."""
        losses = self._run(step, dropout)
        if self._pipeline and TIED in self._placements:
            internals.sum_tied_gradient(self._deepspeed, self.model.get_parameter(TIED), self._grid)
        for group in self._adam.param_groups:
            group["lr"] = lr
        scale = self._deepspeed.optimizer.loss_scale if self._deepspeed.fp16_enabled() else 1.0
        self._deepspeed.step()
        return Update(self._total(losses), internals.gradient_norm(self._deepspeed, scale), scale)

    @torch.no_grad()
    def evaluate(self, step: Step) -> float:
        """The step's mean loss."""
        return self._total(self._run(step, NO_DROPOUT))

    def _run(self, step: Step, dropout: Dropout) -> list[Tensor]:
        device = self._grid.device
        micros = [MicroBatch(batch.to(device), dropout.at(i), step.targets) for i, batch in step.batches.items()]
        if self._pipeline:
            return self._pipeline.run(micros)
        losses = []
        for micro in micros:
            loss = self._deepspeed(micro, range(self.model.spec.layers), None)
            if torch.is_grad_enabled():
                self._deepspeed.backward(loss)
            losses.append(loss.detach())
        return losses

    def _total(self, losses: Sequence[Tensor]) -> float:
        total = sum(losses, torch.zeros((), dtype=torch.float64, device=self._grid.device))
        dist.all_reduce(total)
        return total.item() / (self._grid.layout.dp * self._grid.layout.tp)

    def _is_original(self, name: str) -> bool:
        """False for a copy of what another rank of this replica holds too."""
        is_tied_copy = name == TIED and self._grid.stage > 0
        return (self._placements[name].split or self._grid.tp.rank == 0) and not is_tied_copy

    def shards(self, *, copies: bool) -> dict[tuple[str, str], Shard]:
        """Views of this rank's float32 weights and Adam moments, by parameter and kind.

        Without `copies`, the ranks' shards cover every tensor exactly once.
        """
        shards: dict[tuple[str, str], Shard] = {}
        for name, parameter in self.model.named_parameters():
            if copies or self._is_original(name):
                start, state = internals.master_state(parameter, self._grid)
                shards |= {(name, kind): Shard(self._placements[name], start, run) for kind, run in state.items()}
        return shards

    def set_weights(self, weights: Weights) -> None:
        for (name, kind), shard in self.shards(copies=True).items():
            if kind == "weight":
                shard.copy_from(weights(name))
        internals.refresh_working_weights(self._deepspeed)

    def counters(self) -> dict[str, Any]:
        """The state that is not in `shards`. It is the same on all ranks."""
        updates = int(next(iter(self._adam.state.values()))["step"])
        return {"updates": updates, "loss_scaler": internals.scaler_state(self._deepspeed)}

    def restore(self, counters: dict[str, Any]) -> None:
        for state in self._adam.state.values():
            state["step"].fill_(counters["updates"])
        internals.restore_scaler(self._deepspeed, counters["loss_scaler"])
        internals.refresh_working_weights(self._deepspeed)
