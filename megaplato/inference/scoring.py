"""Scores given replies with a model, a few thousand tokens at a time."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import torch

from megaplato.data.batch import Batch, Pass
from megaplato.data.chats.trie import Trie, merged, shared_rows
from megaplato.data.sample import Sample
from megaplato.errors import DivergedError
from megaplato.inference.loading import LoadedModel
from megaplato.model.spec import ModelSpec
from megaplato.objectives import objective_of
from megaplato.objectives.metric_sums import Sums, added
from megaplato.objectives.objective import Scores
from megaplato.objectives.prediction import by_sample, response_targets, target_log_probabilities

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


def scores(loaded: LoadedModel, samples: Iterable[Sample | None]) -> Iterator[Scores]:
    """Yields the scores that `megaplato score` prints for each sample. A skipped sample, None, gets an empty dict."""
    for chunk in _chunks(samples):
        with torch.inference_mode():
            scored = loaded.objective.score(loaded.model, [each for each in chunk if each], loaded.tokenizer.mask)
        _check_finite(value for each in scored for value in each.values())
        found = iter(scored)
        yield from (next(found) if sample else {} for sample in chunk)


def coherences(ranker: LoadedModel, samples: Iterable[Sample]) -> Iterator[float]:
    """Yields, for each sample, the ranker's probability that its reply is the true one."""
    for chunk in _chunks(samples):
        with torch.inference_mode():
            found = ranker.objective.coherences(ranker.model, chunk, ranker.tokenizer.mask)
        _check_finite(found)
        yield from found


def likelihood(generator: LoadedModel, samples: Iterable[Sample]) -> dict[str, float]:
    """Returns the perplexity over all the replies, and any related metrics of the objective."""
    sums: Sums = {}
    for chunk in _chunks(samples):
        with torch.inference_mode():
            sums = added(sums, generator.objective.likelihood_sums(generator.model, chunk, generator.tokenizer.mask))
    _check_finite(sums.values())
    return generator.objective.likelihood_metrics(sums)


def shares_contexts(spec: ModelSpec) -> bool:
    """Returns whether `reply_log_probabilities` processes a prefix that several samples share only once."""
    return spec.style.is_templated and objective_of(spec).takes_threads


def reply_log_probabilities(generator: LoadedModel, samples: Sequence[Sample]) -> Iterator[tuple[int, float]]:
    """Yields each sample's index and the log-probability of its whole reply, in the order that is cheapest to run."""
    model, objective = generator.model, generator.objective
    for indices, chunk in _groups(generator.spec, samples):
        with torch.inference_mode():
            if shares_contexts(generator.spec):
                batch = _batch(generator, chunk)
                by_token = target_log_probabilities(model, batch, objective.states(model, batch))
                found = [*map(sum, by_sample(batch, by_token))]
            else:
                found = objective.reply_log_probabilities(model, chunk, generator.tokenizer.mask)
        _check_finite(found)
        yield from zip(indices, found, strict=True)


def reply_batches(generator: LoadedModel, samples: Sequence[Sample]) -> Iterator[tuple[list[int], Batch]]:
    """Yields the samples in batches whose targets are the replies, as (indices, batch). The model must have no z."""
    return ((indices, _batch(generator, chunk)) for indices, chunk in _groups(generator.spec, samples))


def _groups(spec: ModelSpec, samples: Sequence[Sample]) -> Iterator[tuple[list[int], list[Sample]]]:
    """Yields (indices, samples) for each batch. Samples are sorted, so that those with a common prefix are adjacent."""
    order = sorted(range(len(samples)), key=lambda at: samples[at].tokens)
    indices = iter(order)
    for chunk in (_trees if shares_contexts(spec) else _chunks)([samples[at] for at in order]):
        yield [next(indices) for _ in chunk], chunk


def _batch(generator: LoadedModel, samples: list[Sample]) -> Batch:
    if shares_contexts(generator.spec):
        batch = Batch((Pass.of_excerpts([merged([*map(_trie_of, samples)])]),), response_targets(samples))
    else:
        batch = generator.objective.writing_batch(samples, [None] * len(samples), generator.tokenizer.mask)
    return batch.to(generator.model.device)


def _trie_of(sample: Sample) -> Trie:
    return Trie.of_one(sample.tokens, sample.prefix + 1)


def _trees(samples: Sequence[Sample]) -> Iterator[list[Sample]]:
    """Groups samples like `_chunks`, but counts only the tokens that each does not share with the previous one."""
    chunk: list[Sample] = []
    added_tokens = 0
    for sample in samples:
        if chunk:
            added_tokens += len(sample.tokens) - shared_rows([_trie_of(chunk[-1]), _trie_of(sample)])[1]
        if added_tokens > _TOKENS_AT_ONCE:
            yield chunk
            chunk, added_tokens = [], 0
        chunk.append(sample)
    if chunk:
        yield chunk


def _check_finite(values: Iterable[Any]) -> None:
    if not all(np.isfinite(value).all() for value in values):
        raise DivergedError
