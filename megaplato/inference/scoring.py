"""Runs a model over given replies, a few thousand tokens at a time."""

from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import numpy as np
import torch

from megaplato.data.sample import Sample
from megaplato.errors import DivergedError
from megaplato.inference.loading import Loaded
from megaplato.objectives.objective import Scores
from megaplato.objectives.tally import Sums, added

_TOKENS_AT_ONCE = 2048

Item = TypeVar("Item", Sample, Sample | None)


def _chunks(samples: Iterable[Item]) -> Iterator[list[Item]]:
    chunk: list[Item] = []
    tokens = 0
    for sample in samples:
        chunk.append(sample)
        tokens += len(sample.tokens) if sample else 0
        if tokens >= _TOKENS_AT_ONCE:
            yield chunk
            chunk = []
            tokens = 0
    if chunk:
        yield chunk


def scores(loaded: Loaded, samples: Iterable[Sample | None]) -> Iterator[Scores]:
    """For each sample, what `megaplato score` prints. It is empty for a sample that was skipped."""
    for chunk in _chunks(samples):
        with torch.inference_mode():
            scored = loaded.objective.score(loaded.model, [each for each in chunk if each], loaded.tokenizer.mask)
        _check_finite(value for each in scored for value in each.values())
        found = iter(scored)
        yield from (next(found) if sample else {} for sample in chunk)


def coherences(ranker: Loaded, samples: Iterable[Sample]) -> Iterator[float]:
    """For each sample, the probability that its reply is the true one."""
    for chunk in _chunks(samples):
        with torch.inference_mode():
            found = ranker.objective.coherences(ranker.model, chunk, ranker.tokenizer.mask)
        _check_finite(found)
        yield from found


def likelihood(generator: Loaded, samples: Iterable[Sample]) -> dict[str, float]:
    """The perplexity of all the replies together, and whatever else the objective measures with it."""
    sums: Sums = {}
    for chunk in _chunks(samples):
        with torch.inference_mode():
            sums = added(sums, generator.objective.likelihood_sums(generator.model, chunk, generator.tokenizer.mask))
    _check_finite(sums.values())
    return generator.objective.likelihood_metrics(sums)


def _check_finite(values: Iterable[Any]) -> None:
    if not all(np.isfinite(value).all() for value in values):
        raise DivergedError
