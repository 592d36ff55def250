from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class Bags:
    """A bag of token ids for each row of logits, end to end. An id may repeat."""

    ids: Tensor
    rows: Tensor  # the row of each id
    offsets: Tensor  # where each row's ids start, and where the last row's end

    @classmethod
    def of(cls, bags: Sequence[Sequence[int]]) -> Self:
        sizes = [len(bag) for bag in bags]
        columns = [id_ for bag in bags for id_ in bag], np.repeat(range(len(bags)), sizes), np.cumsum([0, *sizes])
        return cls(*(torch.from_numpy(np.array(column, np.int64)) for column in columns))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def to(self, device: torch.device, non_blocking: bool = False) -> Self:
        return type(self)(*(x.to(device, non_blocking=non_blocking) for x in (self.ids, self.rows, self.offsets)))
