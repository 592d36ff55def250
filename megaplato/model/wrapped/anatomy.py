"""What a wrapped model is made of. It follows from the config alone, so it is known before any download."""

import math
from collections import defaultdict
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import cache, cached_property
from typing import Any, NamedTuple

from torch import nn

from megaplato.errors import UserError
from megaplato.model.wrapped.quantising import BYTES
from megaplato.model.wrapped.skeleton import place_of, skeleton

_ROUTERS = "gate", "router"  # a small change to one sends a token to other experts
_ACTIVE_EXPERTS = "num_experts_per_tok", "top_k_experts", "moe_k", "moe_topk"


class LinearShape(NamedTuple):
    outputs: int
    inputs: int
    is_transposed: bool  # whether its weight is [inputs, outputs], as GPT-2's are


@dataclass(frozen=True)
class Anatomy:
    """All names are those of transformers' modules, which are not always those in its files."""

    shapes: dict[str, tuple[int, ...]]  # of the tensors that are stored. Tied ones count once
    names: dict[str, list[str]]  # all the names of each of those
    fixed: frozenset[str]  # those that the model never trains, such as a router's balancing bias
    precise: frozenset[str]  # those that it needs in float32: in bf16 that bias would choose other experts
    layers: str  # the module that lists the layers
    layer_count: int
    linears: dict[str, LinearShape]  # the layers' linear modules, but for routers
    adapted: tuple[str, ...]  # those of them that LoRA adapts
    experts: frozenset[str]  # the tensors that stack a matrix for each expert
    head: str  # the output layer's weight
    expert_cost: int  # the multiply-adds of one row with the experts that it meets

    @cached_property
    def row_cost(self) -> int:
        """The multiply-adds of one row with the layers' matrices."""
        return self.expert_cost + sum(each.outputs * each.inputs for each in self.linears.values())

    @cached_property
    def sizes(self) -> dict[str, int]:
        """The numbers in each tensor."""
        return {name: math.prod(shape) for name, shape in self.shapes.items()}

    @property
    def has_tied_head(self) -> bool:
        return len(self.names[self.head]) > 1

    @cached_property
    def matrices(self) -> frozenset[str]:
        """The tensors that a base quantises."""
        return self.experts | {f"{name}.weight" for name in self.linears}

    @cached_property
    def may_be_narrow(self) -> frozenset[str]:
        """The tensors that a product casts as it goes. A table would be cast whole for each look-up."""
        return self.matrices if self.has_tied_head else self.matrices | {self.head}

    def layer_of(self, name: str) -> int | None:
        """Returns the number of the layer that has this tensor or module, if one does."""
        prefix = f"{self.layers}."
        return int(name.removeprefix(prefix).partition(".")[0]) if name.startswith(prefix) else None

    def base_bytes(self, kind: str | None, stored_width: int, width: int) -> float:
        """Of a base of this lora.base, as `load_frozen` keeps it. The widths are its files' and the arithmetic's."""
        narrow_width = min(stored_width, width)
        quantised, narrow = (sum(map(self.sizes.__getitem__, names)) for names in (self.matrices, self.may_be_narrow))
        others = sum(self.sizes.values()) - narrow
        return BYTES.get(kind or "", narrow_width) * quantised + narrow_width * (narrow - quantised) + width * others


@cache
def anatomy_of(config: str) -> Anatomy:
    """`config` is the content of a config.json."""
    network = skeleton(config)
    tensors = network.state_dict(keep_vars=True)
    by_identity = defaultdict(list)
    for name, tensor in tensors.items():
        by_identity[id(tensor)].append(name)
    names = {aliases[0]: aliases for aliases in by_identity.values()}
    shapes = {name: tuple(tensors[name].shape) for name in names}

    lists = {name: each for name, each in network.named_modules() if isinstance(each, nn.ModuleList)}
    head = network.get_output_embeddings()
    if not (lists and isinstance(head, nn.Linear)):
        raise UserError(f"A {network.config.model_type} model is no stack of layers with one output layer for text.")
    layers = max(lists, key=lambda name: sum(each.numel() for each in lists[name].parameters()))
    modules = lists[layers].named_modules(prefix=layers)
    linears = {name: shape for name, module in modules if (shape := _linear_shape(name, module))}
    inside = [name for name in shapes if name.startswith(f"{layers}.")]
    experts = frozenset(name for name in inside if "expert" in name and len(shapes[name]) == 3)

    in_float32 = network._keep_in_fp32_modules_strict or ()  # private, and what from_pretrained goes by
    active = next(filter(None, (getattr(network.config, key, None) for key in _ACTIVE_EXPERTS)), 1)
    return Anatomy(
        shapes=shapes,
        names=names,
        fixed=frozenset(name for name in names if not tensors[name].requires_grad),
        precise=frozenset(name for name in names if any(fnmatch(name, f"*{each}*") for each in in_float32)),
        layers=layers,
        layer_count=len(lists[layers]),
        linears=linears,
        adapted=tuple(name for name in linears if not _is_read_by_parent(network, name)),
        experts=experts,
        head=by_identity[id(head.weight)][0],
        expert_cost=sum(active * math.prod(shapes[name][1:]) for name in experts),
    )


def _linear_shape(name: str, module: nn.Module) -> LinearShape | None:
    from transformers.pytorch_utils import Conv1D

    if name.rpartition(".")[2] in _ROUTERS:
        return None
    if isinstance(module, nn.Linear):
        return LinearShape(module.out_features, module.in_features, is_transposed=False)
    return LinearShape(module.nf, module.nx, is_transposed=True) if isinstance(module, Conv1D) else None


def _is_read_by_parent(network: Any, name: str) -> bool:
    """Mamba's scan and fused kernels take these layers' weights, and would pass over an adapter."""
    parent, attribute = place_of(network, name)
    return attribute in ("dt_proj", "out_proj") and hasattr(parent, "A_log") and hasattr(parent, "D")
