"""Cuts a corpus's threads into excerpts in a chat template.

Replies are visited depth first, so each shares most with the one before it. Those whose prompts render the thread
in the same way are added to one trie, which becomes an excerpt when it is full or the thread ends. A context that
outgrows the limit loses its older half, and so do those below it.
"""

from collections import Counter
from collections.abc import Generator, Hashable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from megaplato.config import SampleLayout
from megaplato.data.chats.splicing import LEAST_TURNS, Splice, splices_exactly
from megaplato.data.chats.trie import common_length
from megaplato.data.corpus import Corpus
from megaplato.data.layouts import style_of
from megaplato.data.layouts.chat import Chat, Exchange, SpeakerTracker
from megaplato.data.sample import TextTurn
from megaplato.data.threads.cutting import StoredExcerpt
from megaplato.data.threads.walking import Forest
from megaplato.data.trees import NONE
from megaplato.text.templates.encoding import Ids
from megaplato.text.templates.template import TemplateRefusalError

USUAL_TOKENS = 2048  # an excerpt has more only as far as that keeps what it repeats of its ancestors below a half
_OPEN_TRIES = 32
_KEPT_REASONS = 4


@dataclass
class CuttingStats:
    """Counts the training replies that the length limit or the template has shortened or left out."""

    longest: int = 0  # the most tokens of an excerpt
    shortened: int = 0  # replies that are trained on without their oldest turns
    too_long: int = 0  # replies that are left out, since they exceed the limit even so
    longest_left_out: int = 0  # the most tokens that one of those needs
    refused: Counter[str] = field(default_factory=Counter)  # replies that the template cannot hold, by its reason

    def refuse(self, reason: str) -> None:
        """Counts a reply that the template cannot hold. Only the first few reasons are told apart."""
        is_listed = reason in self.refused or len(self.refused) < _KEPT_REASONS
        self.refused[reason if is_listed else "it has other reasons"] += 1


class _Context(NamedTuple):
    turns: tuple[TextTurn, ...] = ()
    dropped: int = 0  # how many of the thread's turns lie above those
    speakers: SpeakerTracker = SpeakerTracker()

    def without(self, count: int) -> "_Context":
        return _Context(self.turns[count:], self.dropped + count, self.speakers) if count else self


@dataclass
class _GrowingTrie:
    split: str
    records: list[tuple[int, int, int, int]] = field(default_factory=list)  # node, shared, prompt and length
    stored: list[Ids] = field(default_factory=list)
    last_input: Ids = field(default_factory=lambda: np.empty(0, np.int32))  # the last sequence, without its final token
    size: int = 0
    splice: Splice | None = None

    def size_with(self, sequence: Ids) -> int:
        return self.size + len(sequence) - 1 - common_length(self.last_input, sequence[:-1])

    def add(self, node: int, sequence: Ids, prompt: int) -> None:
        shared = common_length(self.last_input, sequence[:-1])
        self.records.append((node, shared, prompt, len(sequence)))
        self.stored.append(sequence[shared:].copy())
        self.last_input = sequence[:-1]
        self.size += len(self.last_input) - shared


