"""The bag-of-words terms in PyTorch, for any device.

The backward pass is written out, because autograd's would make several more passes over the logits.
"""

from typing import Any

import torch
from torch import Tensor

from .bags import Bags


class _BagTerms(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, bags: Bags, first_id: int) -> tuple[Tensor, Tensor]:
        # For each id of each bag: its column, whether these logits have that column, and its index in them.
        columns = bags.ids - first_id
        is_here = (columns >= 0) & (columns < logits.size(1))
        flat_indices = bags.rows * logits.size(1) + columns * is_here
        softmax = logits.softmax(1)
        ctx.save_for_backward(softmax, flat_indices, is_here, bags.rows)
        # The largest probability is exp(largest logit - log-sum-exp), and cannot underflow.
        lse = logits.amax(1) - softmax.amax(1).log()
        sums = logits.new_zeros(len(bags)).index_add_(0, bags.rows, logits.flatten()[flat_indices] * is_here)
        return lse, sums

    @staticmethod
    def backward(ctx: Any, d_lse: Tensor, d_sums: Tensor) -> tuple[Tensor, None, None]:
        softmax, flat_indices, is_here, rows = ctx.saved_tensors
        # A log-sum-exp's gradient is the softmax. A sum's is 1 for each time that an id is in the bag.
        d_logits = softmax * d_lse[:, None]
        d_logits.view(-1).index_add_(0, flat_indices, d_sums[rows] * is_here)
        return d_logits, None, None


def pytorch_bag_terms(logits: Tensor, bags: Bags, first_id: int) -> tuple[Tensor, Tensor]:
    """Implements `bag_terms`, in float32."""
    return _BagTerms.apply(logits.float(), bags, first_id)
