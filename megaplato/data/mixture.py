"""Reads several corpora with one tokenizer as one: the parts of a large corpus, or languages mixed by weight.

Three kinds of number lead from a place in training to a message:

    position   how many samples the run has read before this one, over all epochs
    index      the sample's number in its split, counting through the corpora in turn
    key        the corpus's number in the high bits, and the sample's own number there in the low ones

A sample is a reply, whose own number is its node. threads/mixture.py has samples of several replies.
"""

import hashlib
import logging
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Self, TypeVar

import numpy as np

from megaplato.config import CorpusPaths, SampleLayout
from megaplato.data.corpus import BYTES_CHECKED_AT_ONCE, CORPUS, Corpus
from megaplato.data.micro_batches import split_into_micro_batches
from megaplato.data.sample import Sample
from megaplato.data.shuffle import shuffled
from megaplato.data.trees import Indices
from megaplato.errors import UserError
from megaplato.folders import expand_home
from megaplato.seeds import derive_seed
from megaplato.text.message import SPLITS

log = logging.getLogger(__name__)

_NODE_BITS = 44
_NODE_MASK = 2**_NODE_BITS - 1
ENOUGH_REPLIES = 100  # in a held-out split, to draw negatives from

Number = TypeVar("Number", int, Indices)


def key_of(corpus: int, own: Number) -> Number:
    return corpus << _NODE_BITS | own


def place_of(key: int) -> tuple[int, int]:
    """Returns the corpus's number and the sample's own number, which `key_of` has joined."""
    return key >> _NODE_BITS, key & _NODE_MASK


def _names(paths: CorpusPaths) -> list[str]:
    return [paths] if isinstance(paths, str) else list(paths)


def corpus_folders(path: str) -> list[Path]:
    """Returns the folder of the corpus at a path, or that of each part if the path holds a corpus in parts."""
    folder = Path(expand_home(path))
    parts = [] if CORPUS.holds(folder) else sorted(filter(CORPUS.holds, folder.glob("[!.]*")))
    return parts or [folder]


def stored_folders(paths: CorpusPaths) -> list[Path]:
    """Returns the folders of those corpora that exist."""
    return [folder for name in _names(paths) for folder in corpus_folders(name) if CORPUS.holds(folder)]


def has_knowledge(paths: CorpusPaths) -> bool:
    """Returns whether any of the corpora has knowledge. It reads only their manifests."""
    for folder in stored_folders(paths):
        with CORPUS.parsing(folder) as manifest:
            if manifest["has_knowledge"]:
                return True
    return False


