"""Metric sums: of losses and counts. Means are taken last, so that they do not depend on how a step was split."""

from collections.abc import Sequence

import torch
from torch import Tensor

Sums = dict[str, float]


def added(sums: Sums, more: Sums) -> Sums:
    return {name: sums.get(name, 0) + value for name, value in more.items()}


class MetricSums:
    """Holds named sums in one tensor. That is on the device, so adding needs no synchronisation with the host."""

    def __init__(self, names: Sequence[str], device: torch.device) -> None:
        self.names = names
        self.values = torch.zeros(len(names), dtype=torch.float64, device=device)

    def add(self, name: str, value: Tensor | int) -> None:
        """Adds a number to one sum, or a vector to that sum and the ones after it."""
        if name not in self.names:
            raise KeyError(f"{name} is added to the metric sums, so the objective's `sums` must list it.")
        at = self.names.index(name)
        if isinstance(value, Tensor):
            self.values[at : at + value.numel()].add_(value.detach())
        else:
            self.values[at].add_(value)
