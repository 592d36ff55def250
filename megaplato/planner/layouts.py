"""Lists the parallel layouts that a job can have, and chooses the best."""

import logging
import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import dataclass, replace
from itertools import chain, product
from typing import TYPE_CHECKING, NamedTuple

import torch

from megaplato.config import GB, Config, ParallelConfig
from megaplato.engine.rounds import max_sample_tokens, tokens_per_step
from megaplato.engine.settings import max_live_parameters
from megaplato.errors import UserError
from megaplato.host import host_memory
from megaplato.model.spec import ModelSpec
from megaplato.parallel.grid import ParallelLayout
from megaplato.planner.gpus import GPUS, known_gpu
from megaplato.planner.memory import MemoryEstimate, estimate_memory
from megaplato.planner.methods import keys_of, lighter_specs
from megaplato.planner.speed import Cluster, SpeedEstimate, estimate_speed
from megaplato.planner.workload import Workload

if TYPE_CHECKING:  # `megaplato plan` does not import DeepSpeed
    from megaplato.engine.job import Job

log = logging.getLogger(__name__)

USABLE = 0.9  # of a rank's memory. The rest is headroom, for fragmentation and for the estimate's error
_REFUSAL_FACTOR = 1.25  # a run is refused only if its lowest estimate exceeds all the memory by this factor
_AS_FAST = 1.01  # a larger micro-batch must gain more than this to be worth its memory
# The micro-batch sizes to try. On a CPU, a micro-batch's passes over the weights take as long as about 70 tokens do.
_MICRO_TOKENS = {"cuda": [2**power for power in range(9, 17)], "cpu": [512, 1024, 2048]}
_MOST_NODES = 512
_LEAST_CONVERSATION = 512  # tokens. No shorter limit is advised
_SHARED_PREFIX_MULTIPLE = 16  # if it fits, a micro-batch is this many times as long as its samples' shared prefix
_LONG_SHARED_PREFIX = 64  # tokens. For a shorter shared prefix, the usual sizes are large enough


class LayoutEstimate(NamedTuple):
    """A parallel layout, with its estimated memory and speed."""

    layout: ParallelLayout
    memory: MemoryEstimate
    speed: SpeedEstimate
    fits: bool  # with headroom


