"""Allocates the tensors to which the backends write the gradients of q, k and v."""

from torch import Tensor


def empty_gradients(q: Tensor, k: Tensor) -> tuple[Tensor, ...]:
    """Returns uninitialised dq, dk and dv. Those with the same rows are column slices of one tensor.

    The backward pass of the projection then needs one matmul for all of them, and no concatenation.
    """
    rows, kv_heads, size = k.shape
    if len(q) == rows:
        return k.new_empty(rows, q.size(1) + 2 * kv_heads, size).split([q.size(1), kv_heads, kv_heads], 1)
    return q.new_empty(q.shape), *k.new_empty(rows, 2 * kv_heads, size).chunk(2, 1)
