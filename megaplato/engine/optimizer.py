"""AdamW, with its parameters in the groups that ZeRO needs."""

from typing import NamedTuple

import torch
from torch import nn

from megaplato.config import TrainConfig
from megaplato.engine.apex import Apex
from megaplato.model.backbone import Backbone


class Kind(NamedTuple):
    """What the parameters of a group have in common. ZeRO keeps a group's shards in one flat run.

    Where two ranks hold the same parameter, its group then has the same shape on both, so it is rounded alike.
    """

    decays: bool
    split: bool  # over the tensor group. If not, each of its ranks has a copy
    tied: bool  # both ends of a pipeline hold it


def parameter_groups(model: Backbone) -> dict[Kind, list[str]]:
    """The names of the parameters of each kind. Matrices and tables decay, and biases and gains do not."""
    has_pipeline = not (model.has_inputs and model.has_heads)
    groups: dict[Kind, list[str]] = {}
    for name, tensors in model.contents().items():
        placement = next(iter(tensors.values()))  # the tensors of a flat parameter are of one kind
        decays = model.decays.get(name, len(placement.whole) > 1)
        groups.setdefault(Kind(decays, placement.split, has_pipeline and name in model.tied), []).append(name)
    return groups


def build_optimizer(model: Backbone, train: TrainConfig, apex: Apex | None) -> torch.optim.Optimizer:
    parameters: dict[str, nn.Parameter] = dict(model.named_parameters())
    groups = [
        {"params": [parameters[name] for name in names], "weight_decay": train.weight_decay if kind.decays else 0.0}
        for kind, names in parameter_groups(model).items()
    ]
    if apex:
        return apex.adam(groups, lr=train.lr, eps=train.adam_eps)
    return torch.optim.AdamW(groups, lr=train.lr, eps=train.adam_eps, fused=True)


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
