"""Cuts the shuffled samples into steps, and builds one rank's micro-batches for each."""

import logging
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from megaplato.data.batch import Batch
from megaplato.data.builder import Builder
from megaplato.data.corpus import Indices
from megaplato.data.curriculum import Curriculum
from megaplato.data.micro_batches import split_into_micro_batches
from megaplato.errors import UserError

log = logging.getLogger(__name__)
T = TypeVar("T")

_SURVEY_SAMPLES = 65_536


@dataclass(frozen=True)
class Share:
    """Which micro-batches are this rank's, and how many its schedule can take."""

    replica: int = 0
    replicas: int = 1
    multiple: int = 1


@dataclass(frozen=True)
class Step:
    batches: dict[int, Batch]  # this rank's, by their number in the whole step
    tokens: int  # in the whole step
    position: int  # where the next step starts


@dataclass(frozen=True)
class Loader:
    """A step's samples depend on the seed, the position and `batch_tokens` alone. A position counts samples."""

    builder: Builder
    batch_tokens: int
    micro_tokens: int
    share: Share
    curriculum: Curriculum | None = None

    @property
    def epoch_size(self) -> int:
        return self.builder.corpus.size(self.builder.split)

    @property
    def first_epoch(self) -> int:
        """The position at which it starts."""
        return self.curriculum.length if self.curriculum else 0

    def at(self, positions: Indices) -> tuple[Indices, Indices]:
        """The replies at these positions, and their samples' lengths: 0 for one that is passed over."""
        builder = self.builder
        # The run-in ends where an epoch does, so that whole ones follow.
        indices = builder.corpus.order(builder.split, positions + -self.first_epoch % self.epoch_size, builder.seed)
        replies = builder.corpus.replies(builder.split, indices)
        lengths = builder.corpus.lengths(replies, builder.layout)
        return replies, lengths * self.curriculum.admits(indices, positions) if self.curriculum else lengths

    def steps(self, position: int, end: int | None) -> Iterator[Step]:
        window = 64
        while end is None or position < end:
            stop = position + window if end is None else min(position + window, end)
            replies, lengths = self.at(np.arange(position, stop))
            count = int(np.searchsorted(lengths.cumsum(), self.batch_tokens, side="right"))
            if count == len(replies) and stop != end:
                window *= 2
                continue
            used = np.flatnonzero(lengths[:count])
            if len(used):
                batches = self._batches(replies[used], position + used, lengths[used])
                yield Step(batches, int(lengths[used].sum()), position + count)
            position += count

    def _batches(self, replies: Indices, positions: Indices, lengths: Indices) -> dict[int, Batch]:
        rows = self.builder.rows(replies, positions, lengths).tolist()
        groups = split_into_micro_batches(rows, self.micro_tokens, self.share.replicas * self.share.multiple)
        mine = range(self.share.replica, len(groups), self.share.replicas)
        return {number: self.builder.build(replies[groups[number]], positions[groups[number]]) for number in mine}

    def check(self) -> None:
        """Warns of skipped samples, judging by the first of an epoch."""
        _, lengths = self.at(self.first_epoch + np.arange(min(self.epoch_size, _SURVEY_SAMPLES)))
        split, limit = self.builder.split, self.builder.layout.max_context
        cause = f"the turn before the reply is longer than data.max_context={limit} allows"
        if not lengths.any():
            raise UserError(f"No {split} sample can be used: in each, {cause}. Raise it.")
        if skipped := np.mean(lengths == 0):
            log.warning("%.2g%% of the %s samples are skipped: %s.", 100 * skipped, split, cause)

    def steps_between(self, start: int, end: int) -> float:
        """An estimate, from samples spread evenly over the way."""
        if start >= end:
            return 0
        _, lengths = self.at(np.linspace(start, end - 1, min(end - start, _SURVEY_SAMPLES)).round().astype(np.int64))
        # A step ends short of its budget by half of the sample that did not fit, which tends to be a long one.
        filled = self.batch_tokens - (lengths**2).sum() // max(1, 2 * lengths.sum())
        return float((end - start) * lengths.mean() / filled)


def built_ahead(items: Iterator[T]) -> Generator[T, None, None]:
    """Builds the next item in a thread while the caller works on this one."""
    with ThreadPoolExecutor(1, thread_name_prefix="loader") as pool:
        coming = pool.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = pool.submit(next, items, None)
            yield item
