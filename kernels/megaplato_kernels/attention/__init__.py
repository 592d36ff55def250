"""Attention over packed samples, under the prefix mask or the tree mask.

A micro-batch has no batch axis and no padding. Its samples are concatenated, with a row for each token, and a `Packing`
says where each one lies. `q` and the output are [queries, heads, size], and `k` and `v` are [keys, kv heads, size].

In grouped-query attention, each head of k and v serves a group of consecutive heads of q. Every backend treats the
heads of a token's group as consecutive queries of one head. So keys and values are never copied, a tile of them is read
once for the whole group, and their gradients need no further sum.

A token sees only its own sample. Under the prefix mask it sees the whole prefix, which is the context, and the tokens
of the reply up to itself. Under the tree mask it sees itself and its ancestors. On the left is a sample with a prefix
of 3. On the right are 2 tokens with two branches of 2 below them, laid out depth first.

               keys           keys
    queries    x x x . . .    x . . . . .
               x x x . . .    x x . . . .
               x x x . . .    x x x . . .
               x x x x . .    x x x x . .
               x x x x x .    x x . . x .
               x x x x x x    x x . . x x
    first      0 0 0 3 4 5    0 1 2 3 4 5
    end        6 6 6 6 6 6    6 6 4 4 6 6

In both, the queries that see a key are consecutive, so every backend takes the mask as two numbers a key. That stays
true when only some tokens have queries, as in the model's last layer.

    packing.py    where the samples lie, and the mask
    scoring.py    a model's softmax scale, sliding window, soft cap and attention sinks
    window.py     the mask under a sliding window
    tiles.py      which tiles of the mask are not empty
    vector.py     the backend "cpu": flash attention, by vector/attention.c
    blocks.py     the same backend where there is no compiler: PyTorch, a block of queries at a time
    batched.py    the backend "batched": padded batches in plain PyTorch, for any device
    fused.py      the backend "fused": flash attention on a GPU, by triton_kernels.py
    gradients.py  allocates the gradients of q, k and v
    reference.py  the reference implementation, with one dense mask
    check.py      the comparison of a backend with that reference
"""

from torch import Tensor

from ..backends import Backend, fastest_backend
from ..vector import kernels
from .batched import batched_attention
from .blocks import cpu_attention
from .fused import fused_attention, head_sizes
from .packing import Packing
from .scoring import PLAIN, ScoringOptions, for_backends
from .vector import vector_attention
from .window import windowed


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    packing: Packing,
    rate: float = 0.0,
    seed: int = 0,
    backend: Backend | None = None,
    scoring: ScoringOptions = PLAIN,
) -> Tensor:
    """Returns softmax(q k^T / sqrt(size)) v for each sample and head, under the packing's mask.

    `q` is [queries, heads, size], `k` and `v` are [keys, kv heads, size], and the result has the shape of `q`.
    `scoring` can change the scale, and add a window, a soft cap or sinks. `rate` is the dropout rate of the attention
    weights. The same seed drops the same weights on the same backend, which by default is the device's fastest. Head
    sizes that the "fused" backend does not support fall back to "batched".
    """
    if q.size(0) == 0:
        # The empty result must still depend on every input: ZeRO needs every replica to produce every gradient.
        return q + sum(each.sum() for each in (k, v, scoring.sinks) if each is not None)
    backend = backend or fastest_backend(q)
    group = q.size(1) // k.size(1)
    settings = windowed(packing.grouped(group), scoring.window), rate, seed, for_backends(scoring, q, group)
    if backend == "fused" and q.size(2) in head_sizes(q.dtype):  # Its kernels read grouped heads in place.
        return fused_attention(q, k, v, *settings)
    if backend == "cpu" and kernels("attention", q.dtype):  # So do the C kernels.
        return vector_attention(q, k, v, *settings)
    attend = cpu_attention if backend == "cpu" else batched_attention
    if group == 1:
        return attend(q, k, v, *settings)
    out = attend(q.unflatten(1, (-1, group)).transpose(1, 2).flatten(0, 1), k, v, *settings)
    return out.unflatten(0, (-1, group)).transpose(1, 2).flatten(1, 2)