class Mixture:
    """Numbers, shuffles and reads the samples of one or more corpora. Each of its samples is one reply."""

    def __init__(self, groups: Sequence[Sequence[Corpus]], weights: Sequence[float] | None = None) -> None:
        """Each group is the parts of one corpus. With `weights`, each group gets that share of an epoch's replies."""
        self.groups = groups
        self.weights = weights
        self.corpora = [corpus for group in groups for corpus in group]
        self.users_corpora = [corpus for corpus in self.corpora if not corpus.is_replay]
        self.tokenizer = self.corpora[0].tokenizer
        self.highest_role = max(corpus.highest_role for corpus in self.corpora)
        self.has_knowledge = any(corpus.has_knowledge for corpus in self.corpora)
        # The first index of each corpus and of each group, and the end of the last.
        numbers = range(len(self.corpora))
        self._starts = {split: np.cumsum([0, *(self._size_of(each, split) for each in numbers)]) for split in SPLITS}
        self._group_starts = self._starts["train"][np.cumsum([0, *map(len, groups)])]
        self._share_starts = None  # with weights, where each group's share of an epoch starts
        if weights:
            if not np.diff(self._group_starts).all():
                raise UserError("data.path gives a weight to a corpus that has no training samples.")
            replies = [sum(len(corpus.replies["train"]) for corpus in group) for group in groups]
            by_sample = np.diff(self._group_starts) / replies * weights
            shares = np.cumsum([0, *by_sample]) / math.fsum(by_sample)
            self._share_starts = np.round(shares * self.size("train")).astype(np.int64)

    @classmethod
    def open(cls, paths: CorpusPaths) -> Self:
        folders = [corpus_folders(name) for name in _names(paths)]
        bytes_to_check = BYTES_CHECKED_AT_ONCE // sum(map(len, folders))
        groups = [[Corpus(folder, bytes_to_check) for folder in group] for group in folders]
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

    def with_replay(self, folder: Path) -> Self:
        return type(self)([*self.groups, [Corpus(folder, is_replay=True)]])

    @property
    def name(self) -> str:
        names = [str(corpus.folder) for corpus in self.users_corpora]
        return ", ".join(names if len(names) <= 3 else [*names[:3], "..."])

    @property
    def fingerprint(self) -> str:
        """A hash of the user's corpora. Replay data is left out, since a run can generate that again."""
        if len(self.users_corpora) == 1:
            return self.users_corpora[0].fingerprint
        joined = "".join(corpus.fingerprint for corpus in self.users_corpora)
        return hashlib.blake2b(joined.encode(), digest_size=8).hexdigest()

    def size(self, split: str) -> int:
        return int(self._starts[split][-1])

    def _size_of(self, number: int, split: str) -> int:
        return len(self.corpora[number].replies[split])

    def _samples_at(self, number: int, split: str, indices: Indices) -> Indices:
        return self.corpora[number].replies_at(split, indices)

    def order(self, split: str, positions: Indices, seed: int) -> Indices:
        """Returns the index of the sample that stands at each position."""
        places = shuffled(positions, self.size(split), seed)
        if split != "train" or self._share_starts is None:
            return places
        # A place falls in one group's share. Each group goes through its own epochs at its own pace, so all of its
        # samples get their turn.
        groups = np.searchsorted(self._share_starts, places, "right") - 1
        epochs = positions // self.size(split)
        indices = np.empty_like(places)
        for group in np.unique(groups).tolist():
            share_start, share_stop = self._share_starts[group : group + 2]
            start, stop = self._group_starts[group : group + 2]
            mine = groups == group
            own_positions = epochs[mine] * (share_stop - share_start) + places[mine] - share_start
            indices[mine] = start + shuffled(own_positions, int(stop - start), derive_seed(seed, group))
        return indices

    def keys(self, split: str, indices: Indices) -> Indices:
        starts = self._starts[split]
        numbers = np.searchsorted(starts, indices, "right") - 1
        places = numbers << _NODE_BITS | indices - starts[numbers]
        return self._ask_each_corpus(places, lambda number, own: key_of(number, self._samples_at(number, split, own)))

    def others(self, split: str, replies: Indices, bits: np.ndarray) -> Indices:
        """Returns, for each reply, one that its random `bits` choose from the same corpus, and so the same language.

        A small held-out split draws them from the training split.
        """
        found = np.empty_like(replies)
        for number, mine in self._by_corpus(replies):
            corpus = self.corpora[number]
            is_small = len(corpus.replies[split]) < ENOUGH_REPLIES
            pool = "train" if is_small and len(corpus.replies["train"]) else split
            indices = (bits[mine] % len(corpus.replies[pool])).astype(np.int64)
            found[mine] = key_of(number, corpus.replies_at(pool, indices))
        return found

    def lengths(self, keys: Indices, layout: SampleLayout) -> Indices:
        return self._ask_each_corpus(keys, lambda number, nodes: self.corpora[number].lengths(nodes, layout))

    def target_counts(self, keys: Indices, layout: SampleLayout) -> Indices:
        return self._ask_each_corpus(keys, lambda number, nodes: self.corpora[number].target_counts(nodes, layout))

    def step_shares(self, keys: Indices, lengths: Indices, layout: SampleLayout) -> Indices:
        """Returns how much of train.batch_tokens each sample takes."""
        return lengths

    def micro_batches(
        self, keys: Indices, lengths: Sequence[int], budget: int, multiple: int
    ) -> tuple[list[list[int]], int]:
        """Returns a step's micro-batches, as indices into `keys`, and the tokens that sharing prefixes saves."""
        return split_into_micro_batches(lengths, budget, multiple), 0

    def samples_in(self, key: int, layout: SampleLayout) -> list[Sample]:
        """Returns each reply of a sample alone, in its context."""
        return [sample for reply in self.replies_in(key) if (sample := self.sample(reply, layout))]

    def replies_in(self, key: int) -> list[int]:
        """Returns the replies that a sample trains on, each as a key made of its corpus's number and its node."""
        return [key]

    def token_ids(self, reply: int) -> list[int]:
        number, node = place_of(reply)
        return self.corpora[number].token_ids(node)

    def turn_before(self, reply: int) -> str:
        number, node = place_of(reply)
        corpus = self.corpora[number]
        return self.tokenizer.decode(corpus.token_ids(corpus.nodes["parent"][node]))

    def sample(self, reply: int, layout: SampleLayout, text_of: int | None = None) -> Sample | None:
        """Returns the reply in its context. Given `text_of`, it is a negative, which has that other reply's text."""
        number, node = place_of(reply)
        return self.corpora[number].sample(node, layout, None if text_of is None else self.token_ids(text_of))

    def _by_corpus(self, keys: Indices) -> list[tuple[int, np.ndarray]]:
        """Returns each corpus's number, with a mask of the keys that are its own."""
        numbers = keys >> _NODE_BITS
        return [(number, numbers == number) for number in np.unique(numbers).tolist()]

    def _ask_each_corpus(self, keys: Indices, compute: Callable[[int, Indices], Indices]) -> Indices:
        """Returns a value for each key. `compute` is called once for each corpus, with its number and its samples'."""
        found = np.empty(len(keys), np.int64)
        for number, mine in self._by_corpus(keys):
            found[mine] = compute(number, keys[mine] & _NODE_MASK)
        return found