class ChatCutter:
    def __init__(self, corpus: Corpus, layout: SampleLayout, scratch: Path, tokens: BinaryIO) -> None:
        """The excerpts' token ids are written to the file `tokens`."""
        self._corpus, self._layout, self._tokens = corpus, layout, tokens
        self._forest = Forest(corpus, scratch)
        self._can_splice = splices_exactly(layout, corpus.tokenizer)
        self._tries: dict[Hashable, _GrowingTrie] = {}  # the one that was used last comes last
        self._written = 0
        self.stats = CuttingStats()

    def excerpts(self) -> Iterator[StoredExcerpt]:
        forest = self._forest
        stack = [(forest.first_child(NONE), _Context())]
        while stack:
            node, context = stack.pop()
            if (sibling := forest.next_sibling(node)) != NONE:
                stack.append((sibling, context))
            child, split = forest.first_child(node), forest.split_of(node)
            if child == NONE and split is None:
                continue
            if not context.turns:  # another thread begins
                yield from self._close_tries(0)
            turn = self._corpus.text_turn(node)
            context = context._replace(speakers=context.speakers.after(turn))
            if split:
                context = yield from self._add_reply(node, split, context)
            if child != NONE:
                context = context._replace(turns=(*context.turns, turn))
                if len(context.turns) > 2 * self._layout.longest:  # no context has more turns than tokens
                    context = context.without(self._layout.longest)
                stack.append((child, context))
        yield from self._close_tries(0)

    def _add_reply(self, node: int, split: str, context: _Context) -> Generator[StoredExcerpt, None, _Context]:
        """Adds a reply to its trie, and yields any excerpts that this completes. Returns the context it has kept."""
        chat, limit, stats = (
            self._corpus.chat(node, context.turns, self._layout),
            self._layout.longest,
            self.stats,
        )
        is_training = split == "train"

        def key(context: _Context) -> Hashable:
            view = None if style_of(self._layout).shows_names else context.speakers.last
            return split, view, context.dropped, chat.knowledge, chat.tools

        try:
            found, splice = self._lay_out(chat, self._tries.get(key(context)))
        except TemplateRefusalError as error:
            if is_training:
                stats.refuse(str(error))
            yield StoredExcerpt(split, [], 0, 0, 1)
            return context
        if found.length > limit:
            stats.too_long += is_training
            stats.longest_left_out = max(stats.longest_left_out, found.length * is_training)
            yield StoredExcerpt(split, [], 0, 0, 1)
            return context.without(found.dropped if len(found.prompt) >= limit else 0)
        context = context.without(found.dropped)
        stats.shortened += is_training and context.dropped > 0

        sequence = np.concatenate([found.prompt, found.reply[:-1] if self._corpus.is_replay else found.reply])
        trie = self._tries.pop(key(context), None) or _GrowingTrie(split)
        if trie.size_with(sequence) > min(max(USUAL_TOKENS, 2 * len(sequence)), limit):
            yield self._cut(trie)
            trie = _GrowingTrie(split)
        trie.add(node, sequence, len(found.prompt))
        trie.splice = splice
        self._tries[key(context)] = trie
        yield from self._close_tries(_OPEN_TRIES)
        return context

    def _lay_out(self, chat: Chat, trie: _GrowingTrie | None) -> tuple[Exchange, Splice | None]:
        """Returns the reply with as many turns as it is to have, and a splice for the replies below it."""
        limit, most_turns = self._layout.longest, self._layout.max_turns
        if most_turns and len(chat.turns) > most_turns:
            chat = replace(chat, layout=replace(self._layout, max_turns=(most_turns + 1) // 2))
        elif trie and trie.splice and (found := trie.splice.exchange(chat)) and found.length <= limit:
            return found, trie.splice
        found = chat.fitted(chat.exchange, limit, slack=0.5)
        is_worth_it = self._can_splice and len(chat.turns) >= LEAST_TURNS and not found.dropped
        return found, Splice.of(chat, found) if is_worth_it and found.length <= limit else None

    def _close_tries(self, kept: int) -> Iterator[StoredExcerpt]:
        while len(self._tries) > kept:
            yield self._cut(self._tries.pop(next(iter(self._tries))))

    def _cut(self, trie: _GrowingTrie) -> StoredExcerpt:
        sequences: list[tuple[int, ...]] = []
        for (node, *counts), stored in zip(trie.records, trie.stored, strict=True):
            sequences.append((node, self._written, *counts))
            self._tokens.write(stored.astype("<i4").tobytes())
            self._written += len(stored)
        self.stats.longest = max(self.stats.longest, trie.size)
        targets = sum(length - prompt for _, _, prompt, length in trie.records)
        return StoredExcerpt(trie.split, sequences, trie.size, targets, len(sequences))
