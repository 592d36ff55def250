"""Compares a backend with the reference: in the tests, and once at the start of every run on a GPU."""

from itertools import product

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import one_hot

from ..backends import Backend, check_kernels, max_relative_error
from . import attention
from .fused import head_sizes
from .packing import Packing
from .reference import dense_mask, reference_attention
from .scoring import PLAIN, ScoringOptions


def dropout_kept(
    q: Tensor, packing: Packing, rate: float, seed: int, backend: Backend, group: int = 1, window: int | None = None
) -> Tensor:
    """Returns which attention weights a backend's dropout keeps, as booleans of [heads, queries, keys].

    No backend returns its mask, so it is inferred from the outputs. With queries of zero, all the keys that a query
    sees get equal weight. If key j's value is 1 in column j and 0 elsewhere, the output's column j is positive exactly
    where that key was kept. A head has only `size` columns, so this takes one call for every `size` keys.

    The result is meaningful only where the query can see the key.
    """
    _, heads, size = q.shape
    # Each key's index within its own sample.
    index = torch.cat([torch.arange(span.keys) for span in packing.spans]).to(q.device)
    found = []
    for first in range(0, max(span.keys for span in packing.spans), size):
        v = one_hot(index % size, size) * (index // size == first // size)[:, None]
        v = v[:, None].repeat(1, heads // group, 1).to(q.dtype)
        found.append(
            attention(torch.zeros_like(q), v, v, packing, rate, seed, backend, ScoringOptions(window=window)) > 0
        )
    return torch.cat(found, -1)[..., index].transpose(0, 1)


def max_error(
    backend: Backend,
    packing: Packing,
    heads: int,
    size: int,
    dtype: torch.dtype,
    rate: float,
    group: int = 1,
    scoring: ScoringOptions = PLAIN,
) -> float:
    """Returns the largest relative error of the output and all gradients, on random inputs.

    `group` heads of q share each head of k and v.
    """
    generator = torch.Generator().manual_seed(0)
    seed = 1234
    queries = sum(span.queries for span in packing.spans)
    keys = sum(span.keys for span in packing.spans)
    q, k, v, d_out = (
        torch.randn(*shape, size, generator=generator).to(packing.span_tensor.device, dtype)
        for shape in ((queries, heads), (keys, heads // group), (keys, heads // group), (queries, heads))
    )
    factors: Tensor | float = 1.0
    if rate:
        kept = dropout_kept(q, packing, rate, seed, backend, group, scoring.window)
        # The reference borrows the backend's mask, and so would agree with a wrong one. The share that the mask keeps
        # is therefore checked here, to six standard deviations.
        visible = kept[:, dense_mask(packing, scoring.window).to(kept.device)].double()
        if abs(visible.mean().item() - (1 - rate)) > 3 / visible.numel() ** 0.5:
            return torch.inf
        factors = kept.double() / (1 - rate)
    inputs = [x.detach().requires_grad_() for x in (q, k, v, scoring.sinks) if x is not None]
    exact = [x.detach().double().requires_grad_() for x in inputs]
    own, exact_own = (scoring if scoring.sinks is None else scoring._replace(sinks=x[3]) for x in (inputs, exact))
    expected = reference_attention(exact[0], exact[1], exact[2], packing, factors, exact_own)
    out = attention(inputs[0], inputs[1], inputs[2], packing, rate, seed, backend, own)

    wanted = [expected, *torch.autograd.grad(expected, exact, d_out.double())]
    got = [out, *torch.autograd.grad(out, inputs, d_out)]
    return max_relative_error(got, wanted)


def _test_scoring(scoring: ScoringOptions, heads: int, device: torch.device) -> ScoringOptions:
    """Returns options that select the same kernels as `scoring`, with values that matter on short random inputs."""
    sinks = torch.randn(heads, generator=torch.Generator().manual_seed(0)) + 2
    return ScoringOptions(
        window=None if scoring.window is None else 24,
        cap=None if scoring.cap is None else 2.0,
        sinks=None if scoring.sinks is None else sinks.to(device),
    )


def check_fused(
    device: torch.device,
    heads: int,
    size: int,
    dtype: torch.dtype,
    rate: float,
    group: int = 1,
    scoring: ScoringOptions = PLAIN,
) -> str | None:
    """Tests the Triton kernels with a run's settings. Returns None if they work, and otherwise the reason."""
    if size not in (sizes := head_sizes(dtype)):
        name = str(dtype).removeprefix("torch.")
        return (
            f"they take heads of size {', '.join(map(str, sizes))} in {name}, not {size}"
            if sizes
            else f"they do not take {name}"
        )
    # The last layer has fewer queries, validation has no dropout, and a window leaves gaps only after a fork. Each
    # of these compiles to a different kernel.
    forked = Packing.of_trees(np.repeat([150, 130, 150], [10, 120, 20]))
    packings = [Packing.of([1, 70, 33, 64], [0, 40, 33, 0]), forked.for_queries(np.arange(2, 150))]
    if scoring.window is not None:
        packings.append(forked)
    test_scoring = _test_scoring(scoring, heads, device)
    cases = product(packings, {0.0, rate})
    errors = (max_error("fused", one.to(device), heads, size, dtype, each, group, test_scoring) for one, each in cases)
    return check_kernels(lambda: max(errors), dtype)
