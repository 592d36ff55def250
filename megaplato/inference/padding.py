"""The model's rows are packed, as [rows, heads, size]. Recurrent layers take them padded by prompt."""

from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor


class Padding:
    """Converts between packed rows and a tensor that has equally many places for each prompt."""

    def __init__(self, counts: list[int], device: torch.device) -> None:
        """`counts` are the rows of each prompt."""
        is_used = torch.arange(max(counts)) < torch.tensor(counts)[:, None]
        self._prompts, self._places = is_used.shape
        self._indices = tuple(is_used.nonzero().T.to(device))

    def padded(self, rows: Tensor) -> Tensor:
        """From [rows, heads, size] to [prompts, heads, places, size]. The spare places hold zeros."""
        padded = rows.new_zeros(self._prompts, rows.size(1), self._places, rows.size(2))
        padded.transpose(1, 2)[self._indices] = rows
        return padded

    def packed(self, padded: Tensor) -> Tensor:
        return padded.transpose(1, 2)[self._indices]


def padding_by_device(counts: list[int]) -> Callable[[torch.device], Padding]:
    """A model's layers may be on several devices. Each gets its copy once."""
    return cache(partial(Padding, counts))
