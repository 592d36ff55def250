"""Attention under any `Scoring`, in the cache's shapes: `q`, keys and values are [batch, heads, rows, size]."""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from megaplato_kernels.attention.scoring import Scoring

_MOST_SCORES = 2**24  # that are computed at once, where torch's own causal attention will not do


def attention(q: Tensor, keys: Tensor, values: Tensor, sees: Tensor | None, scoring: Scoring) -> Tensor:
    """Each query attends to the keys that it `sees`, or to all. The scoring's window is left to the caller."""
    if is_plain_softmax(scoring):
        is_grouped = q.size(1) != keys.size(1)
        return scaled_dot_product_attention(q, keys, values, sees, scale=scoring.scale, enable_gqa=is_grouped)
    scores = capped(by_group(scaled(q, scoring), keys.float().mT), scoring)
    if sees is not None:
        scores.masked_fill_(~sees, -torch.inf)
    return by_group(softmax(scores, scoring).to(values.dtype), values)


def causal_attention(q: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
    """The queries are those of the last rows of `keys`. Each sees its own key and earlier ones, within the window."""
    batch, heads, queries, _ = q.shape
    rows = keys.size(2)
    window = min(scoring.window or rows, rows)
    at_once = max(1, _MOST_SCORES // (batch * heads * rows))
    if is_plain_softmax(scoring) and window == rows:
        if queries == rows:
            scale, is_grouped = scoring.scale, heads != keys.size(1)
            return scaled_dot_product_attention(q, keys, values, is_causal=True, scale=scale, enable_gqa=is_grouped)
        at_once = queries
    outputs, stop = [], rows - queries
    for some in q.split(at_once, 2):
        start, stop = stop, stop + some.size(2)
        first = max(0, start + 1 - window)  # the earliest key that any of them sees
        sees = q.new_ones(stop - start, stop - first, dtype=torch.bool)
        sees = sees.tril_(start - first).triu_(start - first + 1 - window)
        outputs.append(attention(some, keys[:, :, first:stop], values[:, :, first:stop], sees, scoring))
    return torch.cat(outputs, 2)


def is_plain_softmax(scoring: Scoring) -> bool:
    """Returns whether torch's own attention can compute it."""
    return scoring.cap is None and scoring.sinks is None


def scaled(q: Tensor, scoring: Scoring) -> Tensor:
    """The result is float32, since half precision cannot hold large scores."""
    return q.float() * (q.size(-1) ** -0.5 if scoring.scale is None else scoring.scale)


def capped(scores: Tensor, scoring: Scoring) -> Tensor:
    return scores if scoring.cap is None else (scores / scoring.cap).tanh_().mul_(scoring.cap)


def softmax(scores: Tensor, scoring: Scoring) -> Tensor:
    """The second axis of `scores` is the heads, and the last the keys. A head's sink takes a share of its weight."""
    if scoring.sinks is None:
        return scores.softmax(-1)
    sinks = scoring.sinks.float().view(-1, *[1] * (scores.ndim - 2)).expand(*scores.shape[:-1], 1)
    return torch.cat([scores, sinks], -1).softmax(-1)[..., :-1]


def by_group(x: Tensor, other: Tensor) -> Tensor:
    """`x @ other`, where each head of `other` serves a group of the heads of `x`. Both are [batch, heads, ., .]."""
    batch, heads, rows, columns = x.shape
    return (x.reshape(batch, other.size(1), -1, columns) @ other).view(batch, heads, rows, -1)
