"""What the planner knows of a run, apart from how its ranks divide the work."""

import json
import math
from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

import torch

from megaplato.config import Config
from megaplato.engine.rounds import round_size, step_rows
from megaplato.model.spec import ModelSpec
from megaplato.model.stages import layers_of_rank
from megaplato.model.wrapped.adapters import adapter_shapes
from megaplato.model.wrapped.quantising import BYTES
from megaplato.objectives import objective_of
from megaplato.parallel.grid import ParallelLayout
from megaplato.parallel.tensor import TensorGroup
from megaplato.planner.activations import Kept, kept_by_layers
from megaplato_kernels.vector import kernels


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
    kernels_failed: bool = False  # in a run's start-up check

    def __post_init__(self) -> None:
        if self.dtype == torch.float16 and self.spec.wrapped and not self.spec.wrapped.fits_fp16:
            self.dtype = torch.float32  # as the run will be
        self.objective = objective_of(self.spec)
        self._parts = cache(self._count_parts)  # a plan asks for each thousands of times
        self._sizes = cache(self._count_sizes)

    @property
    def sample_rows(self) -> float:
        """A sample is taken to be half the longest, beyond any beginning that all share."""
        shape = self.config.step_shape
        return (self.config.longest_sample + (min(shape.shared, shape.longest) if shape else 0)) / 2

    @property
    def has_kernels(self) -> bool:
        """Without its pointwise kernels a block keeps more. A CPU has them, and attention's, if they can be built."""
        return not self.kernels_failed and (self.device != "cpu" or kernels("pointwise", self.dtype) is not None)

    @property
    def attends_by_blocks(self) -> bool:
        """As a CPU without kernels does. It keeps masks, and its inputs and some weights in float32."""
        return self.device == "cpu" and not self.has_kernels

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
        if self.spec.wrapped:
            return [self._wrapped_part()]
        layers = [len(layers_of_rank(self.spec, pp, chunks, rank)) for rank in range(pp)]
        parts = []
        for rank in sorted({0, layers.index(max(layers)), pp - 1}):
            block, others = self._sizes(tp, rank == 0, rank == pp - 1)
            total = layers[rank] * sum(block) + sum(others)
            parts.append(Part(rank, layers[rank], total, sum(block), max(block + others)))
        return parts

    def _wrapped_part(self) -> Part:
        """Its layers may differ, so the largest stands for a block. ZeRO-3 gathers each as one."""
        rank = self.spec.lora.rank  # the anatomy gives the shapes, since building the network would take seconds
        shapes = adapter_shapes(self.spec.anatomy, rank) if rank else self.spec.anatomy.shapes
        sizes = {name: math.prod(shape) for name, shape in shapes.items()}
        block = max(self.by_layer(sizes))
        return Part(0, self.spec.layers, sum(sizes.values()), block, max(block, *sizes.values()))

    def by_layer(self, sizes: dict[str, int]) -> list[int]:
        """Returns the sum of the sizes of each layer's tensors, in a wrapped model."""
        sums = [0] * self.spec.layers
        for name, size in sizes.items():
            if (layer := self.spec.anatomy.layer_of(name)) is not None:
                sums[layer] += size
        return sums

    @property
    def takes_trees(self) -> bool:
        """Until its trial, a wrapped model is expected to."""
        return not self.spec.wrapped or self.spec.wrapped.takes_trees is not False

    @cached_property
    def stored_width(self) -> int:
        """The bytes of a number in a wrapped model's files, as its config gives them."""
        assert self.spec.wrapped
        config = json.loads(self.spec.wrapped.config)
        return 2 if config.get("dtype", config.get("torch_dtype")) in ("bfloat16", "float16") else 4

    @property
    def base_width(self) -> float:
        """The bytes of a number in a base's matrices. Unquantised, they are never widened."""
        return BYTES.get(self.spec.lora.base or "", min(self.stored_width, self.dtype.itemsize))

    @cached_property
    def layer_experts(self) -> int:
        """The most numbers that one layer has in experts."""
        return max(self.by_layer({name: self.spec.anatomy.sizes[name] for name in self.spec.anatomy.experts}))

    @cached_property
    def matrix_sizes(self) -> list[int]:
        """Of the tensors that a base quantises."""
        return [self.spec.anatomy.sizes[name] for name in self.spec.anatomy.matrices]

    @property
    def kept(self) -> list[Kept]:
        """What each of a wrapped model's layers keeps of a row, and then what the rest does."""
        return kept_by_layers(self.spec, self.dtype, self.takes_trees, self.config.longest_sample)

    def must_recompute(self, layout: ParallelLayout) -> bool:
        """Returns whether a layer's experts are made whole for its pass, so that autograd would keep them all."""
        if not (self.spec.wrapped and self.spec.anatomy.experts):
            return False
        return not layout.held or bool(self.spec.lora.rank and self.base_width < self.dtype.itemsize)

    def _count_sizes(self, tp: int, is_first: bool, is_last: bool) -> tuple[list[int], list[int]]:
        """The sizes of a block's parameters, and of all that are in no block. One block of the real model will do."""
        last = self.spec.layers - 1
        layers = {layer for layer, is_held in ((0, is_first), (last, is_last)) if is_held} or {1}
        with torch.device("meta"):
            model = self.objective.network(layers, TensorGroup(size=tp))
        block = [parameter.numel() for parameter in next(iter(model.blocks.values())).parameters()]
        return block, [each.numel() for name, each in model.named_parameters() if not name.startswith("blocks.")]
