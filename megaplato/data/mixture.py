"""Several corpora with one tokenizer, as one: the parts of a large one, or languages mixed by weight."""

import hashlib
import logging
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Self

import numpy as np

from megaplato.config import CorpusPaths, SampleLayout
from megaplato.data.corpus import CORPUS, Corpus, Indices
from megaplato.data.layout import Sample
from megaplato.data.shuffle import shuffled
from megaplato.errors import UserError
from megaplato.seeds import derive_seed
from megaplato.text.message import SPLITS

log = logging.getLogger(__name__)

_NODE_BITS = 44  # a reply is its corpus's number, and then its node there
_NODE_MASK = 2**_NODE_BITS - 1
_ENOUGH_REPLIES = 100


def _names(paths: CorpusPaths) -> list[str]:
    return [paths] if isinstance(paths, str) else list(paths)


def stored_folders(paths: CorpusPaths) -> list[Path]:
    """Those of the corpora that exist."""
    return [folder for name in _names(paths) for folder in corpus_folders(name) if CORPUS.holds(folder)]


def has_knowledge(paths: CorpusPaths) -> bool:
    return any(CORPUS.read_manifest(folder).get("has_knowledge") for folder in stored_folders(paths))


def corpus_folders(path: str) -> list[Path]:
    """A corpus, or each one in a folder of parts."""
    folder = Path(path).expanduser()
    parts = [] if CORPUS.holds(folder) else sorted(filter(CORPUS.holds, folder.glob("[!.]*")))
    return parts or [folder]


class Mixture:
    """A split's samples are numbered through the corpora in turn."""

    def __init__(self, groups: Sequence[Sequence[Corpus]], weights: Sequence[float] | None = None) -> None:
        """With `weights`, each group gets that share of an epoch, which stays as long as all training samples."""
        self.corpora = [corpus for group in groups for corpus in group]
        first, *others = self.corpora
        self.name = ", ".join(str(corpus.folder) for corpus in self.corpora[:3]) + ", ..." * (len(self.corpora) > 3)
        self.tokenizer = first.tokenizer
        joined = hashlib.blake2b("".join(corpus.fingerprint for corpus in self.corpora).encode(), digest_size=8)
        self.fingerprint = joined.hexdigest() if others else first.fingerprint
        self.highest_role = max(corpus.highest_role for corpus in self.corpora)
        self.has_knowledge = any(corpus.has_knowledge for corpus in self.corpora)
        self._starts = {split: np.cumsum([0, *(len(c.replies[split]) for c in self.corpora)]) for split in SPLITS}
        self._group_starts = self._starts["train"][np.cumsum([0, *map(len, groups)])]
        self._slot_starts = None
        if weights:
            if not np.diff(self._group_starts).all():
                raise UserError("data.path gives a weight to a corpus that has no training samples.")
            shares = np.cumsum([0, *weights]) / math.fsum(weights)
            self._slot_starts = np.round(shares * self.size("train")).astype(np.int64)

    @classmethod
    def open(cls, paths: CorpusPaths) -> Self:
        groups = [[Corpus(folder) for folder in corpus_folders(name)] for name in _names(paths)]
        corpora = [corpus for group in groups for corpus in group]
        first = corpora[0]
        for corpus in corpora:
            if corpus.tokenizer.fingerprint != first.tokenizer.fingerprint:
                raise UserError(
                    f"{corpus.folder} has another tokenizer than {first.folder}. Prepare it again with "
                    f"--tokenizer {first.folder}."
                )
        for name, group in zip(_names(paths), groups, strict=True):
            if len(counts := {corpus.part[1] for corpus in group if corpus.part}) > 1:
                raise UserError(f"{name} holds parts of {min(counts)} and of {max(counts)}. Delete the stale ones.")
        parts = [corpus.part for corpus in corpora if corpus.part]
        for count in {count for _, count in parts}:
            if missing := [f"{n}/{count}" for n in range(1, count + 1) if (n, count) not in parts]:
                log.warning("data.path lacks %d part(s) of a corpus, such as %s.", len(missing), missing[0])
        return cls(groups, list(paths.values()) if isinstance(paths, dict) else None)

    def size(self, split: str) -> int:
        return int(self._starts[split][-1])

    def order(self, split: str, positions: Indices, seed: int) -> Indices:
        """Which sample stands at each position."""
        slots = shuffled(positions, self.size(split), seed)
        if split != "train" or self._slot_starts is None:
            return slots
        # Each group goes through its own epochs at its own pace, so all of its samples get their turn.
        groups, epochs = np.searchsorted(self._slot_starts, slots, "right") - 1, positions // self.size(split)
        indices = np.empty_like(slots)
        for group in np.unique(groups).tolist():
            (slot, next_slot), (start, stop) = (x[group : group + 2] for x in (self._slot_starts, self._group_starts))
            mine = groups == group
            own = epochs[mine] * (next_slot - slot) + slots[mine] - slot
            indices[mine] = start + shuffled(own, int(stop - start), derive_seed(seed, group))
        return indices

    def replies(self, split: str, indices: Indices) -> Indices:
        starts = self._starts[split]
        numbers = np.searchsorted(starts, indices, "right") - 1
        places = numbers << _NODE_BITS | (indices - starts[numbers])
        return numbers << _NODE_BITS | self._each(places, lambda corpus, at: corpus.replies[split][at])

    def others(self, split: str, replies: Indices, bits: np.ndarray) -> Indices:
        """For each reply, the one that its random `bits` choose from its own corpus, and so in its own language.

        A small held-out split borrows them from training.
        """
        found = np.empty_like(replies)
        for number, mine in self._members(replies):
            own = self.corpora[number].replies
            pool = own[split] if len(own[split]) >= _ENOUGH_REPLIES or not len(own["train"]) else own["train"]
            found[mine] = number << _NODE_BITS | pool[bits[mine] % len(pool)]
        return found

    def lengths(self, replies: Indices, layout: SampleLayout) -> Indices:
        return self._each(replies, lambda corpus, nodes: corpus.lengths(nodes, layout))

    def target_counts(self, replies: Indices, layout: SampleLayout) -> Indices:
        return self._each(replies, lambda corpus, nodes: corpus.target_counts(nodes, layout))

    def pieces(self, reply: int) -> list[int]:
        return self.corpora[reply >> _NODE_BITS].pieces(reply & _NODE_MASK)

    def turn_before(self, reply: int) -> str:
        corpus = self.corpora[reply >> _NODE_BITS]
        return self.tokenizer.decode(corpus.pieces(corpus.nodes["parent"][reply & _NODE_MASK]))

    def sample(self, reply: int, layout: SampleLayout, text_of: int | None = None) -> Sample | None:
        pieces = None if text_of is None else self.pieces(text_of)
        return self.corpora[reply >> _NODE_BITS].sample(reply & _NODE_MASK, layout, pieces)

    def _members(self, replies: Indices) -> list[tuple[int, np.ndarray]]:
        numbers = replies >> _NODE_BITS
        return [(number, numbers == number) for number in np.unique(numbers).tolist()]

    def _each(self, replies: Indices, compute: Callable[[Corpus, Indices], Indices]) -> Indices:
        found = np.empty(len(replies), np.int64)
        for number, mine in self._members(replies):
            found[mine] = compute(self.corpora[number], replies[mine] & _NODE_MASK)
        return found
