"""AdamW, with its parameters in the groups that ZeRO needs."""

import math
from typing import Any

import torch
from torch import nn

from megaplato.config import TrainConfig
from megaplato.model.transformer import TIED, Transformer
from megaplato.parallel.layers import placements

# ZeRO's step copies one group's gradients at a time, so more groups need less memory. It also reduces once a group,
# so every stage must have equally many, none empty. A single layer has six matrices.
_MATRIX_GROUPS = 6


def parameter_groups(model: Transformer) -> list[list[str]]:
    """Names of matrices in groups of similar size, then one group of all biases and gains."""
    sizes = {name: placement.size for name, placement in placements(model).items()}
    matrices = [name for name, size in sizes.items() if len(size) > 1 and name != TIED]
    groups: list[list[str]] = [[] for _ in range(_MATRIX_GROUPS - (TIED in sizes))]
    loads = [0] * len(groups)
    for name in sorted(matrices, key=lambda name: -math.prod(sizes[name])):
        lightest = loads.index(min(loads))
        groups[lightest].append(name)
        loads[lightest] += math.prod(sizes[name])
    # Alone in its group, the tied table is cut and rounded alike at both ends of a pipeline.
    return [[TIED]] * (TIED in sizes) + groups + [[name for name, size in sizes.items() if len(size) == 1]]


def build_optimizer(model: Transformer, train: TrainConfig) -> torch.optim.Optimizer:
    parameters: dict[str, nn.Parameter] = dict(model.named_parameters())
    *matrices, vectors = ([parameters[name] for name in group] for group in parameter_groups(model))
    groups: list[dict[str, Any]] = [
        *({"params": group} for group in matrices),
        {"params": vectors, "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, lr=train.lr, eps=train.adam_eps, weight_decay=train.weight_decay, fused=True)
