"""The output layer's three matmuls, for a vocabulary whose size is not a multiple of 8.

cuBLAS's fast kernels need the length of each matrix's rows, and the distance between them, to be multiples of 16 bytes.
A row of logits over GPT-2's 50,257 ids has neither. So the logits get a slightly larger row stride, and each matmul is
split in two along the vocabulary. The weight is not copied or padded. A CPU, and any other vocabulary, uses linear.py's
matmuls.

    a row of logits:  | main part: 50,256 ids | remainder: 1 id | gap: 7 elements, never read or written |
"""

from typing import Any

import torch
from torch import Tensor

from . import linear

MULTIPLE = 8  # elements, which are 16 bytes in bf16 and fp16


def is_needed(weight: Tensor) -> bool:
    return not weight.is_cpu and len(weight) % MULTIPLE != 0


def _parts(ids: int) -> tuple[slice, slice]:
    """Splits a vocabulary of `ids` tokens into its aligned main part and the remainder."""
    main = ids - ids % MULTIPLE
    return slice(0, main), slice(main, ids)


def empty_logits(x: Tensor, weight: Tensor) -> Tensor:
    """Allocates logits of [tokens, vocabulary] in the dtype of `x`, with a gap after each row if one is needed."""
    ids = len(weight)
    gap = -ids % MULTIPLE if is_needed(weight) else 0
    return x.new_empty_strided((len(x), ids), (ids + gap, 1))


def aligned_gradient(grad: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    """Returns the logits' gradient, aligned and in the dtype of `x`. One from the Triton kernel needs no copy."""
    if not is_needed(weight):
        return grad.to(x.dtype)
    if grad.dtype == x.dtype and grad.stride(0) % MULTIPLE == 0 and grad.stride(1) == 1:
        return grad
    return empty_logits(x, weight).copy_(grad)


def linear_forward(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Returns x @ weight.T + bias, outside autograd. Call it only if `is_needed(weight)`."""
    logits = empty_logits(x, weight)
    for ids in _parts(len(weight)):
        if bias is None:
            torch.mm(x, weight[ids].T, out=logits[:, ids])
        else:
            torch.addmm(bias[ids], x, weight[ids].T, out=logits[:, ids])
    return logits


def input_gradient(grad: Tensor, weight: Tensor) -> Tensor:
    """Returns grad @ weight. The remainder goes first, so that the main part's sum is rounded only once."""
    if not is_needed(weight):
        return linear.input_gradient(grad, weight)
    main, remainder = _parts(len(weight))
    dx = grad[:, remainder] @ weight[remainder]
    return torch.addmm(dx, grad[:, main], weight[main], out=dx)


def weight_gradient(grad: Tensor, x: Tensor, d_weight: Tensor, *, adds: bool) -> None:
    """Writes grad.T @ x to `d_weight`, or accumulates it there if `adds`."""
    matmul = linear.add_weight_gradient if adds else linear.write_weight_gradient
    for ids in _parts(len(d_weight)) if is_needed(d_weight) else [slice(None)]:
        matmul(grad[:, ids], x, d_weight[ids])


class AlignedLinear(torch.autograd.Function):
    """Wraps `linear_forward` and its gradients for autograd."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return linear_forward(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        x, weight = ctx.saved_tensors
        grad = aligned_gradient(grad, x, weight)
        d_weight = weight.new_empty(weight.shape)
        weight_gradient(grad, x, d_weight, adds=False)
        return input_gradient(grad, weight), d_weight, grad.sum(0) if ctx.needs_input_grad[2] else None
