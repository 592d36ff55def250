"""The bag-of-words terms in PyTorch, for any device. Autograd's own would make several more passes over the logits."""

from typing import Any

import torch
from torch import Tensor

from .bags import Bags


class _BagTerms(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, bags: Bags, first_id: int) -> tuple[Tensor, Tensor]:
        columns = bags.ids - first_id
        is_here = (columns >= 0) & (columns < logits.size(1))
        places = bags.rows * logits.size(1) + columns * is_here
        softmax = logits.softmax(1)
        ctx.save_for_backward(softmax, places, is_here, bags.rows)
        # The largest probability is exp(largest logit - log-sum-exp), and cannot underflow.
        log_sums = logits.amax(1) - softmax.amax(1).log()
        return log_sums, logits.new_zeros(len(bags)).index_add_(0, bags.rows, logits.flatten()[places] * is_here)

    @staticmethod
    def backward(ctx: Any, d_log_sums: Tensor, d_sums: Tensor) -> tuple[Tensor, None, None]:
        softmax, places, is_here, rows = ctx.saved_tensors
        d_logits = softmax * d_log_sums[:, None]
        d_logits.view(-1).index_add_(0, places, d_sums[rows] * is_here)
        return d_logits, None, None


def pytorch_bag_terms(logits: Tensor, bags: Bags, first_id: int) -> tuple[Tensor, Tensor]:
    return _BagTerms.apply(logits.float(), bags, first_id)
