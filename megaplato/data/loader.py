"""Cuts the shuffled samples into steps, and builds one rank's micro-batches for each.

A run's place in the data is one number, its position: how many samples it has gone past. For each step, every rank

1. computes which samples come next, and their lengths, without reading any token;
2. takes as many as fit in `batch_tokens`;
3. splits them into evenly filled micro-batches, which the replicas take in turn;
4. has the objective build only its own.

The first three give the same answer on every rank, so the ranks never talk about data. In a chat template, a step
counts only the tokens in the loss, and the third stage also reads its samples' prefixes.
"""

import logging
import math
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Protocol, TypeVar

import numpy as np

from megaplato.config import SampleLayout
from megaplato.data.batch import Batch
from megaplato.data.curriculum import Curriculum
from megaplato.data.micro_batches import split_into_micro_batches
from megaplato.data.mixture import Mixture
from megaplato.data.sample_set import SampleSet
from megaplato.data.trees import Indices
from megaplato.errors import UserError

log = logging.getLogger(__name__)
T = TypeVar("T")

_SURVEY_SAMPLES = 65_536


class Batcher(Protocol):
    """What the loader needs of an objective. objectives/objective.py has the contract."""

    @property
    def preview(self) -> "Batcher | None": ...

    def token_counts(self, chosen: SampleSet) -> Indices: ...

    def batch(self, chosen: SampleSet) -> Batch: ...


@dataclass(frozen=True)
class ReplicaShare:
    """Says which of a step's micro-batches belong to this data-parallel replica."""

    replica: int = 0
    replicas: int = 1
    multiple: int = 1  # a pipeline takes a replica's micro-batches in rounds of this many


@dataclass(frozen=True)
class Step:
    """Holds this rank's micro-batches of one optimiser step, and the whole step's counts."""

    batches: dict[int, Batch]  # this rank's, by their number in the whole step
    tokens: int  # input tokens, in the whole step
    reply_tokens: int  # tokens in the loss
    position: int  # where the next step starts
    previews: dict[int, Batch]  # this rank's batches of the objective's `preview`, if it has one
    samples: SampleSet  # of the whole step


@dataclass(frozen=True)
class Epoch:
    """Holds the size of an epoch."""

    samples: int
    tokens: int  # as train.batch_tokens counts them. It is an estimate, as are the steps
    steps: int
    skipped: int  # an estimate of how many of the samples are not trained on

    def __str__(self) -> str:
        return (
            f"{describe_samples(self.samples, self.skipped)}, about {self.tokens:,} tokens and about {self.steps:,} "
            "step(s)"
        )


def describe_samples(samples: int, skipped: int) -> str:
    return f"{samples:,} samples" + (f" (about {skipped:,} of them skipped)" if skipped else "")


