from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor

from megaplato.seeds import derive_seed
from megaplato_kernels.dropout import DropoutMask, keep_mask


@dataclass(frozen=True)
class Dropout:
    """Applies dropout whose mask depends only on a seed and on where it is used, so there is no random state to save.

    Each caller derives a new seed with `at`: for the step, then the micro-batch, the pass, the layer and the sublayer.
    """

    rate: float = 0.0
    seed: int = 0

    def at(self, *place: int | str) -> Self:
        return replace(self, seed=derive_seed(self.seed, *place)) if self.rate else self

    def __call__(self, x: Tensor) -> Tensor:
        return x * keep_mask(x.shape, self.rate, self.seed, x) / (1 - self.rate) if self.rate else x

    @property
    def mask(self) -> DropoutMask:
        return DropoutMask(self.rate, self.seed)


NO_DROPOUT = Dropout()
