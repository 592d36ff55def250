"""Mixtures of corpora whose samples are excerpts of threads, and not single replies."""

from abc import ABC, abstractmethod
from typing import Generic, TypeVar

from megaplato.config import SampleLayout
from megaplato.data.mixture import Mixture, key_of, place_of
from megaplato.data.threads.excerpts import Excerpt
from megaplato.data.threads.index import ExcerptIndex, ThreadIndex
from megaplato.data.trees import Indices

AnyIndex = TypeVar("AnyIndex", bound=ExcerptIndex)


class ExcerptMixture(Mixture, ABC, Generic[AnyIndex]):
    """A mixture whose samples are excerpts. A key holds an excerpt's number in place of a node."""

    index_class: type[AnyIndex]

    def __init__(self, mixture: Mixture, layout: SampleLayout, start: float = 0.0) -> None:
        """Opens the corpora's indexes from the fraction `start` of the list on, so that ranks build different ones."""
        count = len(mixture.corpora)
        numbers = [(int(start * count) + step) % count for step in range(count)]
        self._indexes = {number: self.index_class(mixture.corpora[number], layout) for number in numbers}
        super().__init__(mixture.groups, mixture.weights)

    def count(self, split: str) -> int:
        """Returns how many replies, or whatever else its index is cut from, the user's corpora have in a split."""
        return sum(self.index_class.count(corpus, split) for corpus in self.users_corpora)

    def _size_of(self, number: int, split: str) -> int:
        return self._indexes[number].size(split)

    def _samples_at(self, number: int, split: str, indices: Indices) -> Indices:
        return self._indexes[number].samples_at(split, indices)

    def lengths(self, keys: Indices, layout: SampleLayout) -> Indices:
        return self._ask_each_corpus(keys, lambda number, excerpts: self._indexes[number].lengths(excerpts))

    def target_counts(self, keys: Indices, layout: SampleLayout) -> Indices:
        return self._ask_each_corpus(keys, lambda number, excerpts: self._indexes[number].target_counts(excerpts))

    def replies_in(self, key: int) -> list[int]:
        number, excerpt = place_of(key)
        return key_of(number, self._indexes[number].replies_in(excerpt)).tolist()

    @abstractmethod
    def excerpts(self, keys: Indices) -> list[Excerpt]:
        """Returns the tokens of a micro-batch's samples."""


class ThreadMixture(ExcerptMixture[ThreadIndex]):
    index_class = ThreadIndex

    def excerpts(self, keys: Indices) -> list[Excerpt]:
        return [self._indexes[number].excerpt(excerpt) for number, excerpt in map(place_of, keys.tolist())]
