"""The samples that the loader hands to an objective.

Whatever is random about a sample follows from the seed and its position in the run. So it is the same on whichever rank
the sample lands, and after a resume.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from megaplato.config import SampleLayout
from megaplato.data.mixture import Mixture
from megaplato.data.sample import Sample
from megaplato.data.shuffle import random_bits
from megaplato.data.threads.excerpts import Excerpt
from megaplato.data.threads.mixture import ExcerptMixture
from megaplato.data.trees import Indices
from megaplato.errors import UserError
from megaplato.seeds import derive_seed

_ATTEMPTS = 1000  # to draw a negative reply that differs from the true one


@dataclass(frozen=True)
class SampleSet:
    """Holds a step's or a micro-batch's samples, none of them skipped. No token is read until a method needs it."""

    corpus: Mixture
    split: str
    sample_layout: SampleLayout
    seed: int
    keys: Indices  # [samples]: as mixture.py describes
    positions: Indices  # [samples]
    lengths: Indices  # [samples]: the tokens of each but its last, which is only a label

    def __len__(self) -> int:
        return len(self.keys)

    def subset(self, indices: Sequence[int]) -> Self:
        chosen = np.array(indices, np.int64)
        return replace(self, keys=self.keys[chosen], positions=self.positions[chosen], lengths=self.lengths[chosen])

    def samples(self) -> list[Sample]:
        """Returns each reply alone in its context."""
        return [sample for key in self.keys.tolist() for sample in self.corpus.samples_in(key, self.sample_layout)]

    def excerpts(self) -> list[Excerpt]:
        """Returns the same replies with their shared prefixes merged, in a style that trains on trees."""
        assert isinstance(self.corpus, ExcerptMixture)
        return self.corpus.excerpts(self.keys)

    def random_generators(self) -> list[np.random.Generator]:
        """Returns a generator for each sample, for noise or masks. Every call starts them afresh."""
        return [np.random.default_rng(bits) for bits in random_bits(self.positions, derive_seed(self.seed, "noise"))]

    def negatives(self) -> list[Sample]:
        """Returns each context with the text of a random other reply."""
        swaps = zip(self.keys.tolist(), self.negative_replies().tolist(), strict=True)
        return [pair for reply, other in swaps if (pair := self.corpus.sample(reply, self.sample_layout, other))]

    def negative_lengths(self) -> Indices:
        """Returns the number of input tokens of each of `negatives`, without reading them."""
        return self.lengths - self._target_counts(self.keys) + self._target_counts(self.negative_replies())

    def negative_replies(self) -> Indices:
        """Returns, for each reply, a random other one from the corpus, whose tokens always differ from it."""
        true = self.keys
        negative = np.empty_like(true)
        undrawn = np.arange(len(true))
        for attempt in range(_ATTEMPTS):
            bits = random_bits(self.positions[undrawn], derive_seed(self.seed, "negative", attempt))
            negative[undrawn] = self.corpus.others(self.split, true[undrawn], bits)
            as_long = undrawn[self._target_counts(true[undrawn]) == self._target_counts(negative[undrawn])]
            undrawn = np.array(
                [index for index in as_long if self._have_same_tokens(true[index], negative[index])], int
            )
            if not len(undrawn):
                return negative
        raise UserError("This objective needs negative replies, but nearly every reply in the corpus is the same.")

    def _target_counts(self, replies: Indices) -> Indices:
        return self.corpus.target_counts(replies, self.sample_layout)

    def _have_same_tokens(self, one: int, other: int) -> bool:
        shown = self.sample_layout.max_response - 1
        return self.corpus.token_ids(one)[:shown] == self.corpus.token_ids(other)[:shown]
