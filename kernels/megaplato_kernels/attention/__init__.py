"""Attention over packed samples under the prefix mask."""

from torch import Tensor

from ..backends import Backend, fastest_backend
from .batched import batched_attention
from .cpu import cpu_attention
from .packing import Packing


def attention(
    q: Tensor, k: Tensor, v: Tensor, packing: Packing, rate: float = 0.0, seed: int = 0, backend: Backend | None = None
) -> Tensor:
    """q is [queries, heads, size], k and v are [keys, heads, size], and `rate` of the weights are dropped.

    The same seed drops the same weights on the same backend, which by default is the device's fastest.
    """
    if q.size(0) == 0:
        # Still a function of k and v: ZeRO needs every replica to produce every gradient.
        return q + (k.sum() + v.sum())
    backend = backend or fastest_backend(q)
    if backend == "fused":
        from .fused import fused_attention  # Triton is absent from CPU installs

        return fused_attention(q, k, v, packing, rate, seed)
    return (cpu_attention if backend == "cpu" else batched_attention)(q, k, v, packing, rate, seed)
