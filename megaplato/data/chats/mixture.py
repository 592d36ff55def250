"""A mixture of corpora whose samples are excerpts in a chat template. Those of a micro-batch share their prefixes."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from megaplato.config import SampleLayout
from megaplato.data.chats.cutting import CuttingStats
from megaplato.data.chats.index import ChatIndex
from megaplato.data.chats.trie import Trie, merged, shared_rows
from megaplato.data.layouts import style_of
from megaplato.data.layouts.chat import template_of
from megaplato.data.micro_batches import split_in_order
from megaplato.data.mixture import Mixture, place_of
from megaplato.data.sample import Sample
from megaplato.data.threads.excerpts import Excerpt
from megaplato.data.threads.mixture import ExcerptMixture
from megaplato.data.trees import Indices
from megaplato.errors import UserError


class ChatMixture(ExcerptMixture[ChatIndex]):
    index_class = ChatIndex

    @property
    def stats(self) -> CuttingStats:
        """The sums over all its corpora. The counts leave out any replay data."""
        found = [index.stats for number, index in self._indexes.items() if not self.corpora[number].is_replay]
        return CuttingStats(
            longest=max(index.stats.longest for index in self._indexes.values()),
            shortened=sum(each.shortened for each in found),
            too_long=sum(each.too_long for each in found),
            longest_left_out=max(each.longest_left_out for each in found),
            refused=sum((each.refused for each in found), Counter()),
        )

    def step_shares(self, keys: Indices, lengths: Indices, layout: SampleLayout) -> Indices:
        """Returns each sample's tokens in the loss. Only those size a step, so that a long prompt does not fill it."""
        return np.where(lengths > 0, self.target_counts(keys, layout), 0)

    def overlaps(self, keys: Indices) -> tuple[list[int], list[int]]:
        """Returns the order that puts equal prefixes together, and the tokens that each shares with the one before."""
        tries = self._tries(keys)
        order = sorted(range(len(tries)), key=lambda at: tries[at].shared_prefix.tobytes())
        return order, shared_rows([tries[at] for at in order])

    def micro_batches(
        self, keys: Indices, lengths: Sequence[int], budget: int, multiple: int
    ) -> tuple[list[list[int]], int]:
        order, shared = self.overlaps(keys)
        runs = split_in_order([lengths[at] for at in order], shared, budget, multiple)
        return [[order[at] for at in run] for run in runs], sum(shared[at] for run in runs for at in run[1:])

    def excerpts(self, keys: Indices) -> list[Excerpt]:
        return [merged(self._tries(keys))] if len(keys) else []

    def samples_in(self, key: int, layout: SampleLayout) -> list[Sample]:
        number, excerpt = place_of(key)
        return self._indexes[number].samples(excerpt)

    def _tries(self, keys: Indices) -> list[Trie]:
        return [self._indexes[number].trie(excerpt) for number, excerpt in map(place_of, keys.tolist())]


def check_tools(mixture: Mixture, layout: SampleLayout) -> None:
    """Refuses replies that call tools, unless the layout can show that."""
    calling = [corpus for corpus in mixture.corpora if corpus.has_tool_calls]
    if calling and not (style_of(layout).is_templated and template_of(layout, mixture.tokenizer).holds_tools):
        raise UserError(
            f"The replies in {calling[0].folder} call tools, and only a chat template with roles can show that. Set "
            "data.style=thread and data.labels=roles, or prepare the corpus with a tokenizer that has no template."
        )


def samples_for(mixture: Mixture, layout: SampleLayout, start: float = 0.0) -> Mixture:
    """Returns the mixture whose samples this layout trains on. `start` is as ExcerptMixture takes it."""
    check_tools(mixture, layout)
    return style_of(layout).training_mixture(mixture, start)
