"""AdamW, with its parameters in the groups that ZeRO needs."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from megaplato.config import TrainConfig
from megaplato.engine.apex import Apex
from megaplato.model.backbone import Backbone
from megaplato.parallel.grid import sum_over
from megaplato_kernels.rounding import dithered_bf16
from megaplato_kernels.vector import Kernels, kernels


class ParameterKind(NamedTuple):
    """Says what the parameters of an optimiser group have in common. ZeRO keeps a group's shards in one flat tensor.

    Where two ranks hold the same parameter, its group then has the same shape on both, so it is rounded alike.
    """

    decays: bool
    split: bool  # over the tensor group. If not, each of its ranks has a copy
    tied: bool  # both ends of a pipeline hold it


def parameter_groups(model: Backbone) -> dict[ParameterKind, list[str]]:
    """Returns the parameter names of each kind. Matrices and embeddings get weight decay, and vectors do not."""
    has_pipeline = not (model.has_inputs and model.has_heads)
    groups: dict[ParameterKind, list[str]] = {}
    for name, tensors in model.placements().items():
        placement = next(iter(tensors.values()))  # the tensors of a flat parameter are of one kind
        decays = model.decays.get(name, len(placement.full_shape) > 1)
        groups.setdefault(ParameterKind(decays, placement.split, has_pipeline and name in model.tied), []).append(name)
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


def shared_adam_kernel(dtype: torch.dtype) -> Kernels | None:
    """Returns the CPU's AdamW kernel if all ranks have it, and otherwise None.

    It rounds differently from torch, and replicas must stay equal.
    """
    kernel = kernels("adam", dtype)
    return None if sum_over(None, torch.tensor(int(kernel is None))) else kernel


@torch.no_grad()
def update_on_cpu(
    adam: torch.optim.Optimizer, kernel: Kernels | None, group: int, weights: Tensor, factor: float, working: Tensor
) -> None:
    """Steps the flat `weights` of a group of `adam` by `factor` times their gradient, and copies them to `working`."""
    settings, state = adam.param_groups[group], adam.state[weights]
    (beta1, beta2), lr, decay, eps = (settings[key] for key in ("betas", "lr", "weight_decay", "eps"))
    assert weights.grad is not None
    tensors = weights, weights.grad, state["exp_avg"], state["exp_avg_sq"]
    if kernel:
        step = int(state["step"].add_(1))
        step_size, correction = lr / (1 - beta1**step), (1 - beta2**step) ** -0.5
        scalars = factor, 1 - lr * decay, step_size, 1 - beta1, 1 - beta2, correction, eps
        is_copy = working.data_ptr() != weights.data_ptr()
        kernel.update(*tensors, working if is_copy else None, len(weights), *scalars)
        return
    weights.grad.mul_(factor)
    options = {"beta1": beta1, "beta2": beta2, "lr": lr, "weight_decay": decay, "eps": eps, "fused": True}
    lists: Any = [[each] for each in tensors] + [[], [state["step"]]]  # The empty one is AMSGrad's.
    adamw(*lists, amsgrad=False, maximize=False, **options)
    copy_weights(working, weights)


def copy_weights(working: Tensor, weights: Tensor) -> None:
    """Copies float32 `weights` to `working`, with the same rounding as an update on their device."""
    if working.is_cpu and working.dtype == torch.bfloat16:
        dithered_bf16(weights, working)
    else:
        working.copy_(weights)


def step_count(adam: torch.optim.Optimizer) -> int:
    """Returns Adam's step count. torch keeps it with each tensor's state, and apex with each group."""
    if isinstance(adam, torch.optim.AdamW):
        return int(next(iter(adam.state.values()))["step"])
    return int(adam.param_groups[0]["step"])


def set_step_count(adam: torch.optim.Optimizer, count: int) -> None:
    if isinstance(adam, torch.optim.AdamW):
        for tensor, state in adam.state.items():
            state["step"] = tensor.new_full((), count, dtype=torch.float32)
    else:
        for group in adam.param_groups:
            group["step"] = count
