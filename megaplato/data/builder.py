"""Builds an objective's batches. False pairs, masks and noise follow from the seed and a sample's position alone."""

from dataclasses import dataclass

import numpy as np

from megaplato.config import ObjectiveConfig, SampleLayout
from megaplato.data.batch import Batch, coherence_batch, generation_batch, latent_batch
from megaplato.data.corpus import Indices
from megaplato.data.layout import Sample, delimiters
from megaplato.data.mixture import Mixture
from megaplato.data.shuffle import random_bits
from megaplato.errors import UserError
from megaplato.seeds import derive_seed

_ATTEMPTS = 1000


@dataclass(frozen=True)
class Builder:
    corpus: Mixture
    split: str
    layout: SampleLayout
    objective: ObjectiveConfig
    seed: int

    def rows(self, replies: Indices, positions: Indices, lengths: Indices) -> Indices:
        """Each sample's rows in its widest pass."""
        if not self.objective.has_false_pairs:
            return lengths + self.objective.has_latent
        true, false = (self.corpus.target_counts(x, self.layout) for x in (replies, self.negatives(replies, positions)))
        return 2 * (lengths + 1 + self.objective.has_latent) - true + false

    def build(self, replies: Indices, positions: Indices) -> Batch:
        name, mask = self.objective.name, self.corpus.tokenizer.mask
        samples = [sample for reply in replies.tolist() if (sample := self.corpus.sample(reply, self.layout))]
        if name == "generation":
            return generation_batch(samples)
        draws = [np.random.default_rng(bits) for bits in random_bits(positions, derive_seed(self.seed, "noise"))]
        if name == "latent":  # as in Knover, its recognition pass does not see the last token
            return latent_batch(samples, [sample.without_last() for sample in samples], self._uniform(draws), mask)
        swaps = zip(replies.tolist(), self.negatives(replies, positions).tolist(), strict=True)
        pairs = samples + [pair for reply, other in swaps if (pair := self.corpus.sample(reply, self.layout, other))]
        if name == "plato":  # which validates with the likeliest z
            return latent_batch(samples, pairs, self._uniform(draws) if self.split == "train" else None, mask)
        corruptions = [self._corruption(pair, draw) for pair, draw in zip(pairs, draws * 2, strict=True)]
        return coherence_batch(pairs, [1] * len(samples) + [0] * len(samples), corruptions)

    def negatives(self, replies: Indices, positions: Indices) -> Indices:
        """For each reply another from the corpus, which never reads the same."""
        negatives, undrawn = np.empty_like(replies), np.arange(len(replies))
        for attempt in range(_ATTEMPTS):
            bits = random_bits(positions[undrawn], derive_seed(self.seed, "negative", attempt))
            negatives[undrawn] = self.corpus.others(self.split, replies[undrawn], bits)
            true, false = (self.corpus.target_counts(x[undrawn], self.layout) for x in (replies, negatives))
            undrawn = np.array([i for i in undrawn[true == false] if self._read_alike(replies[i], negatives[i])], int)
            if not len(undrawn):
                return negatives
        raise UserError("This objective needs false replies, and nearly every reply in the corpus is the same.")

    def _read_alike(self, one: int, other: int) -> bool:
        shown = self.layout.max_response - 1
        return self.corpus.pieces(one)[:shown] == self.corpus.pieces(other)[:shown]

    def _uniform(self, draws: list[np.random.Generator]) -> np.ndarray:
        rows = [draw.random(self.objective.latents, np.float32) for draw in draws]
        return np.array(rows, np.float32).reshape(len(draws), self.objective.latents)

    def _corruption(self, pair: Sample, draw: np.random.Generator) -> dict[int, int]:
        """15% of the tokens but the marks. Of those, 80% become [MASK], 10% any token, and 10% stay."""
        tokenizer, tokens = self.corpus.tokenizer, np.array(pair.tokens)
        opening, closing = delimiters(self.layout, tokenizer)
        places = np.flatnonzero((draw.random(len(tokens)) < 0.15) & (tokens != opening) & (tokens != closing))
        fate, anything = draw.random(len(places)), draw.integers(3, tokenizer.size, len(places))
        shown = np.where(fate < 0.8, tokenizer.mask, np.where(fate < 0.9, anything, tokens[places]))
        return dict(zip(places.tolist(), shown.tolist(), strict=True))
