"""AdamW, with its parameters in the groups that ZeRO needs."""

import math
from typing import Any

import torch
from torch import nn

from megaplato.config import TrainConfig
from megaplato.engine.apex import Apex
from megaplato.model.transformer import Transformer
from megaplato.parallel.layers import placements

# ZeRO's step copies one group's gradients at a time, so more groups need less memory. It also reduces once a group,
# so every stage must have equally many, none empty. A single layer has six matrices.
_MATRIX_GROUPS = 6


def parameter_groups(model: Transformer) -> list[list[str]]:
    """Names of the parameters that decay, in groups of similar size; then one group of the biases and gains."""
    sizes = {name: placement.size for name, placement in placements(model).items()}
    spared = [name for name, size in sizes.items() if len(size) == 1 and name not in model.decayed_biases]
    # Alone in its group, a tied table is cut and rounded alike at both ends of a pipeline.
    tied = [[name] for name in model.tied]
    groups: list[list[str]] = [[] for _ in range(_MATRIX_GROUPS - len(tied))]
    loads = [0] * len(groups)
    for name in sorted(sizes.keys() - {*spared, *model.tied}, key=lambda name: (-math.prod(sizes[name]), name)):
        lightest = loads.index(min(loads))
        groups[lightest].append(name)
        loads[lightest] += math.prod(sizes[name])
    return [*tied, *groups, spared]


def build_optimizer(model: Transformer, train: TrainConfig, apex: Apex | None) -> torch.optim.Optimizer:
    parameters: dict[str, nn.Parameter] = dict(model.named_parameters())
    *matrices, vectors = ([parameters[name] for name in group] for group in parameter_groups(model))
    groups: list[dict[str, Any]] = [
        *({"params": group} for group in matrices),
        {"params": vectors, "weight_decay": 0.0},
    ]
    if apex:
        return apex.adam(groups, lr=train.lr, eps=train.adam_eps, weight_decay=train.weight_decay)
    return torch.optim.AdamW(groups, lr=train.lr, eps=train.adam_eps, weight_decay=train.weight_decay, fused=True)


def count_of_updates(adam: torch.optim.Optimizer) -> int:
    """Adam's step count. torch keeps it with each tensor's state, and apex with each group."""
    if isinstance(adam, torch.optim.AdamW):
        return int(next(iter(adam.state.values()))["step"])
    return int(adam.param_groups[0]["step"])


def set_count_of_updates(adam: torch.optim.Optimizer, count: int) -> None:
    if isinstance(adam, torch.optim.AdamW):
        for tensor, state in adam.state.items():
            state["step"] = tensor.new_full((), count, dtype=torch.float32)
    else:
        for group in adam.param_groups:
            group["step"] = count
