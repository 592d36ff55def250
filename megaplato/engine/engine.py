"""One rank's part of a model, with its optimiser, inside a DeepSpeed engine.

Three things cut a model up. The pipeline gives this rank some layers; tensor parallelism gives it a box of each matrix
in them; and ZeRO shards that box's float32 weights and Adam's moments over the data-parallel replicas. A step is:

1. count the whole step's targets and samples, over all replicas;
2. run forward and backward for each micro-batch, with its loss divided by those counts;
3. add up the gradients of tied weights at the two ends of a pipeline;
4. let DeepSpeed clip the gradient and update the weights.

Of the objective it uses the network, the number of passes, the width of z, `run_stage`, the tally and the FLOPs.
"""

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
from megaplato.model.stages import layers_of_rank
from megaplato.model.transformer import Transformer
from megaplato.model.weights import Weights
from megaplato.objectives.objective import MicroBatch, Objective, Outcome
from megaplato.objectives.tally import Sums, Tally
from megaplato.parallel.grid import Grid
from megaplato.parallel.layers import Norm, placements
from megaplato.parallel.shards import Shard


class Update(NamedTuple):
    """What a training step reports. It is the same on all ranks."""

    sums: Sums  # the objective's tally, over the whole step
    grad_norm: float  # before clipping
    loss_scale: float
    scale_can_fall: bool  # whether fp16 can still answer an overflow with a lower scale

    @property
    def skipped(self) -> bool:
        return not math.isfinite(self.grad_norm)


class _Part(nn.Module):
    """What DeepSpeed wraps. Its hooks need each piece of work to be one call of one module."""

    def __init__(self, model: Transformer, objective: Objective) -> None:
        super().__init__()
        self.model = model
        self.objective = objective

    def forward(self, micro: MicroBatch, pass_number: int, layers: range, x: Tensor | None) -> Outcome:
        return self.objective.run_stage(self.model, micro, pass_number, layers, x)


