from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import torch

from megaplato.data.layout import Sample
from megaplato.model.transformer import Transformer
from megaplato.objectives import objective_of

_SAMPLES_AT_ONCE = 32


def scores(model: Transformer, mask: int, samples: Iterable[Sample | None]) -> Iterator[dict[str, Any]]:
    """For each sample, what `megaplato score` prints. It is empty for one that was skipped."""
    objective, samples = objective_of(model.spec), iter(samples)
    while chunk := list(islice(samples, _SAMPLES_AT_ONCE)):
        with torch.inference_mode():
            found = iter(objective.score(model, [sample for sample in chunk if sample], mask))
        yield from (next(found) if sample else {} for sample in chunk)
