"""Sums of losses and counts. Means are taken last, so that they are the same however a step was cut up."""

from collections.abc import Sequence

import torch
from torch import Tensor

Sums = dict[str, float]


class Tally:
    """On the device, so that adding to it never waits for the host."""

    def __init__(self, names: Sequence[str], device: torch.device) -> None:
        self.names = names
        self.values = torch.zeros(len(names), dtype=torch.float64, device=device)

    def add(self, name: str, value: Tensor | int) -> None:
        """A vector adds to `name` and the names after it."""
        at = self.names.index(name)
        if isinstance(value, Tensor):
            self.values[at : at + value.numel()].add_(value.detach())
        else:
            self.values[at].add_(value)
