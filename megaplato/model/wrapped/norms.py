"""Replaces a model's RMSNorms with torch's fused kernel, on a GPU.

transformers writes each out as six operators in float32, which move about ten times the bytes. Models differ in what
they call RMSNorm, as Gemma adds 1 to its weight. So only a layer that is seen to compute the plain one is replaced.
"""

from collections.abc import Callable
from functools import partial
from inspect import signature
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn import functional as F


def fuse_norms(network: nn.Module) -> None:
    """Patches every plain RMSNorm of `network`. Call it before freezing, while their weights are still parameters."""
    for module in network.modules():
        eps = getattr(module, "variance_epsilon", None)
        if isinstance(eps, float) and _is_plain_rms_norm(module, eps):
            module.forward = partial(_rms_norm, module, module.forward)


def _is_plain_rms_norm(module: Any, eps: float) -> bool:
    is_bare = module.state_dict().keys() == {"weight"} and module.weight.ndim == 1
    if not (is_bare and type(module).__name__.endswith("RMSNorm") and len(signature(module.forward).parameters) == 1):
        return False
    draws = torch.randn(3, len(module.weight), generator=torch.Generator().manual_seed(0), device="cpu")
    weight, x = draws[0], draws[None, 1:] * eps**0.5  # so small that it matters where eps is added
    found = functional_call(module, {"weight": weight}, (x,))
    return torch.allclose(found, F.rms_norm(x, weight.shape, weight, eps), atol=1e-5)


def _rms_norm(module: Any, own: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    weight = module.weight
    if x.is_cuda and x.dtype == weight.dtype:
        return F.rms_norm(x, weight.shape, weight, module.variance_epsilon)
    return own(x)
