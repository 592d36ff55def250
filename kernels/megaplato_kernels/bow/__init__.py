"""The bag-of-words loss from one row of logits a sample: size of bag x log-sum-exp - the bag's sum."""

from torch import Tensor

from ..backends import Backend, fastest_backend
from .bags import Bags
from .pytorch import pytorch_bag_terms


def bag_terms(logits: Tensor, bags: Bags, first_id: int = 0, backend: Backend | None = None) -> tuple[Tensor, Tensor]:
    """Each row's log-sum-exp and the sum of its bag's logits, in float32.

    The columns are the ids from `first_id` on, and other ids add nothing. So the terms of the parts of a split
    vocabulary combine into the whole's.
    """
    if len(bags) and (backend or fastest_backend(logits)) == "fused":
        from .fused import fused_bag_terms  # Triton is absent from CPU installs

        return fused_bag_terms(logits, bags, first_id)
    return pytorch_bag_terms(logits, bags, first_id)
