"""A mixture of corpora whose samples are excerpts of threads, and not single replies."""

from megaplato.config import SampleLayout
from megaplato.data.mixture import Mixture, key_of, place_of
from megaplato.data.threads.excerpts import Excerpt
from megaplato.data.threads.index import ThreadIndex
from megaplato.data.trees import Indices


class ThreadMixture(Mixture):
    """A key has an excerpt's number in place of a node."""

    def __init__(self, mixture: Mixture, layout: SampleLayout, start: float = 0.0) -> None:
        """It opens the corpora's indexes from the share `start` of the list on, so that ranks build different ones."""
        count = len(mixture.corpora)
        numbers = [(int(start * count) + step) % count for step in range(count)]
        self._indexes = {number: ThreadIndex(mixture.corpora[number], layout) for number in numbers}
        super().__init__(mixture.groups, mixture.weights)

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

    def excerpt(self, key: int) -> Excerpt:
        number, excerpt = place_of(key)
        return self._indexes[number].excerpt(excerpt)


def samples_for(mixture: Mixture, layout: SampleLayout, start: float = 0.0) -> Mixture:
    """The mixture whose samples this layout trains on."""
    return ThreadMixture(mixture, layout, start) if layout.is_threaded else mixture