@dataclass(frozen=True)
class Planner:
    """Searches the parallel layouts of one workload on a given number of ranks."""

    work: Workload
    cluster: Cluster
    ranks: int
    memory: float  # of a rank, in bytes

    def candidates(self, wanted: ParallelConfig) -> list[LayoutEstimate]:
        """Returns the best layout for each tp, pp and shard that `wanted` allows, best first."""
        return self.ranked([self._best_variant(grid) for grid in self._grids(wanted)])

    def ranked(self, found: Sequence[LayoutEstimate]) -> list[LayoutEstimate]:
        """Sorts the layouts: first those that fit, by speed, and then the others, by memory."""
        cost = self._cost_on_cpus if self.work.device == "cpu" else lambda each: each.speed.step_seconds
        too_large = sorted((each for each in found if not each.fits), key=lambda each: each.memory.total)
        return sorted((each for each in found if each.fits), key=cost) + too_large

    def _best_variant(self, grid: ParallelLayout) -> LayoutEstimate:
        """Returns the best layout on this grid.

        Among those that are about as fast as the fastest, it prefers fewer checkpointed layers, and then less memory.
        """
        variants = self.ranked([*map(self._estimate, self._variants(grid))])
        if self.work.device == "cpu" or not variants[0].fits:
            return variants[0]
        as_fast = [
            each
            for each in variants
            if each.fits and each.speed.step_seconds <= _AS_FAST * variants[0].speed.step_seconds
        ]
        return min(as_fast, key=lambda each: (each.layout.recomputed, each.memory.total))

    def _cost_on_cpus(self, each: LayoutEstimate) -> tuple[float, ...]:
        """Returns a layout's sort key on CPUs, for which there is no performance model.

        It prefers the least tensor and pipeline parallelism, then sharding within one node, and then the least
        activation checkpointing.
        """
        layout = each.layout
        ranks = layout.shard * layout.tp
        nodes = ranks / self.cluster.per_node if self.cluster.spans_nodes(ranks) else 0
        splits = layout.tp * layout.pp, layout.tp
        return *splits, nodes, -layout.shard, layout.recomputed, not layout.held, -layout.micro_tokens

    def _grids(self, wanted: ParallelConfig) -> Iterator[ParallelLayout]:
        """Yields each division of the ranks into tp, pp, dp and shard. `_variants` fills in the other fields."""
        spec = self.work.spec
        for tp, pp in product(_divisors(self.cluster.per_node), _divisors(self.ranks)):
            if wanted.tp not in (None, tp) or wanted.pp not in (None, pp):
                continue
            if spec.wrapped and tp * pp > 1:
                continue
            chunks = wanted.chunks if pp > 1 else 1
            if not _can_split(spec, tp, pp, wanted.chunks) or self.ranks % (tp * pp):
                continue
            dp = self.ranks // (tp * pp)
            for shard in _divisors(dp):
                if wanted.shard not in (None, shard):
                    continue
                # Ranks that run a tree path by path make different numbers of passes, so cannot all-gather in step.
                held = wanted.zero == 1 or shard == 1 or not self.work.takes_trees
                grid = ParallelLayout(
                    tp=tp, pp=pp, dp=dp, shard=shard, zero=wanted.zero, chunks=chunks,
                    held=held, micro_tokens=0, recomputed=0,
                )  # fmt: skip
                if shard > 1 or dp == 1 or wanted.shard or self._may_keep_gathered(grid):
                    yield grid

    def _may_keep_gathered(self, layout: ParallelLayout) -> bool:
        """Returns whether ZeRO's limit on live parameters lets the weights stay gathered for a whole step."""
        limit = max_live_parameters(self.work.config)
        return layout.zero == 1 or all(part.parameters <= limit for part in self.work.partitions(layout))

    def _variants(self, grid: ParallelLayout) -> list[ParallelLayout]:
        """Returns a layout for each micro-batch size to try, each with the fewest checkpointed layers that fit.

        A pipeline keeps its weights gathered for the whole step if they fit.
        """
        sized = [replace(grid, micro_tokens=size) for size in self._micro_batch_sizes(grid)]
        if self.work.config.train.micro_tokens is None and _needs_large_micro_batches(self.work.config):
            least = self._largest_for_sharing(grid)
            sized = [least, *(each for each in sized if each.micro_tokens > least.micro_tokens)]
        if grid.pp > 1 and not grid.held and self._may_keep_gathered(grid):
            held = [self._with_least_checkpointing(replace(layout, held=True)) for layout in sized]
            if any(map(self._fits, held)):
                return held
        return [*map(self._with_least_checkpointing, sized)]

    def _micro_batch_sizes(self, grid: ParallelLayout) -> list[int]:
        """Returns the sizes to try. Each divides a replica's step evenly, with some slack, as samples cannot be cut."""
        config = self.work.config
        if config.train.micro_tokens is not None:
            return [max(config.train.micro_tokens, max_sample_tokens(config) if grid.pp > 1 else 0)]
        share = tokens_per_step(config) / grid.dp / grid.pp  # a pipeline takes a multiple of pp micro-batches
        sizes: Sequence[float] = _MICRO_TOKENS[self.work.device]
        # In a chat template, steps differ in their input tokens. Only a pipeline pays for unused capacity.
        if not (config.step_shape and self.work.device == "cpu" and grid.pp == 1):
            sizes = [share / math.ceil(share / size) * (1 + 1 / 32) for size in sizes]
        return sorted({64 * math.ceil(max(size, max_sample_tokens(config)) / 64) for size in sizes})

    def _largest_for_sharing(self, grid: ParallelLayout) -> ParallelLayout:
        """Returns the layout with the largest useful micro-batch that fits, for samples with a long shared prefix.

        Each micro-batch processes that prefix again, which costs more than activation checkpointing does.
        """
        config = self.work.config
        assert config.step_shape
        wanted = min(
            _SHARED_PREFIX_MULTIPLE * config.step_shape.shared, 2 * tokens_per_step(config) // grid.dp // grid.pp
        )
        least = 64 * math.ceil(max_sample_tokens(config) / 64)
        sized = [replace(grid, micro_tokens=size) for size in range(least, max(least, wanted) + 1, 64)]
        fitting = bisect_left(sized, True, lo=1, key=lambda each: not self._fits(self._with_least_checkpointing(each)))
        return sized[fitting - 1]

    def _with_least_checkpointing(self, layout: ParallelLayout) -> ParallelLayout:
        """Returns the layout with the fewest checkpointed layers that fit, unless the config or model sets them."""
        layers = max(part.layers for part in self.work.partitions(layout))
        asked = self.work.must_recompute(layout) or self.work.config.train.recompute
        if asked is not None:
            return replace(layout, recomputed=layers if asked else 0)
        if self._fits(layout):
            return layout
        least = bisect_left(range(layers), True, lo=1, key=lambda count: self._fits(replace(layout, recomputed=count)))
        return replace(layout, recomputed=least)

    def _fits(self, layout: ParallelLayout) -> bool:
        return estimate_memory(self.work, layout).total <= USABLE * self.memory

    def _estimate(self, layout: ParallelLayout) -> LayoutEstimate:
        speed = estimate_speed(self.work, layout, self.cluster)
        return LayoutEstimate(layout, estimate_memory(self.work, layout), speed, self._fits(layout))

    def configured(self) -> LayoutEstimate:
        """Returns the layout that the config gives, with the best values for whatever it leaves to the planner."""
        wanted = self.work.config.parallel
        tp, pp, per_node = wanted.tp or 1, wanted.pp or 1, self.cluster.per_node
        _check_unsplit(self.work.spec, wanted)
        if self.ranks % (tp * pp):
            raise UserError(
                f"parallel.tp={tp} x parallel.pp={pp} needs a multiple of {tp * pp} ranks, and this job has "
                f"{self.ranks}. Start it with `deepspeed --num_gpus {tp * pp} launchers/pretrain.py ...`, on CPUs too."
            )
        if per_node % tp:
            raise UserError(
                f"parallel.tp={tp} must divide the {per_node} consecutive rank(s) of a node, to stay inside one."
            )
        if found := self.candidates(wanted):
            return found[0]
        spec = self.work.spec
        if not _can_split(spec, tp, pp, wanted.chunks):
            raise UserError(
                f"parallel.tp must divide the model's {spec.kv_heads} key heads and its feed-forward width of "
                f"{spec.ffn}, and parallel.pp x parallel.chunks cannot exceed its {spec.layers} layers. Lower them."
            )
        raise UserError(
            f"parallel.shard={wanted.shard} must divide the job's {self.ranks // (tp * pp)} replica(s). Set it to a "
            "number that does, or to null."
        )

    def enough_ranks(self, wanted: ParallelConfig, per_node: int) -> int | None:
        """Returns the fewest ranks on which some layout fits, or None. It tries up to one node, and then 2, 4, 8..."""
        nodes = (2**power for power in range(1, _MOST_NODES.bit_length()))
        for ranks in *range(1, per_node + 1), *(count * per_node for count in nodes):
            cluster = replace(self.cluster, per_node=min(ranks, per_node))
            if any(each.fits for each in replace(self, ranks=ranks, cluster=cluster).candidates(wanted)):
                return ranks
        return None

    def may_fit(self, candidate: LayoutEstimate) -> bool:
        return candidate.memory.total <= _REFUSAL_FACTOR * self.memory

    def ways_to_save_memory(self, wanted: ParallelConfig) -> list[str]:
        """Returns the overrides that make the run fit, if any do. It tries smaller activations, and then LoRA too."""
        config = copy(self.work.config)
        keys = [f"train.{key}=null" for key in ("recompute", "micro_tokens") if getattr(config.train, key) is not None]
        config.train = replace(config.train, recompute=None, micro_tokens=None)
        for spec in chain([self.work.spec], lighter_specs(self.work.spec) if config.init.path else ()):
            work = replace(self.work, config=config, spec=spec)
            if any(each.fits for each in replace(self, work=work).candidates(wanted)):
                return keys if spec is self.work.spec else [keys_of(spec.lora), *keys]
        return []

    def remedies(self) -> list[str]:
        """Returns the changes that would make the run fit, as phrases for an error message."""
        wanted, found = self.work.config.parallel, []
        if keys := " ".join(self.ways_to_save_memory(wanted)):
            found.append(f"{keys}, in a run that has not begun" if "lora." in keys else keys)
        if context := self._fitting_context():
            found.append(f"data.max_context={context}, in a run that has not begun")
        if (ranks := self.enough_ranks(wanted, per_node=8)) and ranks > self.ranks:
            found.append(f"{ranks} ranks that each have as much memory")
        return found

    def _fitting_context(self) -> int | None:
        """Returns a data.max_context that fits in a chat template, found by halving the longest sample, or None."""
        config, data = copy(self.work.config), self.work.config.data
        while (shape := config.step_shape) and shape.longest // 2 >= _LEAST_CONVERSATION:
            config.step_shape = shape._replace(longest=shape.longest // 2)
            if replace(self, work=replace(self.work, config=config)).configured().fits:
                return max(3, shape.longest // 2 - data.max_response - data.max_knowledge)
        return None


def _can_split(spec: ModelSpec, tp: int, pp: int, chunks: int) -> bool:
    return spec.kv_heads % tp == spec.ffn % tp == 0 and (pp == 1 or pp * chunks <= spec.layers)


def _check_unsplit(spec: ModelSpec, wanted: ParallelConfig) -> None:
    keys = [f"parallel.{key}={size}" for key, size in (("tp", wanted.tp), ("pp", wanted.pp)) if (size or 1) > 1]
    if spec.wrapped and keys:
        raise UserError(
            "A model that transformers builds, as under LoRA, has neither tensor nor pipeline parallelism. Leave out "
            f"{' and '.join(keys)}: ZeRO-3 shards it over any number of ranks."
        )


def _divisors(number: int) -> list[int]:
    return [each for each in range(1, number + 1) if number % each == 0]


def _needs_large_micro_batches(config: Config) -> bool:
    """Returns whether a step's samples share such a long prefix that micro-batches should be sized for it."""
    return config.step_shape is not None and config.step_shape.shared > _LONG_SHARED_PREFIX


def job_planner(work: Workload, job: "Job") -> Planner:
    name = torch.cuda.get_device_name(job.device) if job.device.type == "cuda" else ""
    cluster = Cluster((known_gpu(name) or GPUS["H100"]).computing_in(work.dtype), job.per_node)
    return Planner(work, cluster, job.ranks.size, device_memory(job.device, job.on_host))


def choose_layout(work: Workload, job: "Job") -> ParallelLayout:
    """Returns the parallel layout of a run. It warns if that may not fit, and raises UserError if it cannot."""
    planner = job_planner(work, job)
    best = planner.configured()
    if best.fits:
        return best.layout
    shortage = (
        f"{work.objective.parameter_count():,} parameters at {best.layout} need an estimated "
        f"{best.memory.total / GB:,.1f} GB on each rank, and a rank here has {planner.memory / GB:,.1f} GB."
    )
    if planner.may_fit(best):
        log.warning("%s The run may not fit.", shortage)
        return best.layout
    on_gpus = Planner(Workload(work.config, work.spec, torch.bfloat16, "cuda"), Cluster(GPUS["H100"], 1), 1, 80 * GB)
    gpus = on_gpus.enough_ranks(ParallelConfig(), per_node=8)
    would_fit = f"It would fit on {gpus} GPU(s) of 80 GB. " if gpus else ""
    smaller = "a smaller model" if work.config.init.path else "a smaller model (such as model=tiny)"
    remedies = ", or ".join([*planner.remedies(), smaller])
    raise UserError(f"{shortage} {would_fit}Use {remedies}. `megaplato plan` compares layouts.")


def device_memory(device: torch.device, on_host: int = 1) -> float:
    """Returns the bytes that a rank can use. On a GPU, this excludes what a desktop or another program holds."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    return host_memory() / on_host
