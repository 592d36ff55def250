"""Compares a backend with the reference: in the tests, and once at the start of every run on a GPU."""

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from ..backends import Backend, check_kernels, max_relative_error
from . import bag_terms
from .bags import Bags


def reference_losses(logits: Tensor, bags: Bags) -> Tensor:
    """Returns each row's loss, computed naively from a copy of the row for every token of its bag."""
    losses = cross_entropy(logits[bags.rows], bags.ids, reduction="none")
    return losses.new_zeros(len(bags)).index_add(0, bags.rows, losses)


def max_error(backend: Backend, bags: Bags, vocab_size: int, dtype: torch.dtype, parts: int) -> float:
    """Returns the largest error of the losses and their gradient, with the vocabulary split into `parts`."""
    generator = torch.Generator().manual_seed(0)
    device = bags.ids.device
    logits = (4 * torch.randn(len(bags), vocab_size, generator=generator)).to(device, dtype).requires_grad_()
    d_losses = torch.rand(len(bags), generator=generator).to(device)

    # The reference, in float64.
    exact = logits.detach().double().requires_grad_()
    expected = reference_losses(exact, bags)
    wanted = [expected, *torch.autograd.grad(expected, exact, d_losses.double())]

    # The backend, on one part of the vocabulary at a time, as the ranks of a tensor group run it.
    width = -(-vocab_size // parts)
    terms = [bag_terms(logits[:, first : first + width], bags, first, backend) for first in range(0, vocab_size, width)]
    lse, sums = map(torch.stack, zip(*terms, strict=True))  # each [parts, samples]
    losses = bags.offsets.diff() * lse.logsumexp(0) - sums.sum(0)
    got = [losses, *torch.autograd.grad(losses, logits, d_losses)]
    return max_relative_error(got, wanted)


def check_fused(device: torch.device, vocab_size: int, dtype: torch.dtype, parts: int) -> str | None:
    """Tests the Triton kernels with a run's settings. Returns None if they work, and otherwise the reason."""
    bags = Bags.of([[0], [5, 5, vocab_size - 1], [], [7 * i % vocab_size for i in range(70)]]).to(device)
    return check_kernels(lambda: max_error("fused", bags, vocab_size, dtype, parts), dtype)
