"""Concatenates tensors along their columns, without a copy if they are already adjacent in memory."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor


def cat_columns(parts: Sequence[Tensor]) -> Tensor:
    """Returns a contiguous `torch.cat(parts, 1)`. If the parts are the slices of one such tensor, it returns a view.

    That is the usual case: q, k and v come out of one matmul, and their gradients go into one.
    """
    first = parts[0]
    shape = (len(first), sum(part.size(1) for part in parts), *first.shape[2:])
    strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    offset = first.storage_offset()
    for part in parts:
        shares_memory = part.untyped_storage() is first.untyped_storage()
        if not (shares_memory and part.storage_offset() == offset and part.stride() == strides):
            return torch.cat(list(parts), 1)
        offset += part.size(1) * strides[1]
    return first.as_strided(shape, strides)
