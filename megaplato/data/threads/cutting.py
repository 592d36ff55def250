"""Cuts a corpus's threads into excerpts, in which each reply has exactly the context that it would have alone.

Each reply's segments are added to a trie, which becomes an excerpt when it is full. Replies are visited depth first, so
neighbours share most. Below a turn at which the context is cut, replies have a new prefix, and so a new trie.

A run's position counts excerpts. So a run could not be resumed exactly if a later version cut them differently.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from megaplato.config import SampleLayout
from megaplato.data.corpus import Corpus
from megaplato.data.layouts.knowledge import knowledge_block
from megaplato.data.layouts.thread import DELIMITERS, ContextTurn, ThreadContext
from megaplato.data.sample import KNOWLEDGE, RESPONSE
from megaplato.data.threads.walking import Forest
from megaplato.data.trees import NONE


class StoredExcerpt(NamedTuple):
    """Holds an excerpt as its index stores it."""

    split: str
    segments: list[tuple[int, ...]]  # with the fields of its index's records
    length: int
    targets: int
    replies: int


_Name = tuple[int, int, int, int]  # a segment's node, kept tokens, role and type
_Path = list[tuple[_Name, int]]  # a reply's segments, each with the number of its tokens that the reply needs


@dataclass(slots=True)
class _Segment:
    length: int = 0
    targets: int = 0
    children: dict[_Name, "_Segment"] = field(default_factory=dict)


class _ThreadTrie:
    def __init__(self) -> None:
        self._root = _Segment()
        self._length = self._targets = self._replies = 0

    def add(self, path: _Path, targets: int, limit: int) -> bool:
        """Adds a reply with so many `targets`, unless the trie would then have more than `limit` tokens."""
        at, shared, added = self._root, 0, 0
        for name, length in path:
            if name not in at.children:
                break
            at = at.children[name]
            shared += 1
            added += max(0, length - at.length)
        added += sum(length for _, length in path[shared:])
        if self._length + added > limit:
            return False
        if shared:  # only a segment with no children can lack tokens
            at.length = max(at.length, path[shared - 1][1])
        for name, length in path[shared:]:
            at = at.children.setdefault(name, _Segment(length))
        at.targets = targets
        self._length += added
        self._targets += at.targets
        self._replies += 1
        return True

    def cut(self, split: str) -> StoredExcerpt:
        """Lays the segments out depth first."""
        records: list[tuple[int, ...]] = []
        ends: list[int] = []
        row = 0
        # For each segment on the way down: its number, the position after it, and its children that are yet to come.
        above = [(NONE, 0, iter(self._root.children.items()))]
        while above:
            number, position, children = above[-1]
            if child := next(children, None):
                name, segment = child
                above.append((len(records), position + segment.length, iter(segment.children.items())))
                records.append((*name, segment.length, segment.targets, position))
                ends.append(NONE)
                row += segment.length
            else:
                above.pop()
                if number != NONE:
                    ends[number] = row
        segments = [(*record, end) for record, end in zip(records, ends, strict=True)]
        return StoredExcerpt(split, segments, self._length, self._targets, self._replies)


class ThreadCutter:
    def __init__(self, corpus: Corpus, layout: SampleLayout, scratch: Path) -> None:
        self._corpus = corpus
        self._layout = layout
        self._forest = Forest(corpus, scratch)
        self._knowledge_length = lru_cache(256)(self._count_knowledge_tokens)

    def excerpts(self) -> Iterator[StoredExcerpt]:
        root = self._forest.first_child(NONE)
        while root != NONE:
            context, _ = self._visit(root, ThreadContext())
            waiting = deque([(self._forest.first_child(root), context)])
            while waiting:
                yield from self._below(*waiting.popleft(), waiting)
            root = self._forest.next_sibling(root)

    def _visit(self, node: int, context: ThreadContext[int]) -> tuple[ThreadContext[int], ContextTurn[int]]:
        """Returns the context of the replies to a message, and the message as a reply in its own `context`."""
        _, _, _, length, speaker, role = self._corpus.nodes[node].item()
        speaker = self._corpus.speaker(speaker)
        as_reply = context.next_turn(node, length, speaker, None if role == NONE else role)
        return context.followed_by(as_reply, self._layout), as_reply

    def _below(
        self, first: int, context: ThreadContext[int], waiting: deque[tuple[int, ThreadContext[int]]]
    ) -> Iterator[StoredExcerpt]:
        """Yields the excerpts of `first`, its siblings and their descendants, down to where the context is cut.

        What lies below that is added to `waiting`.
        """
        tries: dict[str, _ThreadTrie] = {}  # by split
        stack = [(first, context)]
        while stack:
            node, context = stack.pop()
            if node == NONE:
                continue
            stack.append((self._forest.next_sibling(node), context))
            after, as_reply = self._visit(node, context)
            if (child := self._forest.first_child(node)) != NONE:
                (waiting if after.is_cut else stack).append((child, after))
            if (split := self._forest.split_of(node)) is None:
                continue
            targets = min(as_reply.kept + 1, self._layout.max_response - 1)
            path = self._path(context, as_reply, targets)
            if split in tries and not tries[split].add(path, targets, self._layout.longest):
                yield tries.pop(split).cut(split)
            if split not in tries:
                tries[split] = _ThreadTrie()
                tries[split].add(path, targets, self._layout.longest)
        yield from (trie.cut(split) for split, trie in tries.items())

    def _path(self, context: ThreadContext[int], reply: ContextTurn[int], targets: int) -> _Path:
        """Returns the segments of the sample that `ThreadStyle` lays out, without its last token."""
        path = [((turn.text, turn.kept, turn.role, RESPONSE), turn.kept + DELIMITERS) for turn in context.turns]
        known = int(self._corpus.nodes["knowledge"][reply.text]) if self._layout.max_knowledge else NONE
        if length := self._knowledge_length(known):
            is_first = self._layout.knowledge_position == "before_context"
            path.insert(0 if is_first else len(path), ((known, 0, 0, KNOWLEDGE), length))
        return [*path, ((reply.text, reply.kept, reply.role, RESPONSE), targets)]

    def _count_knowledge_tokens(self, last: int) -> int:
        return len(knowledge_block(self._corpus.sentences(last), self._layout, self._corpus.tokenizer))
