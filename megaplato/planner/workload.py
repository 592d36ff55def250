"""What the planner knows of a run, apart from how its ranks divide the work."""

import math
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import torch

from megaplato.config import Config
from megaplato.engine.rounds import round_size, step_rows
from megaplato.model.spec import ModelSpec
from megaplato.model.stages import layers_of_rank
from megaplato.objectives import objective_of
from megaplato.parallel.grid import ParallelLayout
from megaplato.parallel.tensor import TensorGroup


class Part(NamedTuple):
    """What one pipeline rank holds, before ZeRO shards it."""

    rank: int
    layers: int
    parameters: int
    block: int  # the parameters of one layer
    largest: int  # the elements of its largest parameter


@dataclass(eq=False)
class Workload:
    config: Config
    spec: ModelSpec
    dtype: torch.dtype
    device: str  # "cpu" or "cuda"

    def __post_init__(self) -> None:
        self.objective = objective_of(self.spec)
        self._parts = cache(self._count_parts)  # a plan asks for each thousands of times
        self._sizes = cache(self._count_sizes)

    @property
    def sample_rows(self) -> float:
        """A sample is taken to be half the longest, beyond any beginning that all share."""
        shape = self.config.step_shape
        return (self.config.longest_sample + (min(shape.shared, shape.longest) if shape else 0)) / 2

    @property
    def passes(self) -> float:
        """The rows of all passes, in units of the first pass's. Later passes have no false pairs."""
        return 1 + (self.objective.passes - 1) / self.objective.pairs_per_sample

    def micro_batches(self, layout: ParallelLayout) -> int:
        """Of one replica, in a step."""
        rounds = step_rows(self.config) / layout.dp / layout.micro_tokens / round_size(self.config, layout)
        return math.ceil(rounds) * round_size(self.config, layout)

    def rows(self, layout: ParallelLayout) -> int:
        """Of a micro-batch, on average."""
        return math.ceil(step_rows(self.config) / layout.dp / self.micro_batches(layout))

    def parts(self, layout: ParallelLayout) -> list[Part]:
        """Those that may be the fullest or the slowest: the ends of the pipeline, and the one with most layers."""
        return self._parts(layout.tp, layout.pp, layout.chunks)

    def _count_parts(self, tp: int, pp: int, chunks: int) -> list[Part]:
        layers = [len(layers_of_rank(self.spec, pp, chunks, rank)) for rank in range(pp)]
        parts = []
        for rank in sorted({0, layers.index(max(layers)), pp - 1}):
            block, others = self._sizes(tp, rank == 0, rank == pp - 1)
            total = layers[rank] * sum(block) + sum(others)
            parts.append(Part(rank, layers[rank], total, sum(block), max(block + others)))
        return parts

    def _count_sizes(self, tp: int, is_first: bool, is_last: bool) -> tuple[list[int], list[int]]:
        """The sizes of a block's parameters, and of all that are in no block. One block of the real model will do."""
        if self.spec.wrapped:
            return [0], [math.prod(shape) for shape in self.objective.parameter_shapes().values()]
        last = self.spec.layers - 1
        layers = {layer for layer, is_held in ((0, is_first), (last, is_last)) if is_held} or {1}
        with torch.device("meta"):
            model = self.objective.network(layers, TensorGroup(size=tp))
        block = [parameter.numel() for parameter in next(iter(model.blocks.values())).parameters()]
        return block, [each.numel() for name, each in model.named_parameters() if not name.startswith("blocks.")]
