"""One rank's part of a model, with its optimiser, inside a DeepSpeed engine."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.runtime.config import DeepSpeedConfig
from torch import Tensor, nn

from megaplato.config import Config
from megaplato.data.batch import Batch
from megaplato.data.loader import Step
from megaplato.engine import internals
from megaplato.engine.apex import Apex
from megaplato.engine.optimizer import build_optimizer, count_of_updates, set_count_of_updates
from megaplato.engine.pipeline import Pipeline
from megaplato.engine.rounds import round_size
from megaplato.engine.settings import deepspeed_settings
from megaplato.errors import UserError
from megaplato.model.dropout import NO_DROPOUT, Dropout
from megaplato.model.flops import training_flops
from megaplato.model.spec import ModelSpec
from megaplato.model.stages import split_layers
from megaplato.model.transformer import Transformer
from megaplato.model.weights import Weights
from megaplato.objectives.objective import MicroBatch, Objective, Outcome
from megaplato.objectives.tally import Sums, Tally
from megaplato.parallel.grid import Grid
from megaplato.parallel.layers import Norm, placements
from megaplato.parallel.shards import Shard


class Update(NamedTuple):
    sums: Sums
    grad_norm: float
    loss_scale: float
    scale_can_fall: bool

    @property
    def skipped(self) -> bool:
        return not math.isfinite(self.grad_norm)


class _Part(nn.Module):
    """What DeepSpeed wraps. Its hooks need each piece of work to be one call of one module."""

    def __init__(self, model: Transformer, objective: Objective) -> None:
        super().__init__()
        self.model, self.objective = model, objective

    def forward(self, micro: MicroBatch, lap: int, layers: range, x: Tensor | None) -> Outcome:
        return self.objective(self.model, micro, lap, layers, x)


class Engine:
    """Its weights are undefined until `set_weights`, or a load into `shards` followed by `restore`."""

    def __init__(
        self, config: Config, spec: ModelSpec, objective: Objective, grid: Grid, dtype: torch.dtype, apex: Apex | None
    ) -> None:
        layout, self.grid, self.objective, self.dtype = grid.layout, grid, objective, dtype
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
        for layer in self.model.modules():
            if apex and isinstance(layer, Norm):
                layer.kernel = apex.layer_norm
        self._placements = placements(self.model)
        for name, parameter in self.model.named_parameters():
            internals.count_in_gradient_norm(parameter, self._is_original(name))

        self._adam = build_optimizer(self.model, config.train, apex)
        part = _Part(self.model, objective)
        self._deepspeed = deepspeed.initialize(model=part, optimizer=self._adam, config=settings, mpu=grid)[0]
        internals.create_adam_state(self._deepspeed)
        set_count_of_updates(self._adam, 0)
        if dtype == torch.float16:
            internals.keep_going_at_least_scale(self._deepspeed)

        if layout.zero == 3 and (layout.pp > 1 or spec.objective.laps > 1):
            internals.release_after_every_backward(self._deepspeed)
        self._pipeline = None
        if layout.pp > 1:
            internals.allow_stages_to_differ()
            rows, micros = config.train.micro_tokens, round_size(config, layout)
            self._pipeline = Pipeline(self._deepspeed, grid, spec, rows, micros, dtype)

    def train(self, step: Step, lr: float, dropout: Dropout) -> Update:
        """A non-finite gradient on any rank leaves the weights as they were on all."""
        tally = self._run(step, dropout)
        for name in self.model.tied if self._pipeline else ():
            internals.sum_tied_gradient(self._deepspeed, self.model.get_parameter(name), self.grid)
        for group in self._adam.param_groups:
            group["lr"] = lr
        scale = self._deepspeed.optimizer.loss_scale if self._deepspeed.fp16_enabled() else 1.0
        can_fall = internals.scale_can_fall(self._deepspeed)
        self._deepspeed.step()
        return Update(self._total(tally), internals.gradient_norm(self._deepspeed, scale), scale, can_fall)

    def flops(self, step: Step) -> float:
        """This rank's even share of its replica's."""
        whole = sum(training_flops(self.model.spec, batch) for batch in step.batches.values())
        return whole / (self.grid.layout.tp * self.grid.layout.pp)

    @torch.no_grad()
    def evaluate(self, step: Step) -> Sums:
        return self._total(self._run(step, NO_DROPOUT))

    def _run(self, step: Step, dropout: Dropout) -> Tally:
        device, batches = self.grid.device, step.batches.values()
        counts = torch.tensor([sum(len(b.targets.ids) for b in batches), sum(len(b.targets) for b in batches)])
        counts = counts.to(device, non_blocking=True)
        dist.all_reduce(counts, group=self.grid.dp)
        # DeepSpeed averages gradients over the replicas, whose losses are already parts of one mean.
        per_target, per_sample = self.grid.layout.dp / counts.clamp(min=1)
        tally = Tally(self.objective.sums, device)
        micros = [
            MicroBatch(batch.to(device), dropout.at(number), per_target, per_sample, tally)
            for number, batch in step.batches.items()
        ]
        self._pass(micros)
        return tally

    @torch.no_grad()
    def last_logits(self, batches: Sequence[Batch]) -> Tensor:
        """The whole vocabulary's, at each sample's last target. All ranks give the same batches."""
        device, sizes = self.grid.device, [len(batch.targets) for batch in batches]
        found = torch.zeros(sum(sizes), self.model.spec.vocab_size, device=device)

        def observe(rows: Tensor, ends: Tensor, logits: Tensor) -> None:
            rows[:, self.model.tokens.ids.start : self.model.tokens.ids.stop] = logits[ends - 1]

        one, tally = torch.ones((), device=device), Tally(self.objective.sums, device)
        micros = [
            MicroBatch(batch.to(device), NO_DROPOUT, one, one, tally, partial(observe, rows, batch.targets.offsets[1:]))
            for batch, rows in zip(batches, found.split(sizes), strict=True)
        ]
        self._pass(micros)
        dist.all_reduce(found)  # over the replicas too, so that no rounding can part their ways
        return found / self.grid.layout.dp

    def _pass(self, micros: Sequence[MicroBatch]) -> None:
        if self._pipeline:
            self._pipeline.run(micros)
            return
        for micro in micros:
            x, losses = None, []
            for lap in range(self.model.spec.objective.laps):
                x, loss = self._deepspeed(micro, lap, range(self.model.spec.layers), x)
                losses += [] if loss is None else [loss]
            if torch.is_grad_enabled():
                self._deepspeed.backward(sum(losses))

    def _total(self, tally: Tally) -> Sums:
        dist.all_reduce(tally.values)
        return dict(zip(tally.names, (tally.values / self.grid.layout.tp).tolist(), strict=True))

    def close(self) -> None:
        """Frees the memory, for a next stage in the same process."""
        self._deepspeed.destroy()

    def _is_original(self, name: str) -> bool:
        """False for a copy of what another rank of this replica holds too."""
        is_tied_copy = name in self.model.tied and self.grid.stage > 0
        return (self._placements[name].split or self.grid.tp.rank == 0) and not is_tied_copy

    def shards(self, *, copies: bool) -> dict[tuple[str, str], Shard]:
        """Views of this rank's float32 weights and Adam moments, by parameter and kind.

        Without `copies`, the ranks' shards cover every tensor exactly once.
        """
        shards: dict[tuple[str, str], Shard] = {}
        for name, parameter in self.model.named_parameters():
            if copies or self._is_original(name):
                start, state = internals.master_state(parameter, self.grid)
                shards |= {(name, kind): Shard(self._placements[name], start, run) for kind, run in state.items()}
        return shards

    def set_weights(self, weights: Weights) -> None:
        for (name, kind), shard in self.shards(copies=True).items():
            if kind == "weight":
                shard.copy_from(weights(name))
        internals.refresh_working_weights(self._deepspeed)

    def counters(self) -> dict[str, Any]:
        """The state that is not in `shards`. It is the same on all ranks."""
        return {"updates": count_of_updates(self._adam), "loss_scaler": internals.scaler_state(self._deepspeed)}

    def restore(self, counters: dict[str, Any]) -> None:
        set_count_of_updates(self._adam, counters["updates"])
        internals.restore_scaler(self._deepspeed, counters["loss_scaler"])
        internals.refresh_working_weights(self._deepspeed)
