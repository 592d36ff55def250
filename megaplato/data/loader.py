"""Cuts the shuffled samples into steps, and builds one rank's micro-batches for each."""

import logging
import math
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from megaplato.config import SampleLayout
from megaplato.data.batch import Batch
from megaplato.data.corpus import Corpus, Indices
from megaplato.data.packing import pack
from megaplato.data.shuffle import shuffled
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
    tokens: int  # in the whole step, like `targets`
    targets: int
    position: int  # where the next step starts


@dataclass(frozen=True)
class Loader:
    """A step's samples depend on the seed, the position and `batch_tokens` alone. A position counts samples."""

    corpus: Corpus
    split: str
    layout: SampleLayout
    batch_tokens: int
    micro_tokens: int
    seed: int
    share: Share

    @property
    def epoch_size(self) -> int:
        return len(self.corpus.replies[self.split])

    def replies(self, start: int, stop: int) -> Indices:
        return self.corpus.replies[self.split][shuffled(np.arange(start, stop), self.epoch_size, self.seed)]

    def steps(self, position: int, end: int | None) -> Iterator[Step]:
        window = 64
        while end is None or position < end:
            stop = position + window if end is None else min(position + window, end)
            replies = self.replies(position, stop)
            lengths, targets = self.corpus.sizes(replies, self.layout)
            count = int(np.searchsorted(lengths.cumsum(), self.batch_tokens, side="right"))
            if count == len(replies) and stop != end:
                window *= 2
                continue
            position += count
            usable = np.flatnonzero(lengths[:count])
            if len(usable):
                batches = self._batches(replies[usable].tolist(), lengths[usable].tolist())
                yield Step(batches, int(lengths[usable].sum()), int(targets[usable].sum()), position)

    def _batches(self, replies: list[int], lengths: list[int]) -> dict[int, Batch]:
        groups = pack(lengths, self.micro_tokens, self.share.replicas * self.share.multiple)
        batches = {}
        for number in range(self.share.replica, len(groups), self.share.replicas):
            samples = (self.corpus.sample(replies[index], self.layout) for index in groups[number])
            batches[number] = Batch.of([sample for sample in samples if sample])
        return batches

    def survey(self) -> float:
        """Warns of skipped samples, and estimates the steps in an epoch, from the first samples of the order."""
        lengths, _ = self.corpus.sizes(self.replies(0, min(self.epoch_size, _SURVEY_SAMPLES)), self.layout)
        cause = f"the turn before the reply is longer than data.max_context={self.layout.max_context} allows"
        if not lengths.any():
            raise UserError(f"No {self.split} sample can be used: in each, {cause}. Raise it.")
        if skipped := np.mean(lengths == 0):
            log.warning("%.2g%% of the %s samples are skipped: %s.", 100 * skipped, self.split, cause)
        # A step ends short of its budget by half of the sample that did not fit, which tends to be a long one.
        filled = self.batch_tokens - math.floor((lengths**2).sum() / lengths.sum() / 2)
        return float(self.epoch_size * lengths.mean() / filled)


def built_ahead(items: Iterator[T]) -> Generator[T, None, None]:
    """Builds the next item in a thread while the caller works on this one."""
    with ThreadPoolExecutor(1, thread_name_prefix="loader") as pool:
        coming = pool.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = pool.submit(next, items, None)
            yield item
