"""The targets of the bag-of-words loss."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class Bags:
    """Holds a bag of token ids for each row of logits, concatenated. An id may repeat, and a bag may be empty.

    The bags [7, 7], [] and [4] have the ids [7, 7, 4], the rows [0, 0, 2] and the offsets [0, 2, 2, 3].
    """

    ids: Tensor  # [ids in all the bags]
    rows: Tensor  # [ids in all the bags]: the row that each id belongs to
    offsets: Tensor  # [bags + 1]: where each bag starts in `ids`, and where the last one ends

    @classmethod
    def of(cls, bags: Sequence[Sequence[int]]) -> Self:
        """Builds the bags from a sequence of ids for each row. The tensors are int64, on the CPU."""
        sizes = [len(bag) for bag in bags]
        ids = [id_ for bag in bags for id_ in bag]
        rows = np.repeat(range(len(bags)), sizes)
        offsets = np.cumsum([0, *sizes])
        return cls(*(torch.from_numpy(np.array(values, np.int64)) for values in (ids, rows, offsets)))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def to(self, device: torch.device, non_blocking: bool = False) -> Self:
        return type(self)(*(x.to(device, non_blocking=non_blocking) for x in (self.ids, self.rows, self.offsets)))