@dataclass(frozen=True)
class Loader:
    """Builds one rank's steps from a split. It has no state, so it can start at any position."""

    corpus: Mixture
    split: str
    sample_layout: SampleLayout
    seed: int
    objective: Batcher
    batch_tokens: int
    micro_tokens: int
    share: ReplicaShare
    curriculum: Curriculum | None = None

    @property
    def epoch_size(self) -> int:
        return self.corpus.size(self.split)

    @property
    def first_epoch(self) -> int:
        """The position at which the ordinary epochs start, after any curriculum."""
        return self.curriculum.length if self.curriculum else 0

    def at(self, positions: Indices) -> tuple[Indices, Indices]:
        """Returns the keys of the samples at these positions, and their lengths: 0 for one that is skipped."""
        shift = -self.first_epoch % self.epoch_size  # so that the curriculum ends where an epoch does
        indices = self.corpus.order(self.split, positions + shift, self.seed)
        keys = self.corpus.keys(self.split, indices)
        lengths = self.corpus.lengths(keys, self.sample_layout)
        if self.curriculum:
            lengths = np.where(self.curriculum.admits(indices, positions), lengths, 0)
        return keys, lengths

    def steps(self, position: int, end: int | None) -> Iterator[Step]:
        """Yields the steps from a position up to `end`, or for ever if that is None."""
        window = 64  # how many positions to look at. It grows until it holds more than a step
        while end is None or position < end:
            stop = position + window if end is None else min(position + window, end)
            keys, lengths = self.at(np.arange(position, stop))
            totals = self.corpus.step_shares(keys, lengths, self.sample_layout).cumsum()
            first = totals[totals > 0][:1].sum()  # an excerpt of a thread may be longer than a step, and is then one
            count = int(np.searchsorted(totals, max(self.batch_tokens, first), side="right"))
            if count == len(keys) and stop != end:
                window *= 2
                continue
            used = np.flatnonzero(lengths[:count])
            if len(used):
                yield self.step_of(keys[used], position + used, lengths[used], position + count)
            position += count

    def step_of(self, keys: Indices, positions: Indices, lengths: Indices, end: int) -> Step:
        """Builds the step of these samples, after which the run is at the position `end`."""
        chosen = SampleSet(self.corpus, self.split, self.sample_layout, self.seed, keys, positions, lengths)
        sizes = self.micro_tokens, self.share.replicas * self.share.multiple
        groups, shared = self.corpus.micro_batches(keys, self.objective.token_counts(chosen).tolist(), *sizes)
        previews = {}
        if preview := self.objective.preview:
            previews = self._own_batches(
                preview, chosen, split_into_micro_batches(preview.token_counts(chosen).tolist(), *sizes)
            )
        reply_tokens = int(self.corpus.target_counts(keys, self.sample_layout).sum())
        batches = self._own_batches(self.objective, chosen, groups)
        return Step(batches, int(lengths.sum()) - shared, reply_tokens, end, previews, chosen)

    def _own_batches(self, batcher: Batcher, chosen: SampleSet, groups: list[list[int]]) -> dict[int, Batch]:
        mine = range(self.share.replica, len(groups), self.share.replicas)
        return {number: batcher.batch(chosen.subset(groups[number])) for number in mine}

    def check(self, *, warns: bool = True) -> None:
        """Refuses a split whose samples are all skipped, and warns if some are. It checks only an epoch's start."""
        _, lengths = self.at(self.first_epoch + np.arange(min(self.epoch_size, _SURVEY_SAMPLES)))
        cause = f"the turn before the reply is longer than data.max_context={self.sample_layout.max_context} allows"
        if not lengths.any():
            raise UserError(f"No {self.split} sample can be used: in each, {cause}. Raise it.")
        if warns and (skipped := np.mean(lengths == 0)):
            log.warning("%.2g%% of the %s samples are skipped: %s.", 100 * skipped, self.split, cause)

    def epoch(self) -> Epoch:
        size = self.epoch_size
        lengths = self._survey(self.first_epoch, self.first_epoch + size)
        tokens, skipped = round(size * lengths.mean()), round(size * np.mean(lengths == 0))
        return Epoch(size, tokens, math.ceil(self._steps_for(size, lengths)), skipped)

    def _survey(self, start: int, end: int) -> Indices:
        """Returns how much of train.batch_tokens each of some evenly spaced samples between two positions takes."""
        positions = np.linspace(start, end - 1, min(end - start, _SURVEY_SAMPLES)).round().astype(np.int64)
        return self.corpus.step_shares(*self.at(positions), self.sample_layout)

    def steps_between(self, start: int, end: int) -> float:
        """Estimates the steps from one position to another."""
        if start >= end:
            return 0
        return self._steps_for(end - start, self._survey(start, end))

    def _steps_for(self, count: int, lengths: Indices) -> float:
        """Estimates the steps that `count` samples take, by cutting a survey of their `lengths` as `steps` would."""
        totals = lengths[lengths > 0].cumsum()
        steps, taken, spent = 0, 0, 0
        while taken < len(totals) and totals[-1] - spent > self.batch_tokens:
            taken = max(taken + 1, int(totals.searchsorted(spent + self.batch_tokens, "right")))
            steps, spent = steps + 1, totals[taken - 1]
        return float((steps + (lengths.sum() - spent) / self.batch_tokens) * count / len(lengths))


def built_ahead(items: Iterator[T]) -> Generator[T, None, None]:
    """Builds the next item in a thread while the caller works on this one."""
    with ThreadPoolExecutor(1, thread_name_prefix="loader") as pool:
        coming = pool.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = pool.submit(next, items, None)
            yield item
