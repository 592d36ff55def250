from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import numpy as np
import torch

from megaplato.data.layout import Sample
from megaplato.errors import DivergedError
from megaplato.model.transformer import Transformer
from megaplato.objectives import objective_of
from megaplato.objectives.objective import Backends, Objective

_TOKENS_AT_ONCE = 2048

Item = TypeVar("Item", Sample, Sample | None)


def scoring_objective(model: Transformer) -> Objective:
    # The fused kernels run only where training has checked them.
    return objective_of(model.spec, Backends("batched", "batched") if model.device.type == "cuda" else None)


def chunks(samples: Iterable[Item]) -> Iterator[list[Item]]:
    chunk: list[Item] = []
    tokens = 0
    for sample in samples:
        chunk.append(sample)
        if (tokens := tokens + (len(sample.tokens) if sample else 0)) >= _TOKENS_AT_ONCE:
            yield chunk
            chunk, tokens = [], 0
    if chunk:
        yield chunk


def scores(model: Transformer, mask: int, samples: Iterable[Sample | None]) -> Iterator[dict[str, Any]]:
    """For each sample, what `megaplato score` prints. It is empty for one that was skipped."""
    objective = scoring_objective(model)
    for chunk in chunks(samples):
        with torch.inference_mode():
            scored = objective.score(model, [sample for sample in chunk if sample], mask)
        _check([value for each in scored for value in each.values()])
        found = iter(scored)
        yield from (next(found) if sample else {} for sample in chunk)


def coherences(model: Transformer, mask: int, samples: Iterable[Sample]) -> Iterator[float]:
    """From an evaluator, or from PLATO's selection head."""
    objective = scoring_objective(model)
    for chunk in chunks(samples):
        with torch.inference_mode():
            found = objective.coherences(model, chunk, mask)
        _check(found)
        yield from found


def _check(values: list[Any]) -> None:
    if not all(np.isfinite(value).all() for value in values):
        raise DivergedError
