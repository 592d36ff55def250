"""The bag-of-words (BOW) loss, which has a latent model predict every token of a reply, in no order.

Each sample has one row of logits, so `logits` is [samples, vocabulary], and one bag: the ids of its reply. Its loss is
the sum of the cross-entropies of the bag's ids, all under that one row. A naive implementation copies the row for each
id, into a tensor of [ids in all the bags, vocabulary]. But the sum is just

    size of the bag x logsumexp(row) - the sum of the row's logits at the bag's ids

so `bag_terms` returns the log-sum-exp and that sum, each [samples], and the caller combines them.

    bags.py            the bags, concatenated
    pytorch.py         the terms in PyTorch, for any device
    fused.py           the terms by kernels: triton_kernels.py on a GPU, and vector/bow.c on a CPU
    check.py           the naive implementation, and the comparison of a backend with it
"""

from torch import Tensor

from ..backends import Backend, fastest_backend
from ..vector import kernels
from .bags import Bags
from .fused import fused_bag_terms
from .pytorch import pytorch_bag_terms


def bag_terms(logits: Tensor, bags: Bags, first_id: int = 0, backend: Backend | None = None) -> tuple[Tensor, Tensor]:
    """Returns each row's log-sum-exp, and the sum of its logits at its bag's ids. Both are [samples], in float32.

    `logits` is [samples, columns], and may be one rank's part of the vocabulary: column c is the id `first_id` + c.
    Ids outside that part add nothing, so the terms of the parts can be combined into those of the whole.
    The backend is by default the device's fastest.
    """
    backend = backend or fastest_backend(logits)
    c_kernels = kernels("bow", logits.dtype) if backend == "cpu" else None
    if len(bags) and (c_kernels or backend == "fused"):
        return fused_bag_terms(logits, bags, first_id, c_kernels)
    return pytorch_bag_terms(logits, bags, first_id)
