"""The output layer's three matmuls on a GPU, for a vocabulary whose size is not a multiple of 8.

cuBLAS's fast kernels need the length of each matrix's rows, and the distance between them, to be multiples of 16
bytes. A row of logits over Qwen's 151,669 ids has neither. So the rows are set slightly apart, and each matmul is cut
in two along the vocabulary. The table is not copied or padded.

    a row of logits:  | main part: 151,664 ids | remainder: 5 ids | gap: 3 elements, never read or written |
"""

from typing import Any

import torch
from torch import Tensor

from .linear import write_weight_gradient

MULTIPLE = 8  # elements, which are 16 bytes in bf16 and fp16


def is_needed(table: Tensor) -> bool:
    return not table.is_cpu and len(table) % MULTIPLE != 0


def parts(ids: int) -> tuple[slice, slice]:
    """Returns the main part of a vocabulary, and the remainder."""
    main = ids - ids % MULTIPLE
    return slice(0, main), slice(main, ids)


def empty_logits(x: Tensor, ids: int) -> Tensor:
    """Returns [rows of `x`, ids] in the type of `x`, with a gap after each row."""
    return x.new_empty_strided((len(x), ids), (ids + -ids % MULTIPLE, 1))


def like_logits(grad: Tensor, x: Tensor) -> Tensor:
    """Returns the logits' gradient laid out as by `empty_logits`. The Triton kernel's needs no copy."""
    if grad.dtype == x.dtype and grad.stride(0) % MULTIPLE == 0 and grad.stride(1) == 1:
        return grad
    return empty_logits(x, grad.size(1)).copy_(grad)


def scores(x: Tensor, table: Tensor, bias: Tensor | None) -> Tensor:
    """Returns x @ table.T + bias, with no gradient."""
    logits = empty_logits(x, len(table))
    for ids in parts(len(table)):
        if bias is None:
            torch.mm(x, table[ids].T, out=logits[:, ids])
        else:
            torch.addmm(bias[ids], x, table[ids].T, out=logits[:, ids])
    return logits


def input_gradient(grad: Tensor, table: Tensor) -> Tensor:
    """Returns grad @ table. The remainder goes first, so that the main part's sum is rounded only once."""
    main, remainder = parts(len(table))
    dx = grad[:, remainder] @ table[remainder]
    return torch.addmm(dx, grad[:, main], table[main], out=dx)


class AlignedLinear(torch.autograd.Function):
    """`scores` with its gradients, for the bag-of-words head."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, table: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, table)
        return scores(x, table, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        x, table = ctx.saved_tensors
        grad = like_logits(grad, x)
        d_table = table.new_empty(table.shape)
        for ids in parts(len(table)):
            write_weight_gradient(grad[:, ids], x, d_table[ids])
        return input_gradient(grad, table), d_table, grad.sum(0) if ctx.needs_input_grad[2] else None
