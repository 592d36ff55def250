"""Describes a run to the planner: everything except its parallel layout."""

import json
import math
from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

import torch

from megaplato.config import Config
from megaplato.engine.rounds import round_size, tokens_per_step
from megaplato.model.spec import ModelSpec
from megaplato.model.stages import layers_of_rank
from megaplato.model.wrapped.adapters import adapter_shapes
from megaplato.model.wrapped.quantising import BYTES_PER_ELEMENT
from megaplato.objectives import objective_of
from megaplato.parallel.grid import ParallelLayout
from megaplato.parallel.tensor import TensorGroup
from megaplato.planner.activations import SavedActivations, saved_by_layers
from megaplato_kernels.vector import kernels


class RankPartition(NamedTuple):
    """The parameters that one pipeline rank holds, before ZeRO shards them."""

    rank: int
    layers: int
    parameters: int
    block: int  # the parameters of one layer
    largest: int  # the elements of its largest parameter


@dataclass(eq=False)
class Workload:
    """A run's config, model, dtype and device, and the sizes that the estimates derive from them."""

    config: Config
    spec: ModelSpec
    dtype: torch.dtype
    device: str  # "cpu" or "cuda"
    kernels_failed: bool = False  # true if the fused kernels failed a run's start-up check

    def __post_init__(self) -> None:
        if self.dtype == torch.float16 and self.spec.wrapped and not self.spec.wrapped.fits_fp16:
            self.dtype = torch.float32  # as the run itself will do
        self.objective = objective_of(self.spec)
        self._partitions = cache(self._count_partitions)  # a plan asks for each thousands of times
        self._sizes = cache(self._count_sizes)

    @property
    def sample_tokens(self) -> float:
        """The assumed mean length of a sample: any shared prefix, plus half of the rest of the longest sample."""
        shape = self.config.step_shape
        return (self.config.longest_sample + (min(shape.shared, shape.longest) if shape else 0)) / 2

    @property
    def has_kernels(self) -> bool:
        """True if the fused kernels are available. Without them a block saves more. A CPU has them if they compile."""
        return not self.kernels_failed and (self.device != "cpu" or kernels("pointwise", self.dtype) is not None)

    @property
    def attends_by_blocks(self) -> bool:
        """True on a CPU without kernels, whose blockwise attention saves masks, inputs and some weights in float32."""
        return self.device == "cpu" and not self.has_kernels

    @property
    def passes(self) -> float:
        """The tokens of all forward passes, as a multiple of the first pass's. Later passes have no negatives."""
        return 1 + (self.objective.passes - 1) / self.objective.pairs_per_sample

    def micro_batches(self, layout: ParallelLayout) -> int:
        """Returns the number of micro-batches that one replica runs in a step."""
        rounds = tokens_per_step(self.config) / layout.dp / layout.micro_tokens / round_size(self.config, layout)
        return math.ceil(rounds) * round_size(self.config, layout)

    def mean_tokens(self, layout: ParallelLayout) -> int:
        """Returns the mean number of tokens in a micro-batch."""
        return math.ceil(tokens_per_step(self.config) / layout.dp / self.micro_batches(layout))

    def partitions(self, layout: ParallelLayout) -> list[RankPartition]:
        """Returns the pipeline ranks that may be the fullest or slowest: both ends, and the one with most layers."""
        return self._partitions(layout.tp, layout.pp, layout.chunks)

    def _count_partitions(self, tp: int, pp: int, chunks: int) -> list[RankPartition]:
        if self.spec.wrapped:
            return [self._wrapped_partition()]
        layers = [len(layers_of_rank(self.spec, pp, chunks, rank)) for rank in range(pp)]
        partitions = []
        for rank in sorted({0, layers.index(max(layers)), pp - 1}):
            block, others = self._sizes(tp, rank == 0, rank == pp - 1)
            total = layers[rank] * sum(block) + sum(others)
            partitions.append(RankPartition(rank, layers[rank], total, sum(block), max(block + others)))
        return partitions

    def _wrapped_partition(self) -> RankPartition:
        """Returns a wrapped model's only partition.

        Its layers may differ, so the largest stands for a block. ZeRO-3 gathers each layer as a unit.
        """
        rank = self.spec.lora.rank  # the structure gives the shapes, since building the network would take seconds
        shapes = adapter_shapes(self.spec.structure, rank) if rank else self.spec.structure.shapes
        sizes = {name: math.prod(shape) for name, shape in shapes.items()}
        block = max(self.by_layer(sizes))
        return RankPartition(0, self.spec.layers, sum(sizes.values()), block, max(block, *sizes.values()))

    def by_layer(self, sizes: dict[str, int]) -> list[int]:
        """Returns the total of `sizes`, which is keyed by tensor name, for each layer of a wrapped model."""
        sums = [0] * self.spec.layers
        for name, size in sizes.items():
            if (layer := self.spec.structure.layer_of(name)) is not None:
                sums[layer] += size
        return sums

    @property
    def takes_trees(self) -> bool:
        """True unless the model is wrapped and has failed its equivalence check, which may not have run yet."""
        return not self.spec.wrapped or self.spec.wrapped.takes_trees is not False

    @cached_property
    def stored_width(self) -> int:
        """The bytes of one element in a wrapped model's weight files, according to its config."""
        assert self.spec.wrapped
        config = json.loads(self.spec.wrapped.config)
        return 2 if config.get("dtype", config.get("torch_dtype")) in ("bfloat16", "float16") else 4

    @property
    def base_width(self) -> float:
        """The bytes of one element in a LoRA base's matrices. Unquantised matrices are never upcast."""
        return BYTES_PER_ELEMENT.get(self.spec.lora.base or "", min(self.stored_width, self.dtype.itemsize))

    @cached_property
    def layer_experts(self) -> int:
        """The largest number of parameters that one layer has in its experts."""
        return max(self.by_layer({name: self.spec.structure.sizes[name] for name in self.spec.structure.experts}))

    @cached_property
    def matrix_sizes(self) -> list[int]:
        """The number of elements of each matrix that a quantised base would quantise."""
        return [self.spec.structure.sizes[name] for name in self.spec.structure.matrices]

    @property
    def saved_activations(self) -> list[SavedActivations]:
        """The activations that a wrapped model saves for a token: in each layer, and last in the rest of the model."""
        return saved_by_layers(self.spec, self.dtype, self.takes_trees, self.config.longest_sample)

    def must_recompute(self, layout: ParallelLayout) -> bool:
        """Returns whether activation checkpointing is required.

        It is if a layer's experts are gathered or upcast for its forward pass, since autograd would keep every copy.
        """
        if not (self.spec.wrapped and self.spec.structure.experts):
            return False
        return not layout.held or bool(self.spec.lora.rank and self.base_width < self.dtype.itemsize)

    def _count_sizes(self, tp: int, is_first: bool, is_last: bool) -> tuple[list[int], list[int]]:
        """Returns the sizes of one block's parameters, and of those outside the blocks, by building them on `meta`."""
        last = self.spec.layers - 1
        layers = {layer for layer, is_held in ((0, is_first), (last, is_last)) if is_held} or {1}
        with torch.device("meta"):
            model = self.objective.network(layers, TensorGroup(size=tp))
        block = [parameter.numel() for parameter in next(iter(model.blocks.values())).parameters()]
        return block, [each.numel() for name, each in model.named_parameters() if not name.startswith("blocks.")]
