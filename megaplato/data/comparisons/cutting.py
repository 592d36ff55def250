"""Cuts a corpus's comparisons into excerpts, in each of which a reply has the context that it has in its pair alone.

The comparisons among one parent's replies are a family. A family stays in one excerpt unless it has too many tokens for
that, and then some of its replies are repeated. The next family joins it if they share some context, and both fit.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import BinaryIO, NamedTuple

import numpy as np

from megaplato.config import SampleLayout
from megaplato.data.chats.cutting import USUAL_TOKENS, CuttingStats
from megaplato.data.chats.trie import SEQUENCE
from megaplato.data.comparisons.merging import SamplePath, merged_length, shared_lengths
from megaplato.data.corpus import Corpus
from megaplato.data.layouts import style_of
from megaplato.data.layouts.chat import Chat, Exchange, sample_of
from megaplato.data.preferences import GROUP_SIZE
from megaplato.data.sample import Sample
from megaplato.data.threads.cutting import StoredExcerpt
from megaplato.data.trees import NONE
from megaplato.text.templates.template import TemplateRefusalError

GOOD, BAD = 1, -1
COMPARED_REPLY = np.dtype(
    [
        *SEQUENCE.descr,
        ("beats", "<u8"),  # a bit for each reply of the excerpt to which this one is preferred
        ("label", "i1"),  # GOOD, BAD or 0
    ]
)
MOST_REPLIES = 64  # of an excerpt, which are the bits of `beats`
_MOST_TOKENS = 4096  # of an excerpt, unless a single pair has more

Comparison = tuple[int, int]  # the chosen node and the rejected. One is NONE if the other has a label


class _Reply(NamedTuple):
    node: int
    sample: Sample
    path: SamplePath


_LaidOut = tuple[_Reply | None, _Reply | None]  # a comparison


@dataclass
class _GrowingExcerpt:
    comparisons: list[_LaidOut] = field(default_factory=list)
    nodes: set[int] = field(default_factory=set)  # of the replies' contexts


def _replies_in(comparisons: Iterable[_LaidOut]) -> list[_Reply]:
    """Returns each reply once for each truncation of its context, in depth-first order."""
    replies = {(reply.path, reply.node): reply for each in comparisons for reply in each if reply}
    return [replies[key] for key in sorted(replies)]


def _fit(comparisons: Iterable[_LaidOut], size: int) -> bool:
    replies = _replies_in(comparisons)
    return len(replies) <= MOST_REPLIES and merged_length(reply.path for reply in replies) <= size


class ComparisonCutter:
    def __init__(self, corpus: Corpus, layout: SampleLayout, tokens: BinaryIO, *, joins_families: bool) -> None:
        """In a chat template, the excerpts' tokens are written to `tokens`."""
        self._corpus, self._layout, self._tokens = corpus, layout, tokens
        self._usual_tokens = min(USUAL_TOKENS, layout.longest) if joins_families else 0
        self._most_tokens = min(_MOST_TOKENS, 2 * layout.longest)
        self._written = 0
        self.stats = CuttingStats()

    def excerpts(self, split: str, comparisons: Iterable[Comparison]) -> Iterator[StoredExcerpt]:
        """Yields a split's excerpts. Only the training split is counted in `stats`."""
        excerpt = _GrowingExcerpt()
        for parent, family in self._families(comparisons):
            context = self._context(parent)
            laid_out = [*self._lay_out(family, context, self.stats if split == "train" else CuttingStats())]
            yield StoredExcerpt(split, [], 0, 0, len(family) - len(laid_out))
            if excerpt.nodes.isdisjoint(context) or not _fit([*excerpt.comparisons, *laid_out], self._usual_tokens):
                yield self._cut(split, excerpt.comparisons)
                excerpt = _GrowingExcerpt()
            for part in [laid_out] if _fit(laid_out, self._most_tokens) else ([each] for each in laid_out):
                if not _fit([*excerpt.comparisons, *part], self._most_tokens):
                    yield self._cut(split, excerpt.comparisons)
                    excerpt = _GrowingExcerpt()
                excerpt.comparisons += part
            excerpt.nodes.update(context)
        yield self._cut(split, excerpt.comparisons)

    def _families(self, comparisons: Iterable[Comparison]) -> Iterator[tuple[int, list[Comparison]]]:
        """Yields each family after its parent. The groups of a parent with very many replies are several families."""
        parent, family, members = NONE, list[Comparison](), set[int]()
        for comparison in comparisons:
            nodes = {*comparison} - {NONE}
            own_parent = int(self._corpus.nodes["parent"][max(nodes)])
            if family and (own_parent != parent or (len(members) >= GROUP_SIZE and members.isdisjoint(nodes))):
                yield parent, family
                family, members = [], set()
            parent = own_parent
            family.append(comparison)
            members |= nodes
        if family:
            yield parent, family

    def _context(self, parent: int) -> list[int]:
        """Returns the parent and its ancestors, oldest first, until they have more tokens than any context holds."""
        nodes, room = [parent], 2 * self._layout.longest
        for node in self._corpus.ancestors(parent):
            room -= int(self._corpus.nodes["length"][nodes[-1]]) + 1
            nodes.append(node)
            if room < 0:
                break
        return nodes[::-1]

    def _lay_out(self, family: list[Comparison], context: list[int], stats: CuttingStats) -> Iterator[_LaidOut]:
        """Yields the comparisons that can be trained on, and counts the others."""
        corpus, layout = self._corpus, self._layout
        if not style_of(layout).is_templated:
            reply_of = cache(lambda node: _reply(node, corpus.sample(node, layout)) if node != NONE else None)
            for comparison in family:
                if all(reply_of(node) for node in comparison if node != NONE):
                    yield reply_of(comparison[0]), reply_of(comparison[1])
                else:
                    stats.too_long += 1
            return

        turns = [*map(corpus.text_turn, context)]
        siblings = _Siblings({node: corpus.chat(node, turns, layout) for node in {*np.ravel(family).tolist()} - {NONE}})
        for chosen, rejected in family:
            try:
                found = siblings.cut_alike({chosen, rejected} - {NONE}, layout.longest)
            except TemplateRefusalError as error:
                stats.refuse(str(error))
                continue
            if (length := max(each.length for each in found.values())) > layout.longest:
                stats.too_long += 1
                stats.longest_left_out = max(stats.longest_left_out, length)
                continue
            stats.shortened += any(each.dropped for each in found.values())
            replies = {node: siblings.reply(node, each.dropped) for node, each in found.items()}
            yield replies.get(chosen), replies.get(rejected)

    def _cut(self, split: str, comparisons: list[_LaidOut]) -> StoredExcerpt:
        replies = _replies_in(comparisons)
        places = {(reply.path, reply.node): place for place, reply in enumerate(replies)}
        beats, labels = Counter[int](), Counter[int]()
        for comparison in comparisons:
            first, *second = (places[reply.path, reply.node] for reply in comparison if reply)
            if second:
                beats[first] |= 1 << second[0]
            else:
                labels[first] = GOOD if comparison[0] else BAD

        records: list[tuple[int, ...]] = []
        size = 0
        for place, shared in enumerate(shared_lengths(reply.path for reply in replies)):
            node, sample, _ = replies[place]
            counts = shared, sample.prefix + 1, len(sample.tokens)
            records.append((node, self._written, *counts, beats[place], labels[place]))
            size += len(sample.tokens) - 1 - shared
            if style_of(self._layout).is_templated:
                self._tokens.write(np.array(sample.tokens[shared:], "<i4").tobytes())
                self._written += len(sample.tokens) - shared
        self.stats.longest = max(self.stats.longest, size)
        return StoredExcerpt(
            split, records, size, sum(len(reply.sample.targets) for reply in replies), len(comparisons)
        )


def _reply(node: int, sample: Sample | None) -> _Reply | None:
    return sample and _Reply(node, sample, SamplePath.of(sample))


class _Siblings:
    """Lays out one parent's replies in a chat template. Each is rendered once for each cut of its context."""

    def __init__(self, chats: dict[int, Chat]) -> None:
        self._chats = chats
        self._exchanges = {node: cache(chat.exchange) for node, chat in chats.items()}
        self._replies: dict[tuple[int, int], _Reply | None] = {}

    def cut_alike(self, nodes: set[int], limit: int) -> dict[int, Exchange]:
        """Returns the replies without as many of the oldest turns as the longest of them must leave out."""
        dropped = max(self._chats[node].fitted(self._exchanges[node], limit).dropped for node in nodes)
        return {node: self._exchanges[node](dropped) for node in nodes}

    def reply(self, node: int, dropped: int) -> _Reply | None:
        if (node, dropped) not in self._replies:
            prompt, reply, _ = self._exchanges[node](dropped)
            self._replies[node, dropped] = _reply(node, sample_of(prompt.tolist(), reply.tolist()))
        return self._replies[node, dropped]
