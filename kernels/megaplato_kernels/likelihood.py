"""The output layer and its cross-entropy together, a chunk of rows at a time.

A micro-batch's logits, [rows, vocabulary], can take more memory than all its other activations. Here only one chunk's
exist at once. Nor are they computed twice: the loss is a plain sum, so each chunk's gradients are known up to a factor
as soon as its logits are. The forward pass adds them up, and the backward pass applies the factor.

A row's target is a bag of one id, so the work on the logits is that of the bag-of-words kernels.

A frozen table, as under LoRA, gets no gradient. It may be stored in a narrower type than `x`, and is then widened a
slice at a time, since a whole copy could take gigabytes.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import aligned
from .backends import Backend
from .bow import bag_terms
from .bow.bags import Bags
from .scores import table_scores

_LOGITS_AT_ONCE = {"cpu": 2**25, "cuda": 2**28}
_WIDENED_AT_ONCE = {"cpu": 2**22, "cuda": 2**25}  # elements of the table
_HEADROOM = 64  # in fp16 the table's gradient is summed this much too small, or it could overflow at any loss scale


class Vocabulary(NamedTuple):
    """The part of the vocabulary that a table has, and how its results join those of the other parts."""

    ids: range  # of the table's first rows. Any further rows are padding
    # From this part's log-sum-exps and targets' logits to those of the whole vocabulary. All are [rows].
    combine: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


def chunk_rows(table_rows: int, device: str) -> int:
    """How many rows' logits exist at once."""
    return max(1, _LOGITS_AT_ONCE["cpu" if device == "cpu" else "cuda"] // table_rows)


def _widened(table: Tensor, dtype: torch.dtype) -> Iterator[tuple[slice, Tensor]]:
    """Yields slices of the table's rows, and those rows in `dtype`. Each overwrites the one before."""
    size = max(1, _WIDENED_AT_ONCE["cpu" if table.is_cpu else "cuda"] // table.size(1))
    size += -size % aligned.MULTIPLE
    buffer = torch.empty_like(table[:size], dtype=dtype)
    for start in range(0, len(table), size):
        part = table[start : start + size]
        yield slice(start, start + size), buffer[: len(part)].copy_(part)


def _scores(x: Tensor, table: Tensor, bias: Tensor | None) -> Tensor:
    return aligned.scores(x, table, bias) if aligned.is_needed(table) else table_scores(x, table, bias)


def _logits(x: Tensor, table: Tensor, bias: Tensor | None, cap: float | None) -> Tensor:
    """x @ table.T + bias in the type of `x`, or under a cap in float32."""
    bias = None if bias is None else bias.to(x.dtype)
    if table.dtype == x.dtype:
        logits = _scores(x, table, bias)
    else:
        logits = aligned.empty_logits(x, table)
        for ids, part in _widened(table, x.dtype):
            logits[:, ids] = _scores(x, part, None if bias is None else bias[ids])
    return logits if cap is None else logits.float().div_(cap).tanh_().mul_(cap)


def _x_gradient(d_logits: Tensor, table: Tensor) -> Tensor:
    if table.dtype == d_logits.dtype:
        return aligned.input_gradient(d_logits, table)
    dx = d_logits.new_zeros(len(d_logits), table.size(1))
    for ids, part in _widened(table, d_logits.dtype):
        dx += _x_gradient(d_logits[:, ids].contiguous() if table.is_cpu else d_logits[:, ids], part)
    return dx


def _chunks(
    x: Tensor, table: Tensor, bias: Tensor | None, targets: Tensor, ids: range, cap: float | None
) -> Iterator[tuple[slice, Tensor, Bags]]:
    """Each chunk's rows, its logits and its targets. The padded table sets the size, so that all parts cut alike."""
    size = chunk_rows(len(table), x.device.type)
    numbers = torch.arange(min(size, len(x)) + 1, device=x.device)
    for start in range(0, len(x), size):
        rows, count = slice(start, start + size), min(size, len(x) - start)
        bags = Bags(targets[rows], numbers[:count], numbers[: count + 1])
        yield rows, _logits(x[rows], table[: len(ids)], None if bias is None else bias[: len(ids)], cap), bags


@torch.no_grad()
def target_log_probabilities(
    x: Tensor,
    table: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    part: Vocabulary,
    backend: Backend | None,
    cap: float | None = None,
) -> Tensor:
    """Of each row's target under softmax(x @ table.T + bias), as [rows] in float32. It has no gradient.

    A soft `cap` turns each logit into cap x tanh(logit / cap).
    """
    found = x.new_empty(len(x), dtype=torch.float32)
    for rows, logits, bags in _chunks(x, table, bias, targets, part.ids, cap):
        log_sums, target_logits = part.combine(*bag_terms(logits, bags, part.ids.start, backend))
        found[rows] = target_logits - log_sums
    return found


class _LogLikelihood(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        table: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        part: Vocabulary,
        backend: Backend | None,
        cap: float | None,
    ) -> Tensor:
        count = len(part.ids)
        total = x.new_zeros((), dtype=torch.float32)
        _, trains_table, trains_bias, *_ = ctx.needs_input_grad
        dx = torch.empty_like(x)
        d_table = torch.empty_like(table, dtype=x.dtype) if trains_table else None
        if d_table is not None:
            d_table[count if len(x) else 0 :].zero_()  # the first chunk writes the rest
        d_bias = torch.zeros_like(bias, dtype=torch.float32) if bias is not None and trains_bias else None
        for rows, logits, bags in _chunks(x, table, bias, targets, part.ids, cap):
            with torch.enable_grad():
                own_log_sums, own_logits = bag_terms(logits.requires_grad_(), bags, part.ids.start, backend)
            log_sums, target_logits = part.combine(own_log_sums, own_logits)
            total += (target_logits - log_sums).sum()
            share = (own_log_sums - log_sums).exp()  # of each row's probability, that is in this part
            (d_logits,) = torch.autograd.grad([own_log_sums, own_logits], logits, [-share, torch.ones_like(share)])
            if cap is not None:  # Its slope is 1 - tanh^2. The logits are not needed again.
                d_logits.addcmul_(d_logits, logits.detach().square_(), value=-(cap**-2))
            d_logits = aligned.like_logits(d_logits, x, table[:count])
            dx[rows] = _x_gradient(d_logits, table[:count])
            if d_table is not None:
                states = x[rows] / _HEADROOM if x.dtype == torch.float16 else x[rows]
                aligned.table_gradient(d_logits, states, d_table[:count], adds=rows.start > 0)
            if d_bias is not None:
                d_bias[:count] += d_logits.sum(0, dtype=torch.float32)
        ctx.gradients = dx, d_table, d_bias
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        dx, d_table, d_bias = ctx.gradients
        del ctx.gradients  # or autograd would copy them
        if d_table is not None:
            d_table.mul_(grad)
            if d_table.dtype == torch.float16:
                d_table.mul_(_HEADROOM)
        d_bias = None if d_bias is None else d_bias.mul_(grad).to(dx.dtype)
        return dx.mul_(grad), d_table, d_bias, None, None, None, None


def log_likelihood(
    x: Tensor,
    table: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    part: Vocabulary,
    backend: Backend | None,
    cap: float | None = None,
) -> Tensor:
    """The sum of `target_log_probabilities`, with a gradient. That of `x` is only this part's term."""
    if torch.is_grad_enabled():
        return _LogLikelihood.apply(x, table, bias, targets, part, backend, cap)
    return target_log_probabilities(x, table, bias, targets, part, backend, cap).sum()
