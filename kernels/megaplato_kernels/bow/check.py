"""Compares a backend with the reference: in the tests, and once at the start of every run on a GPU."""

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from ..backends import Backend, fault, worst_difference
from . import bag_terms
from .bags import Bags


def reference_losses(logits: Tensor, bags: Bags) -> Tensor:
    """Each row's loss the plain way, from a copy of the row for every token of its bag."""
    losses = cross_entropy(logits[bags.rows], bags.ids, reduction="none")
    return losses.new_zeros(len(bags)).index_add(0, bags.rows, losses)


def largest_error(backend: Backend, bags: Bags, vocab_size: int, dtype: torch.dtype, parts: int) -> float:
    """The worst error of the losses and their gradient on random logits, with the vocabulary split in `parts`."""
    generator, device = torch.Generator().manual_seed(0), bags.ids.device
    logits = (4 * torch.randn(len(bags), vocab_size, generator=generator)).to(device, dtype).requires_grad_()
    d_losses = torch.rand(len(bags), generator=generator).to(device)
    exact, width = logits.detach().double().requires_grad_(), -(-vocab_size // parts)
    expected = reference_losses(exact, bags)
    terms = [bag_terms(logits[:, at : at + width], bags, at, backend) for at in range(0, vocab_size, width)]
    log_sums, sums = map(torch.stack, zip(*terms, strict=True))
    losses = bags.offsets.diff() * log_sums.logsumexp(0) - sums.sum(0)
    wanted = [expected, *torch.autograd.grad(expected, exact, d_losses.double())]
    return worst_difference([losses, *torch.autograd.grad(losses, logits, d_losses)], wanted)


def fused_fault(device: torch.device, vocab_size: int, dtype: torch.dtype, parts: int) -> str | None:
    """Why the kernels must not be used with these settings, or None if they work."""
    bags = Bags.of([[0], [5, 5, vocab_size - 1], [], [7 * i % vocab_size for i in range(70)]]).to(device)
    return fault(lambda: largest_error("fused", bags, vocab_size, dtype, parts), dtype)
