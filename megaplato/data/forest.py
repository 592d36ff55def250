"""Links messages, given in any order, into trees. Their text goes to disk, and only the links stay in memory."""

import json
import logging
from array import array
from collections.abc import Iterable, Iterator
from typing import IO

import numpy as np

from megaplato.data.corpus import NODE, NONE, Indices
from megaplato.data.message import Message
from megaplato.errors import UserError

log = logging.getLogger(__name__)


class Forest:
    """Nodes are numbered as they arrive."""

    def __init__(self, spool: IO[str]) -> None:
        self._spool = spool
        self._columns = {name: array("q") for name in ("parent", "knowledge", "speaker", "role", "thread", "target")}
        self._speakers: dict[str, int] = {}
        self._sentences: dict[tuple[int, str], int] = {}
        self.threads: list[tuple[str, str]] = []  # split and name
        self.messages = 0

    def __len__(self) -> int:
        return len(self._columns["parent"])

    def column(self, name: str) -> Indices:
        return np.array(self._columns[name], np.int64)

    def texts(self) -> Iterator[str]:
        self._spool.seek(0)
        return map(json.loads, self._spool)

    def nodes(self) -> np.ndarray:
        """All but where each node's tokens lie."""
        nodes = np.zeros(len(self), NODE)
        for name in ("parent", "knowledge", "speaker", "role"):
            nodes[name] = self.column(name)
        return nodes

    def add(self, split: str, messages: Iterable[Message]) -> None:
        """Adds a whole split. Ids mean nothing outside their thread, nor threads outside their split."""
        threads: dict[str, int] = {}
        seen: dict[tuple[int, str], tuple[int, int, str]] = {}  # node, hash and source
        waiting: list[tuple[int, tuple[int, str], str]] = []  # node, parent and source
        repeats, empties = _Tally(), _Tally()
        for message in messages:
            thread = threads.setdefault(message.thread, len(self.threads) + len(threads))
            if earlier := seen.get((thread, message.id)):
                if earlier[1] != hash(message):
                    raise UserError(
                        f"{message.source}: thread {message.thread} already has another message with the id "
                        f"{message.id} ({earlier[2]}). Ids must be unique in a thread, across all files."
                    )
                repeats.add(message.source)
                continue
            blank = not message.text.strip()
            if blank:
                empties.add(message.source)
            node = self._add_message(message, thread, message.target and not blank)
            seen[thread, message.id] = node, hash(message), message.source
            if message.parent is not None:
                waiting.append((node, (thread, message.parent), message.source))

        orphans = _Tally()
        for node, parent, source in waiting:
            if parent in seen:
                self._columns["parent"][node] = seen[parent][0]
            else:
                orphans.add(source)
        if (looped := _node_in_a_cycle(self.column("parent"))) is not None:
            source = next(source for node, _, source in waiting if node == looped)
            raise UserError(f"{source}: this message is its own ancestor. Following parent must lead to a root.")
        self.threads += [(split, name) for name in threads]
        self.messages += len(seen)
        repeats.warn("repeat an earlier one exactly, id included, and are kept once")
        empties.warn("have no text, and are not learnt as replies")
        orphans.warn("have a parent that is not in their thread, and become roots")

    def _add_message(self, message: Message, thread: int, target: bool) -> int:
        knowledge = NONE
        for sentence in message.knowledge:
            key = knowledge, sentence
            if key not in self._sentences:
                self._sentences[key] = self._add_node(sentence, parent=knowledge, thread=thread)
            knowledge = self._sentences[key]
        speaker = NONE if message.speaker is None else self._speakers.setdefault(message.speaker, len(self._speakers))
        role = NONE if message.role is None else message.role
        return self._add_node(
            message.text, knowledge=knowledge, speaker=speaker, role=role, thread=thread, target=target
        )

    def _add_node(self, text: str, **values: int) -> int:
        self._spool.write(json.dumps(text) + "\n")
        for name, column in self._columns.items():
            column.append(values.get(name, NONE))
        return len(self) - 1


def _node_in_a_cycle(parents: Indices) -> int | None:
    ancestors = np.append(parents, NONE)  # so that NONE, as an index, leads to itself
    for _ in range(len(parents).bit_length()):
        ancestors = ancestors[ancestors]  # twice as far up
        if ancestors.max() == NONE:
            break
    return None if ancestors.max() == NONE else int(ancestors.max())


class _Tally:
    def __init__(self) -> None:
        self.count, self.first = 0, ""

    def add(self, source: str) -> None:
        self.count, self.first = self.count + 1, self.first or source

    def warn(self, what: str) -> None:
        if self.count:
            log.warning("%s message(s) %s. The first: %s.", f"{self.count:,}", what, self.first)
