"""Options by which a model's attention differs from softmax(q k^T / sqrt(size)). They mean the same in transformers."""

from typing import NamedTuple

from torch import Tensor


class ScoringOptions(NamedTuple):
    scale: float | None = None  # multiplies q . k. None is size**-0.5
    window: int | None = None  # a query sees only the last so many tokens of its path, itself included
    cap: float | None = None  # a soft cap: each score becomes cap x tanh(score / cap)
    sinks: Tensor | None = None  # [heads of q]: one more logit in each softmax's denominator. It gets a gradient


PLAIN = ScoringOptions()


class BackendScoring(NamedTuple):
    """Holds ScoringOptions in the form that the backends take. The window has become part of the packing."""

    scale: float
    cap: float | None
    sinks: Tensor | None  # [queries of the grouped packing, heads of k], in float32


def for_backends(scoring: ScoringOptions, q: Tensor, group: int) -> BackendScoring:
    """Fills in the scale, and repeats the sinks for every row of `q`, so that autograd sums their gradients."""
    scale = q.size(2) ** -0.5 if scoring.scale is None else float(scoring.scale)
    cap = None if scoring.cap is None else float(scoring.cap)
    sinks = None if scoring.sinks is None else scoring.sinks.float().unflatten(0, (-1, group)).T.repeat(len(q), 1)
    return BackendScoring(scale, cap, sinks)