class Engine:
    """Its weights are undefined until `set_weights`, or a load into `shards` followed by `restore`."""

    def __init__(self, config: Config, objective: Objective, grid: Grid, dtype: torch.dtype, apex: Apex | None) -> None:
        self.grid = grid
        self.objective = objective
        self.dtype = dtype
        spec, layout = objective.spec, grid.layout
        settings = deepspeed_settings(config, spec, layout, dtype)
        try:
            DeepSpeedConfig(settings, grid)
        except (ValueError, TypeError, AssertionError) as error:
            raise UserError(f"DeepSpeed refuses parallel.deepspeed: {error}") from None

        layers = layers_of_rank(spec, layout.pp, layout.chunks, grid.stage)
        # zero.Init shards each layer as it is made, so the whole stage never exists on one rank.
        sharding = {"data_parallel_group": grid.dp, "mpu": grid, "config_dict_or_path": settings, "dtype": dtype}
        with deepspeed.zero.Init(**sharding) if layout.zero == 3 else nullcontext():
            self.model = objective.network(layers, grid.tp, config.train.recompute)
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

        if layout.zero == 3 and (layout.pp > 1 or objective.passes > 1):
            internals.release_after_every_backward(self._deepspeed)
        self._pipeline = None
        if layout.pp > 1:
            internals.allow_stages_to_differ()
            self._pipeline = Pipeline(
                self._deepspeed, grid, objective, config.train.micro_tokens, round_size(config, layout), dtype
            )

    def train(self, step: Step, lr: float, dropout: Dropout) -> Update:
        """Takes one optimiser step. A non-finite gradient on any rank leaves the weights as they were on all."""
        tally = self._run(step, dropout)
        if self._pipeline:
            for name in self.model.tied:
                internals.sum_tied_gradient(self._deepspeed, self.model.get_parameter(name), self.grid)
        for group in self._adam.param_groups:
            group["lr"] = lr
        scale = self._deepspeed.optimizer.loss_scale if self._deepspeed.fp16_enabled() else 1.0
        can_fall = internals.scale_can_fall(self._deepspeed)
        self._deepspeed.step()
        return Update(self._total(tally), internals.gradient_norm(self._deepspeed, scale), scale, can_fall)

    def flops(self, step: Step) -> float:
        """This rank's even share of the arithmetic in its replica's micro-batches."""
        whole = sum(self.objective.training_flops(batch) for batch in step.batches.values())
        return whole / (self.grid.layout.tp * self.grid.layout.pp)

    @torch.no_grad()
    def evaluate(self, step: Step) -> Sums:
        """The tally of a step with no dropout and no update."""
        return self._total(self._run(step, NO_DROPOUT))

    def _run(self, step: Step, dropout: Dropout) -> Tally:
        device = self.grid.device
        targets = sum(len(batch.targets.ids) for batch in step.batches.values())
        samples = sum(len(batch.targets) for batch in step.batches.values())
        counts = torch.tensor([targets, samples]).to(device, non_blocking=True)
        dist.all_reduce(counts, group=self.grid.dp)
        # DeepSpeed averages gradients over the replicas, whose losses are already parts of one mean.
        per_target, per_sample = self.grid.layout.dp / counts.clamp(min=1)
        tally = Tally(self.objective.sums, device)
        micros = [
            MicroBatch(batch.to(device), dropout.at(number), per_target, per_sample, tally)
            for number, batch in step.batches.items()
        ]
        self._run_micro_batches(micros)
        return tally

    @torch.no_grad()
    def last_logits(self, batches: Sequence[Batch]) -> Tensor:
        """The logits of each sample's last target, [samples, vocabulary]. All ranks give the same batches."""
        device = self.grid.device
        sizes = [len(batch.targets) for batch in batches]
        found = torch.zeros(sum(sizes), self.model.spec.vocab_size, device=device)

        def observe(rows: Tensor, ends: Tensor, logits: Tensor) -> None:
            rows[:, self.model.tokens.ids.start : self.model.tokens.ids.stop] = logits[ends - 1]

        one = torch.ones((), device=device)
        tally = Tally(self.objective.sums, device)
        micros = [
            MicroBatch(batch.to(device), NO_DROPOUT, one, one, tally, partial(observe, rows, batch.targets.offsets[1:]))
            for batch, rows in zip(batches, found.split(sizes), strict=True)
        ]
        self._run_micro_batches(micros)
        dist.all_reduce(found)  # over the replicas too, so that no rounding can part their ways
        return found / self.grid.layout.dp

    def _run_micro_batches(self, micros: Sequence[MicroBatch]) -> None:
        if self._pipeline:
            self._pipeline.run(micros)
            return
        for micro in micros:
            carried = None
            losses = []
            for number in range(self.objective.passes):
                carried, loss = self._deepspeed(micro, number, range(self.model.spec.layers), carried)
                if loss is not None:
                    losses.append(loss)
            if torch.is_grad_enabled():
                self._deepspeed.backward(sum(losses))

    def _total(self, tally: Tally) -> Sums:
        """Sums over all ranks. The ranks of a tensor group have each counted the same."""
        dist.all_reduce(tally.values)
        return dict(zip(tally.names, (tally.values / self.grid.layout.tp).tolist(), strict=True))

    def close(self) -> None:
        """Frees the memory, for another phase in the same process."""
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
        """Copies this rank's part out of each whole tensor in turn."""
        for (name, kind), shard in self.shards(copies=True).items():
            if kind == "weight":
                shard.copy_from(weights(name))
        internals.refresh_working_weights(self._deepspeed)

    def counters(self) -> dict[str, Any]:
        """The state that is not in `shards`. It is the same on all ranks."""
        return {"updates": count_of_updates(self._adam), "loss_scaler": internals.scaler_state(self._deepspeed)}

    def restore(self, counters: dict[str, Any]) -> None:
        """Completes a resume, once `shards` have been loaded."""
        set_count_of_updates(self._adam, counters["updates"])
        internals.restore_scaler(self._deepspeed, counters["loss_scaler"])
        internals.refresh_working_weights(self._deepspeed)
