"""A mixture of corpora whose samples are excerpts of comparisons."""

from collections.abc import Sequence
from typing import NamedTuple, cast

import numpy as np

from megaplato.config import SampleLayout
from megaplato.data.chats.mixture import ChatMixture, check_tools
from megaplato.data.comparisons.cutting import MOST_REPLIES
from megaplato.data.comparisons.index import ComparisonIndex
from megaplato.data.layouts import style_of
from megaplato.data.micro_batches import split_into_micro_batches
from megaplato.data.mixture import ENOUGH_REPLIES, Mixture, key_of, place_of
from megaplato.data.sample import Sample
from megaplato.data.shuffle import random_bits
from megaplato.data.trees import Indices
from megaplato.seeds import derive_seed


class Comparisons(NamedTuple):
    """Holds the replies of some excerpts, with their pairs and labels."""

    samples: list[Sample]
    pairs: Indices  # [pairs, 2]: indices into `samples`, of the chosen reply and the rejected
    labels: Indices  # [samples]: GOOD, BAD or 0
    excerpts: Indices  # [samples]: the number, among these excerpts, of each one's
    places: Indices  # [samples]: where each one's score is in the reference


class ExcerptReply(NamedTuple):
    """Identifies one reply by its excerpt's key and its place in that excerpt."""

    key: int
    place: int


class ComparisonMixture(ChatMixture):
    def __init__(
        self, mixture: Mixture, layout: SampleLayout, index_class: type[ComparisonIndex], start: float
    ) -> None:
        check_tools(mixture, layout)
        self.index_class = index_class
        super().__init__(mixture, layout, start)
        self._layout = layout
        self.longest = self.stats.longest  # the most tokens of an excerpt
        self._first_places = np.cumsum([0, *(self._index(number).places for number in range(len(self.corpora)))])
        # The starting model's log-probability of each reply, which a run sets before its first step.
        self.reference = np.broadcast_to(0.0, self._first_places[-1])

    def _index(self, number: int) -> ComparisonIndex:
        return cast(ComparisonIndex, self._indexes[number])

    @property
    def cutting(self) -> list[str]:
        """The names of the indexes, which are hashes of all that decides the samples."""
        return [self._index(number).folder.name for number in range(len(self.corpora))]

    def step_shares(self, keys: Indices, lengths: Indices, layout: SampleLayout) -> Indices:
        return super().step_shares(keys, lengths, layout) if style_of(layout).is_templated else lengths

    def overlaps(self, keys: Indices) -> tuple[list[int], list[int]]:
        return super().overlaps(keys) if style_of(self._layout).is_templated else ([*range(len(keys))], [0] * len(keys))

    def micro_batches(
        self, keys: Indices, lengths: Sequence[int], budget: int, multiple: int
    ) -> tuple[list[list[int]], int]:
        if style_of(self._layout).is_templated:
            return super().micro_batches(keys, lengths, budget, multiple)
        return split_into_micro_batches(lengths, budget, multiple), 0

    def reply_records(self, key: int) -> np.ndarray:
        """Returns an excerpt's records, of COMPARED_REPLY. That reads no tokens."""
        number, excerpt = place_of(key)
        return self._index(number).reply_records(excerpt)

    def random_replies(self, split: str, keys: Indices, positions: Indices, seed: int) -> list[ExcerptReply]:
        """Returns, for each excerpt, a reply from another excerpt of the same corpus, and so in the same language.

        A small held-out split draws them from the training split.
        """
        found = []
        for key, bits in zip(
            keys.tolist(), random_bits(positions, derive_seed(seed, "negative")).tolist(), strict=True
        ):
            number, own = place_of(key)
            index = self._index(number)
            pool = "train" if index.size(split) < ENOUGH_REPLIES and index.size("train") else split
            bits, at = divmod(bits, index.size(pool))
            drawn, spare = index.samples_at(pool, np.array([at, (at + 1) % index.size(pool)])).tolist()
            other = spare if drawn == own else drawn
            found.append(ExcerptReply(key_of(number, other), bits % len(index.reply_records(other))))
        return found

    def places(self, key: int) -> Indices:
        """Returns the places in the reference of an excerpt's replies, and then that of its mismatched reply."""
        number, excerpt = place_of(key)
        return self._first_places[number] + np.array(self._index(number).places_of(excerpt))

    def comparisons(self, keys: Indices) -> Comparisons:
        samples: list[Sample] = []
        pairs, labels, excerpts, places = [np.empty((0, 2), np.int64)], [], [], []
        for number, key in enumerate(keys.tolist()):
            reply_records = self.reply_records(key)
            pairs.append(
                len(samples) + np.argwhere(reply_records["beats"][:, None] >> np.arange(MOST_REPLIES, dtype="u8") & 1)
            )
            labels += reply_records["label"].tolist()
            excerpts += [number] * len(reply_records)
            places += self.places(key)[:-1].tolist()
            samples += self.samples_in(key, self._layout)
        return Comparisons(
            samples, np.concatenate(pairs), *(np.array(each, int) for each in (labels, excerpts, places))
        )
