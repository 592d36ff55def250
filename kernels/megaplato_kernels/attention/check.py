"""Compares a backend with the reference: in the tests, and once at the start of every run on a GPU."""

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from . import Backend, attention
from .packing import Packing
from .reference import reference_attention

TOLERANCES = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def dropout_kept(q: Tensor, packing: Packing, rate: float, seed: int, backend: Backend) -> Tensor:
    """The weights that a backend keeps, [heads, queries, keys], read off its outputs for one-hot values."""
    _, heads, size = q.shape
    index = torch.cat([torch.arange(span.keys) for span in packing.spans]).to(q.device)
    found = []
    for first in range(0, max(span.keys for span in packing.spans), size):
        v = one_hot(index % size, size) * (index // size == first // size)[:, None]
        v = v[:, None].repeat(1, heads, 1).to(q.dtype)
        found.append(attention(torch.zeros_like(q), v, v, packing, rate, seed, backend) > 0)
    return torch.cat(found, -1)[..., index].transpose(0, 1)


def largest_error(backend: Backend, packing: Packing, heads: int, size: int, dtype: torch.dtype, rate: float) -> float:
    """The worst error of the output and the three gradients on random input, relative to their size."""
    generator, seed = torch.Generator().manual_seed(0), 1234
    queries, keys = sum(span.queries for span in packing.spans), sum(span.keys for span in packing.spans)
    q, k, v, d_out = (
        torch.randn(rows, heads, size, generator=generator).to(packing.table.device, dtype)
        for rows in (queries, keys, keys, queries)
    )
    factors = dropout_kept(q, packing, rate, seed, backend).double() / (1 - rate) if rate else 1.0
    exact = [x.double().requires_grad_() for x in (q, k, v)]
    expected = reference_attention(exact[0], exact[1], exact[2], packing, factors)
    out = attention(q.requires_grad_(), k.requires_grad_(), v.requires_grad_(), packing, rate, seed, backend)

    wanted = [expected, *torch.autograd.grad(expected, exact, d_out.double())]
    got = [out, *torch.autograd.grad(out, (q, k, v), d_out)]
    errors = [(a - b).abs().max() / b.abs().max().clamp(min=1) for a, b in zip(got, wanted, strict=True)]
    return torch.stack(errors).nan_to_num(torch.inf).max().item()


def fused_fault(device: torch.device, heads: int, size: int, dtype: torch.dtype, rate: float) -> str | None:
    """Why the kernels must not be used with these settings, or None if they work."""
    packing = Packing.of(lengths=[1, 70, 33, 64], prefixes=[0, 40, 33, 0], queries=[1, 70, 5, 64]).to(device)
    try:
        # Validation runs without dropout, which is another kernel.
        error = max(largest_error("fused", packing, heads, size, dtype, each) for each in {0.0, rate})
    except Exception as failure:  # Triton, its compiler and the driver each raise their own kinds
        last_line = str(failure).strip().rpartition("\n")[2]
        return f"they failed to compile or run ({type(failure).__name__}: {last_line})"
    return f"they differ from the reference by {error:.1e}" if error > TOLERANCES[dtype] else None
