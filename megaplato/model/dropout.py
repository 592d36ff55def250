from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from megaplato.seeds import derive_seed
from megaplato_kernels.dropout import keep_mask


@dataclass(frozen=True)
class Dropout:
    """Dropout whose mask follows from a seed and from where it is used, so there is no random state to save.

    Each caller narrows the place with `at`: the step, then the micro-batch, the pass, the layer and the sublayer.
    """

    rate: float = 0.0
    seed: int = 0

    def at(self, *place: int | str) -> Self:
        return replace(self, seed=derive_seed(self.seed, *place)) if self.rate else self

    def __call__(self, x: Tensor) -> Tensor:
        return x * keep_mask(x.shape, self.rate, self.seed, x) / (1 - self.rate) if self.rate else x

    def add(self, residual: Tensor, x: Tensor) -> Tensor:
        """residual + self(x), in one pass."""
        if not self.rate:
            return residual + x
        return torch.addcmul(residual, x, keep_mask(x.shape, self.rate, self.seed, x), value=1 / (1 - self.rate))


NO_DROPOUT = Dropout()
