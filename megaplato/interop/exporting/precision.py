"""Keeps a conversion to a narrower dtype from writing infinite weights."""

import torch
from torch import Tensor

from megaplato.errors import UserError


def check_range(tensor: Tensor, name: str, limit: float) -> None:
    """Refuses a tensor that has a magnitude above `limit`, or that is not finite to begin with."""
    if not tensor.numel():
        return
    largest = torch.stack(tensor.aminmax()).abs().max()  # with no copy of the tensor
    if not largest.isfinite():
        raise UserError(
            f"The tensor {name} holds NaN or infinite values, as after a training that diverged. Export an earlier "
            "checkpoint."
        )
    if float(largest) > limit:
        raise UserError(
            f"The tensor {name} reaches {float(largest):.4g}, which would become infinite in a type that ends at "
            f"{limit:.5g}. Export with --dtype bf16 or fp32."
        )
