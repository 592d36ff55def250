"""Stores a base's tensors, which have no gradient and so need no optimiser.

A matrix may be stored quantised, or in a lower precision than the compute dtype, or sharded over ZeRO's shard group. It
is then rebuilt in full for the forward pass, dropped, and rebuilt for the backward pass.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from megaplato.model.wrapped.quantising import dequantise, quantise
from megaplato.parallel.layers import linear_forward
from megaplato_kernels.linear import input_gradient

TensorGetter = Callable[[], Tensor]  # returns a full tensor, in any floating-point dtype


def store_unsharded(tensor: Tensor) -> TensorGetter:
    return lambda: tensor


def store(tensor: Tensor, device: torch.device, group: dist.ProcessGroup | None) -> TensorGetter:
    """Stores a tensor on `device`, and returns its getter.

    With a `group`, only this rank's shard is stored, and all the group's ranks must call the getter together.
    """
    if group is None or group.size() == 1:
        return store_unsharded(tensor.to(device, copy=True))  # or it might stay a view of its file
    shape, size, ranks = tensor.shape, tensor.numel(), group.size()
    shard = torch.zeros(-(-size // ranks), dtype=tensor.dtype, device=device)
    own = tensor.reshape(-1)[group.rank() * len(shard) :][: len(shard)]
    shard[: len(own)] = own

    def gathered() -> Tensor:
        whole = shard.new_empty(ranks * len(shard))
        dist.all_gather_into_tensor(whole, shard, group=group)
        return whole[:size].view(shape)

    return gathered


def store_quantised(tensor: Tensor, kind: str, device: torch.device, group: dist.ProcessGroup | None) -> TensorGetter:
    """Quantises and stores a tensor, and returns its getter. Sharding comes last, so the codes do not depend on it."""
    is_whole = group is None or group.size() == 1  # then a copy would only leave a hole in a CPU's heap
    parts = quantise(tensor, kind, device)
    codes, scales = (store_unsharded(part) if is_whole else store(part, device, group) for part in parts)
    shape = tuple(tensor.shape)
    return lambda: dequantise(codes(), scales(), kind, shape)


def freeze(module: nn.Module, attribute: str, getter: TensorGetter, dtype: torch.dtype) -> None:
    """Replaces a module's tensor with a property that returns the full tensor in `dtype`."""

    def value(_module: nn.Module) -> Tensor:
        tensor = getter()
        return tensor.to(dtype) if tensor.is_floating_point() else tensor

    delattr(module, attribute)
    module.__class__ = type(type(module).__name__, (type(module),), {attribute: property(value)})


def use_frozen_linear(module: nn.Module, getter: TensorGetter, *, is_transposed: bool) -> None:
    """Has a frozen linear layer save nothing for the backward pass, which calls the getter again."""
    module.forward = partial(_frozen_linear, module, (lambda: getter().T) if is_transposed else getter)


def _frozen_linear(module: Any, getter: TensorGetter, x: Tensor) -> Tensor:
    return _FrozenLinear.apply(x.reshape(-1, x.size(-1)), getter, module.bias).view(*x.shape[:-1], -1)


class _FrozenLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, getter: TensorGetter, bias: Tensor | None) -> Tensor:
        ctx.getter = getter
        return linear_forward(x, getter().to(x.dtype), bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return input_gradient(grad.contiguous(), ctx.getter().to(grad.dtype)), None, None
