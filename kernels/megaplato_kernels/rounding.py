"""Rounds trained weights to bf16 without undoing their training.

A fine-tune starts from weights that are exact in bf16, and moves most of them by less than half of that type's spacing.
Rounding to the nearest would put those back where they began. Here each gap between two values of bf16 has its own
threshold, and the thresholds are spread evenly. So of the weights that have moved a tenth of the way, a tenth are
rounded all the way, and the sums in a matmul keep the change.

The result depends on the value alone. So it is the same on every layout of ranks, and after resuming.
"""

import torch
from torch import Tensor

_GOLDEN = 40503  # 2**16 over the golden ratio, whose multiples lie most evenly
_AT_ONCE = 2**18  # elements, so that the steps below stay in the CPU's cache


def dithered_bf16(tensor: Tensor, out: Tensor | None = None) -> Tensor:
    """Rounds each element to one of its two neighbours in bf16, unless it is exact. `out` must be contiguous."""
    out = tensor.new_empty(tensor.shape, dtype=torch.bfloat16) if out is None else out
    runs = tensor.detach().reshape(-1).split(_AT_ONCE), out.view(-1).view(torch.int16).split(_AT_ONCE)
    for run, rounded in zip(*runs, strict=True):
        bits = run.float().view(torch.int32)
        thresholds = (bits >> 16).mul_(_GOLDEN).bitwise_and_(0xFFFF)
        rounded.copy_(thresholds.add_(bits).bitwise_right_shift_(16))
    return out
