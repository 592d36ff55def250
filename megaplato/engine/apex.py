"""Loads and tests NVIDIA apex's FusedAdam and FusedLayerNorm, where its CUDA build is installed."""

from collections.abc import Callable
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from megaplato_kernels.backends import check_kernels, max_relative_error


class Apex(NamedTuple):
    fused_adam: Callable[..., torch.optim.Optimizer]
    # The function behind FusedLayerNorm, so that the model's layers stay its own.
    fused_layer_norm: Callable[..., Tensor]

    def layer_norm(self, x: Tensor, shape: torch.Size, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        if not len(x):  # an empty micro-batch is no grid that CUDA can launch
            return F.layer_norm(x, shape, weight, bias, eps)
        return self.fused_layer_norm(x, weight, bias, shape, eps)

    def adam(self, groups: list[dict[str, Any]], **settings: float) -> torch.optim.Optimizer:
        """Returns a FusedAdam from which empty parameter groups are hidden during a step.

        ZeRO-3 steps once for each group, with the others emptied. Depending on its version, apex would count those
        steps, or crash.
        """
        optimizer = self.fused_adam(groups, adam_w_mode=True, **settings)
        everything = []  # the whole list of groups, during a step

        def hide_empty_groups(*_: object) -> None:
            everything.append(optimizer.param_groups)
            optimizer.param_groups = [group for group in optimizer.param_groups if group["params"]]

        optimizer.register_step_pre_hook(hide_empty_groups)
        optimizer.register_step_post_hook(lambda *_: setattr(optimizer, "param_groups", everything.pop()))
        return optimizer


def import_apex() -> Apex:
    """Imports apex, and raises unless its CUDA extensions are there.

    PyPI's `apex` is an unrelated package, and NVIDIA's can be installed without its extensions.
    """
    for extension in "amp_C", "fused_layer_norm_cuda":
        import_module(extension)
    layer_norm = import_module("apex.normalization.fused_layer_norm").fused_layer_norm_affine
    return Apex(import_module("apex.optimizers").FusedAdam, layer_norm)


def check_apex(device: torch.device, dtype: torch.dtype) -> str | None:
    """Returns why apex cannot be used, or None if it can.

    It runs the kernels, since a build for other GPUs imports without an error, and fails only then.
    """
    try:
        apex = import_apex()
    except (ImportError, AttributeError, OSError) as error:
        return f"its CUDA build cannot be imported ({error})"

    def results(layer_norm: Callable[..., Tensor], adam: Callable[..., torch.optim.Optimizer]) -> list[Tensor]:
        values = torch.linspace(-2, 2, 4 * 64, device=device).view(4, 64).sin()
        x, weight, bias = (each.to(dtype).clone().requires_grad_() for each in (values[:2], values[2], values[3]))
        out = layer_norm(x, x.shape[-1:], weight, bias, 1e-5)
        gradients = torch.autograd.grad(out, [x, weight, bias], values[2:].to(dtype))
        stepped = torch.nn.Parameter(values.clone())
        stepped.grad = values.cos()
        adam([{"params": [stepped]}], lr=0.5, weight_decay=0.5).step()
        return [each.detach().float() for each in (out, *gradients, stepped)]

    return check_kernels(
        lambda: max_relative_error(results(apex.layer_norm, apex.adam), results(F.layer_norm, torch.optim.AdamW)), dtype
    )
