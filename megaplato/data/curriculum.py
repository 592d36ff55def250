"""A curriculum, which trains on easy samples first.

It filters the shuffled order and sorts nothing, so it needs no memory and resumes exactly.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np

from megaplato.data.shuffle import shuffled
from megaplato.data.trees import Indices
from megaplato.errors import UserError

_FIRST_SHARE = 0.1
_SURVEY_SAMPLES = 65_536

Difficulty = Callable[[Indices], np.ndarray]  # of the training samples with these indices; NaN counts as hardest


@dataclass(frozen=True)
class Curriculum:
    """Filters the `length` positions before the ordinary epochs. It admits the easiest tenth, and then ever more."""

    length: int
    difficulty: Difficulty
    surveyed: np.ndarray  # the sorted difficulties of a random part of the samples, to read quantiles from

    @classmethod
    def of(cls, length: int, difficulty: Difficulty, samples: int) -> Self:
        found = difficulty(shuffled(np.arange(min(samples, _SURVEY_SAMPLES)), samples, 0))
        if np.isnan(found).all():
            raise UserError("curriculum.model can judge no sample: its context is too short for their last turns.")
        return cls(length, difficulty, np.sort(found[~np.isnan(found)]))

    def admits(self, indices: Indices, positions: Indices) -> np.ndarray:
        """Returns whether each sample is easy enough to be used at its position."""
        admitted = positions >= self.length
        early = ~admitted
        share = _FIRST_SHARE + (1 - _FIRST_SHARE) * positions[early] / self.length
        admitted[early] = self.difficulty(indices[early]) <= self.surveyed[(share * len(self.surveyed)).astype(int)]
        return admitted
