"""Pads tensors for the recurrent layers, which take a batch of prompts. The model's own tensors are packed."""

from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor


class Padding:
    """Converts between packed tokens and a batch in which every prompt is padded to the longest."""

    def __init__(self, counts: list[int], device: torch.device) -> None:
        """`counts` has the number of tokens of each prompt."""
        is_used = torch.arange(max(counts)) < torch.tensor(counts)[:, None]
        self._prompts, self._longest = is_used.shape
        self._indices = tuple(is_used.nonzero().T.to(device))

    def padded(self, packed: Tensor) -> Tensor:
        """Converts [tokens, heads, size] to [prompts, heads, longest, size], padded with zeros."""
        padded = packed.new_zeros(self._prompts, packed.size(1), self._longest, packed.size(2))
        padded.transpose(1, 2)[self._indices] = packed
        return padded

    def packed(self, padded: Tensor) -> Tensor:
        return padded.transpose(1, 2)[self._indices]


def padding_by_device(counts: list[int]) -> Callable[[torch.device], Padding]:
    """Returns a function that builds one `Padding` for each device, since a model's layers may be on several."""
    return cache(partial(Padding, counts))
