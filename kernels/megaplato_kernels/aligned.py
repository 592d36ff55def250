"""The output layer's three matmuls. On a CPU, or if the vocabulary's size is a multiple of 8, they are linear.py's.

cuBLAS's fast kernels need the length of each matrix's rows, and the distance between them, to be multiples of 16
bytes. A row of logits over GPT-2's 50,257 ids has neither. So the rows are set slightly apart, and each matmul is cut
in two along the vocabulary. The table is not copied or padded.

    a row of logits:  | main part: 50,256 ids | remainder: 1 id | gap: 7 elements, never read or written |
"""

from typing import Any

import torch
from torch import Tensor

from . import linear

MULTIPLE = 8  # elements, which are 16 bytes in bf16 and fp16


def is_needed(table: Tensor) -> bool:
    return not table.is_cpu and len(table) % MULTIPLE != 0


def _parts(ids: int) -> tuple[slice, slice]:
    """Returns the main part of a vocabulary, and the remainder."""
    main = ids - ids % MULTIPLE
    return slice(0, main), slice(main, ids)


def empty_logits(x: Tensor, table: Tensor) -> Tensor:
    """Returns [rows of `x`, ids] in the type of `x`, with a gap after each row if one is needed."""
    ids = len(table)
    gap = -ids % MULTIPLE if is_needed(table) else 0
    return x.new_empty_strided((len(x), ids), (ids + gap, 1))


def like_logits(grad: Tensor, x: Tensor, table: Tensor) -> Tensor:
    """Returns the logits' gradient in the type of `x`, and aligned. The Triton kernel's needs no copy."""
    if not is_needed(table):
        return grad.to(x.dtype)
    if grad.dtype == x.dtype and grad.stride(0) % MULTIPLE == 0 and grad.stride(1) == 1:
        return grad
    return empty_logits(x, table).copy_(grad)


def scores(x: Tensor, table: Tensor, bias: Tensor | None) -> Tensor:
    """Returns x @ table.T + bias, with no gradient, for a table that `is_needed` holds of."""
    logits = empty_logits(x, table)
    for ids in _parts(len(table)):
        if bias is None:
            torch.mm(x, table[ids].T, out=logits[:, ids])
        else:
            torch.addmm(bias[ids], x, table[ids].T, out=logits[:, ids])
    return logits


def input_gradient(grad: Tensor, table: Tensor) -> Tensor:
    """Returns grad @ table. The remainder goes first, so that the main part's sum is rounded only once."""
    if not is_needed(table):
        return linear.input_gradient(grad, table)
    main, remainder = _parts(len(table))
    dx = grad[:, remainder] @ table[remainder]
    return torch.addmm(dx, grad[:, main], table[main], out=dx)


def table_gradient(grad: Tensor, x: Tensor, d_table: Tensor, *, adds: bool) -> None:
    """Writes grad.T @ x to `d_table`, or adds it."""
    product = linear.add_weight_gradient if adds else linear.write_weight_gradient
    for ids in _parts(len(d_table)) if is_needed(d_table) else [slice(None)]:
        product(grad[:, ids], x, d_table[ids])


class AlignedLinear(torch.autograd.Function):
    """`scores` with its gradients."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, table: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, table)
        return scores(x, table, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        x, table = ctx.saved_tensors
        grad = like_logits(grad, x, table)
        d_table = table.new_empty(table.shape)
        table_gradient(grad, x, d_table, adds=False)
        return input_gradient(grad, table), d_table, grad.sum(0) if ctx.needs_input_grad[2] else None
