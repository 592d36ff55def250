"""One rank's part of a model, with its optimiser, inside a DeepSpeed engine.

A model is split in three ways. The pipeline gives this rank some layers; tensor parallelism gives it a slice of each
matrix in them; and ZeRO shards that slice's float32 weights and Adam's moments over some or all of the replicas. A step
is:

1. count the whole step's targets and samples, over all replicas;
2. run forward and backward for each micro-batch, with its loss divided by those counts (gathering.py);
3. add up the gradients of the ranks that hold the same shard (gradients.py);
4. unless the caller asks to skip the step, let DeepSpeed clip the gradient and update the weights.

From the objective it uses the network, its passes, the width of z, `counts`, `run_stage`, the metric sums and FLOPs.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import compress, repeat
from typing import Any, NamedTuple

import deepspeed
import torch
from deepspeed.runtime.config import DeepSpeedConfig
from torch import Tensor, nn

from megaplato.config import Config
from megaplato.data.batch import Batch
from megaplato.data.loader import Step
from megaplato.engine import internals
from megaplato.engine.apex import Apex
from megaplato.engine.gathering import Gathering, PerLayerGathering, PerStepGathering
from megaplato.engine.gradients import GradientReducer, global_norm
from megaplato.engine.optimizer import (
    ParameterKind,
    build_optimizer,
    copy_weights,
    parameter_groups,
    set_step_count,
    shared_adam_kernel,
    step_count,
    update_on_cpu,
)
from megaplato.engine.pipeline import Pipeline
from megaplato.engine.rounds import round_size
from megaplato.engine.settings import deepspeed_settings
from megaplato.engine.timing import ForwardTimer
from megaplato.errors import UserError
from megaplato.model.backbone import Backbone
from megaplato.model.dropout import NO_DROPOUT, Dropout
from megaplato.model.stages import layers_of_rank
from megaplato.model.weights import Weights
from megaplato.objectives.metric_sums import MetricSums, Sums
from megaplato.objectives.objective import MicroBatch, Objective, PassOutput
from megaplato.objectives.prediction import reply_log_probabilities
from megaplato.parallel.grid import Grid, sum_over
from megaplato.parallel.layers import LayerNorm
from megaplato.parallel.shards import Shard, shards_of_run


class StepResult(NamedTuple):
    """Holds the results of a training step. All except `forward_time` are the same on all ranks."""

    sums: Sums  # the objective's metric sums, over the whole step
    grad_norm: float  # before clipping
    loss_scale: float
    scale_can_fall: bool  # whether fp16 can still answer an overflow with a lower scale
    skipped: bool  # because the gradient is not finite, or the caller's SkipCondition held
    forward_time: float  # seconds for each output element, as timing.py measures them. In a job of one rank it is 0


# Takes a step's metric sums and its finite gradient norm, and returns whether to skip the update.
SkipCondition = Callable[[Sums, float], bool]


class ShardKey(NamedTuple):
    """Identifies a shard of the float32 state. All ranks that have the same key must hold the same values."""

    kind: ParameterKind
    state: str  # "weight", or one of Adam's moments
    stage: int | None  # None if both ends of the pipeline hold it
    tensor_rank: int | None  # None if all of a tensor group do
    shard_rank: int


class _StageModule(nn.Module):
    """Gives DeepSpeed one module to wrap, since its hooks need each piece of work to be one call of one module."""

    def __init__(self, model: Backbone, objective: Objective) -> None:
        super().__init__()
        self.model = model
        self.objective = objective

    def forward(self, micro: MicroBatch, passes: range, layers: range, x: Tensor | None) -> PassOutput:
        total = None
        for number in passes:
            x, loss = self.objective.run_stage(self.model, micro, number, layers, x)
            if loss is not None:
                total = loss if total is None else total + loss
        return PassOutput(x, total)


class _ShardedParameter(nn.Module):
    """Holds one new parameter, since zero.Init shards only the parameters of modules that are built under it."""

    def __init__(self, shape: torch.Size) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(shape))


class Engine:
    """Trains and evaluates this rank's part of a model.

    The trained weights are undefined until `set_weights`, or a load into `shards` followed by `restore`. Under LoRA
    they are the adapters, which are small and so always stay gathered, and `layout.held` applies to the base. `frozen`
    provides the tensors that a wrapped model does not train.
    """

    def __init__(
        self,
        config: Config,
        objective: Objective,
        grid: Grid,
        dtype: torch.dtype,
        apex: Apex | None,
        frozen: Weights | None = None,
    ) -> None:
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
        with torch.device("meta"):
            self.model = objective.network(layers, grid.tp)
        # zero.Init shards each parameter as it is made, so the whole stage never exists on one rank.
        with deepspeed.zero.Init(data_parallel_group=grid.shard, mpu=grid, config_dict_or_path=settings, dtype=dtype):
            self.model.allocate(lambda _, empty: _ShardedParameter(empty.shape).weight)
        if frozen:
            self.model.load_frozen(frozen, dtype, None if layout.held else grid.shard)
        for index in layers:
            internals.gather_as_one(self.model.block(index))
        self.model.recompute(layers[: layout.recomputed])
        for layer in self.model.modules():
            if apex and isinstance(layer, LayerNorm):
                layer.kernel = apex.layer_norm

        self._adam = build_optimizer(self.model, config.train, apex)
        self._groups = parameter_groups(self.model)
        part = _StageModule(self.model, objective)
        try:
            self._deepspeed = deepspeed.initialize(model=part, optimizer=self._adam, config=settings, mpu=grid)[0]
        except AssertionError as error:  # which is how it refuses settings that do not go together
            if not config.parallel.deepspeed:
                raise
            raise UserError(f"DeepSpeed refuses parallel.deepspeed: {error}") from None
        internals.create_adam_state(self._deepspeed)
        set_step_count(self._adam, 0)
        internals.wait_on_the_device_only(self._deepspeed)
        self._should_skip: Callable[[float], bool] | None = None  # this step's SkipCondition, given its sums
        self._skipped_norm: float | None = None
        internals.skip_steps_quietly()
        internals.step_in_place(self._deepspeed, self._norm_unless_skipped)
        if grid.device.type == "cpu" and not apex:
            internals.update_with(self._deepspeed, partial(update_on_cpu, self._adam, shared_adam_kernel(dtype)))
        if dtype == torch.float16:
            internals.keep_going_at_min_scale(self._deepspeed)

        self._gradients = GradientReducer(self._deepspeed, grid)
        self._gathering: Gathering
        if layout.held or spec.lora.rank:
            self._gathering = PerStepGathering(self._deepspeed, grid, self._gradients)
        else:
            self._gathering = PerLayerGathering(self._deepspeed, grid, self._gradients, objective.passes)
        self._first_counters = self.counters()
        timed = [index for index in layers if spec.wrapped or index < spec.layers - 1]
        self._timer = ForwardTimer(
            map(self.model.block, timed if layout.tp * layout.pp * layout.dp > 1 else []), grid.stopwatch
        )
        self._pipeline = None
        if layout.pp > 1:
            internals.allow_stages_to_differ()
            self._pipeline = Pipeline(self._gathering, grid, objective, round_size(config, layout), dtype)

    def train(self, step: Step, lr: float, dropout: Dropout, should_skip: SkipCondition | None = None) -> StepResult:
        """Takes one optimiser step. A non-finite gradient on any rank leaves the weights as they were on all."""
        self._timer.begin_step()
        metric_sums = self._run(step, dropout)
        self._gathering.reduce()
        self._gradients.finish([self.model.get_parameter(name) for name in self.model.tied if self._pipeline])
        # Each rank of a tensor group has computed these for itself, and on GPUs their rounding may differ.
        for kind, run in zip(self._groups, internals.gradient_runs(self._deepspeed), strict=True):
            if not kind.split:
                self.grid.tp.broadcast_from_first(run)
        sums = self._total(metric_sums)

        for group in self._adam.param_groups:
            group["lr"] = lr
        scale = self._deepspeed.optimizer.loss_scale if self._deepspeed.fp16_enabled() else 1.0
        can_fall, scaler = internals.scale_can_fall(self._deepspeed), internals.scaler_state(self._deepspeed)
        self._should_skip, self._skipped_norm = should_skip and partial(should_skip, sums), None
        self._deepspeed.step()
        self._gathering.gather()
        norm = internals.gradient_norm(self._deepspeed, scale)
        is_skipped = not math.isfinite(norm)
        if self._skipped_norm is not None:  # DeepSpeed has taken it for an overflow
            internals.restore_scaler(self._deepspeed, scaler)
            norm = self._skipped_norm
        return StepResult(sums, norm, scale, can_fall, is_skipped, self._timer.end_step())

    def _norm_unless_skipped(self, runs: Sequence[Tensor]) -> Tensor:
        """Returns the scaled gradient norm, or infinity if the step's SkipCondition holds.

        DeepSpeed asks for the norm just before it updates, and skips the update if that is not finite.
        """
        scaled = global_norm(list(compress(runs, map(self._is_first_holder, self._groups))), self.grid)
        if self._should_skip:
            norm = float(scaled) / self._deepspeed.optimizer.loss_scale
            if math.isfinite(norm) and self._should_skip(norm):
                self._skipped_norm = norm
                return scaled.fill_(math.inf)
        return scaled

    def flops(self, step: Step) -> float:
        """Returns this rank's even share of the FLOPs of its replica's micro-batches."""
        whole = sum(self.objective.training_flops(batch) for batch in step.batches.values())
        return whole / (self.grid.layout.tp * self.grid.layout.pp)

    @torch.no_grad()
    def evaluate(self, step: Step) -> Sums:
        """Returns the metric sums of a step, with no dropout and no update."""
        return self._total(self._run(step, NO_DROPOUT))

    def _run(self, step: Step, dropout: Dropout) -> MetricSums:
        device = self.grid.device
        previewed = self._total(self._forward_only(step.previews.values(), repeat(None))) if step.previews else {}
        counts = torch.tensor([*map(self.objective.counts, step.batches.values())]).sum(0)
        per_target, per_sample = 1 / sum_over(self.grid.dp, counts.to(device, non_blocking=True)).clamp(min=1)
        metric_sums = MetricSums(self.objective.sums, device)
        micros = [
            MicroBatch(batch.to(device), dropout.at(number), per_target, per_sample, metric_sums, previewed)
            for number, batch in step.batches.items()
        ]
        self._run_micro_batches(micros)
        return metric_sums

    @torch.no_grad()
    def _forward_only(
        self, batches: Iterable[Batch], observers: Iterable[Callable[[Batch, Tensor], None] | None]
    ) -> MetricSums:
        """Runs only the forward pass of batches that have no loss. Each observer gets its batch's hidden states."""
        device = self.grid.device
        one, metric_sums = torch.ones((), device=device), MetricSums(self.objective.sums, device)
        micros = [
            MicroBatch(batch.to(device), NO_DROPOUT, one, one, metric_sums, observe=observe)
            for batch, observe in zip(batches, observers, strict=False)
        ]
        self._run_micro_batches(micros)
        return metric_sums

    def reply_log_probabilities(self, batches: dict[int, Batch]) -> dict[int, Tensor]:
        """Returns the log-probability of each reply in this rank's batches, by batch number.

        Under a pipeline, only the last stage returns any.
        """
        found = {}

        def observe(number: int, batch: Batch, hidden_states: Tensor) -> None:
            found[number] = reply_log_probabilities(self.model, batch, hidden_states, self.objective.backends.bow)

        self._forward_only(batches.values(), (partial(observe, number) for number in batches))
        return {number: scores.cpu() for number, scores in found.items()}

    def last_logits(self, batches: Sequence[Batch]) -> Tensor:
        """Returns the logits of each sample's last target, [samples, vocabulary]. All ranks pass the same batches."""
        sizes = [len(batch.targets) for batch in batches]
        found = torch.zeros(sum(sizes), self.model.spec.vocab_size, device=self.grid.device)

        def observe(logits: Tensor, batch: Batch, hidden_states: Tensor) -> None:
            ids = self.grid.tp.part(self.model.spec.vocab_size)
            last = batch.passes[-1].predictors[batch.targets.offsets[1:] - 1]
            logits[:, ids.start : ids.stop] = self.model.logits(hidden_states.index_select(0, last))

        self._forward_only(batches, (partial(observe, logits) for logits in found.split(sizes)))
        # The mean is over the replicas too, so that differences in rounding cannot make them decode different tokens.
        return sum_over(None, found) / self.grid.layout.dp

    def _run_micro_batches(self, micros: Sequence[MicroBatch]) -> None:
        if self._pipeline:
            self._pipeline.run(micros)
            return
        for micro in micros:
            _, loss = self._gathering.forward(micro, range(self.objective.passes), range(self.model.spec.layers), None)
            if loss is not None and torch.is_grad_enabled():
                self._gathering.backward(loss, is_last=micro is micros[-1])

    def _total(self, metric_sums: MetricSums) -> Sums:
        """Adds up the metric sums of all ranks. A tensor group counts once, since its ranks have the same values."""
        sum_over(None, metric_sums.values)
        return dict(zip(metric_sums.names, (metric_sums.values / self.grid.layout.tp).tolist(), strict=True))

    def close(self) -> None:
        """Frees the memory, for another phase in the same process."""
        self._gathering.close()
        self._timer.close()
        self._deepspeed.destroy()

    def _is_first_holder(self, kind: ParameterKind) -> bool:
        """Returns whether this rank is the first of its replica to hold such parameters, so that they count once."""
        return (kind.split or self.grid.tp.rank == 0) and not (kind.tied and self.grid.stage > 0)

    def shards(self, *, with_replicas: bool) -> dict[tuple[str, str], Shard]:
        """Returns views of this rank's float32 weights and Adam moments, by tensor name and kind of state.

        Without `with_replicas`, the ranks' shards cover every tensor exactly once. Only one of the ranks that hold the
        same shard then returns it. Those ranks are spread over the nodes, which so share the work of saving.
        """
        grid = self.grid
        saving_replica = (grid.shard.rank() * grid.layout.tp + grid.tp.rank) % grid.layout.replicate
        if not with_replicas and grid.replicate.rank() != saving_replica:
            return {}
        tensors = self.model.placements()
        shards = {}
        for kind, parameters in self._groups.items():
            for parameter in parameters if with_replicas or self._is_first_holder(kind) else []:
                for state, run in internals.master_state(self.model.get_parameter(parameter)).items():
                    for name, shard in shards_of_run(run, grid.shard.rank() * len(run), tensors[parameter]):
                        shards[name, state] = shard
        return shards

    def checksums(self) -> dict[ShardKey, int]:
        """Returns a checksum of each shard that another rank holds too. Any one flipped bit changes it."""
        grid = self.grid
        sums: dict[ShardKey, Tensor] = {}
        for kind, names in self._groups.items():
            if grid.layout.replicate > 1 or kind.tied or (grid.tp.size > 1 and not kind.split):
                place = None if kind.tied else grid.stage, grid.tp.rank if kind.split else None, grid.shard.rank()
                for name in names:
                    for state, run in internals.master_state(self.model.get_parameter(name)).items():
                        key = ShardKey(kind, state, *place)
                        sums[key] = run.view(torch.int32).sum(dtype=torch.int32) + sums.get(key, 0)
        return {key: int(total) for key, total in sums.items()}

    def set_weights(self, weights: Weights) -> None:
        """Loads these weights, one whole tensor at a time, into this rank's shards, and resets the optimiser."""
        for (name, kind), shard in self.shards(with_replicas=True).items():
            if kind == "weight":
                shard.copy_from(weights(name))
            else:
                shard.values.zero_()
        self.restore(self._first_counters)

    def counters(self) -> dict[str, Any]:
        """Returns the state that is not in `shards`: Adam's step count and the loss scaler. All ranks have the same."""
        return {"updates": step_count(self._adam), "loss_scaler": internals.scaler_state(self._deepspeed)}

    def restore(self, counters: dict[str, Any]) -> None:
        """Completes a resume, once `shards` have been loaded."""
        set_step_count(self._adam, counters["updates"])
        internals.restore_scaler(self._deepspeed, counters["loss_scaler"])
        internals.refresh_working_weights(self._deepspeed, copy_weights)
        self._gathering.gather()
