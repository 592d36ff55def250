"""The structure of a wrapped model. It follows from the config alone, so it is known before any weights are fetched."""

import math
from collections import defaultdict
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import cache, cached_property
from typing import Any, NamedTuple

from torch import nn

from megaplato.errors import UserError
from megaplato.model.wrapped.meta_model import build_meta_model, owner_of
from megaplato.model.wrapped.quantising import BYTES_PER_ELEMENT

_ROUTERS = "gate", "router"  # a small change to one sends a token to other experts
_ACTIVE_EXPERTS = "num_experts_per_tok", "top_k_experts", "moe_k", "moe_topk"


class LinearShape(NamedTuple):
    outputs: int
    inputs: int
    is_transposed: bool  # whether its weight is [inputs, outputs], as GPT-2's are


@dataclass(frozen=True)
class ModelStructure:
    """Lists a wrapped model's tensors, layers and linear modules.

    All names are those of transformers' modules, which are not always those in its files.
    """

    shapes: dict[str, tuple[int, ...]]  # by name, for each stored tensor. Tied ones count once
    names: dict[str, list[str]]  # each stored tensor's names, of which a tied one has several
    fixed: frozenset[str]  # the tensors that the model never trains, such as a router's balancing bias
    precise: frozenset[str]  # the tensors that it needs in float32: in bf16 that bias would choose other experts
    layers: str  # the module that lists the layers
    layer_count: int
    linears: dict[str, LinearShape]  # the layers' linear modules, except routers
    adapted: tuple[str, ...]  # those of them that LoRA adapts
    experts: frozenset[str]  # the tensors that stack a matrix for each expert
    head: str  # the output layer's weight
    expert_cost: int  # the multiply-adds of one token in its active experts

    @cached_property
    def token_cost(self) -> int:
        """Returns the multiply-adds of one token with the matrices of all layers."""
        return self.expert_cost + sum(each.outputs * each.inputs for each in self.linears.values())

    @cached_property
    def sizes(self) -> dict[str, int]:
        """Returns the number of elements in each tensor."""
        return {name: math.prod(shape) for name, shape in self.shapes.items()}

    @property
    def has_tied_head(self) -> bool:
        return len(self.names[self.head]) > 1

    @cached_property
    def matrices(self) -> frozenset[str]:
        """Returns the names of the tensors that a base quantises."""
        return self.experts | {f"{name}.weight" for name in self.linears}

    @cached_property
    def may_stay_low_precision(self) -> frozenset[str]:
        """Returns the tensors that may stay in a lower precision, since their matmul casts them as it goes.

        An embedding may not: it would be cast whole for each look-up.
        """
        return self.matrices if self.has_tied_head else self.matrices | {self.head}

    def layer_of(self, name: str) -> int | None:
        """Returns the number of the layer that has this tensor or module, if one does."""
        prefix = f"{self.layers}."
        return int(name.removeprefix(prefix).partition(".")[0]) if name.startswith(prefix) else None

    def base_bytes(self, kind: str | None, stored_width: int, width: int) -> float:
        """Returns the memory that `load_frozen` takes for a base whose lora.base is `kind`.

        `stored_width` and `width` are the bytes of an element in the base's files, and in the compute dtype.
        """
        narrow_width = min(stored_width, width)
        quantised, narrow = (
            sum(map(self.sizes.__getitem__, names)) for names in (self.matrices, self.may_stay_low_precision)
        )
        others = sum(self.sizes.values()) - narrow
        return (
            BYTES_PER_ELEMENT.get(kind or "", narrow_width) * quantised
            + narrow_width * (narrow - quantised)
            + width * others
        )


@cache
def structure_of(config: str) -> ModelStructure:
    """Returns the structure of the model that `config`, the content of a config.json, describes."""
    network = build_meta_model(config)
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
    return ModelStructure(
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
    """Returns whether a linear layer's parent reads its weight directly, and so would bypass an adapter.

    Mamba's scan and fused kernels do that.
    """
    parent, attribute = owner_of(network, name)
    return attribute in ("dt_proj", "out_proj") and hasattr(parent, "A_log") and hasattr(parent, "D")
