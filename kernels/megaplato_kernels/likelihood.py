"""The output layer fused with its cross-entropy, computed a chunk of tokens at a time.

A micro-batch's logits, [tokens, vocabulary], can take more memory than all its other activations. Here only one chunk's
exist at once. Nor are they computed twice: the loss is a plain sum, so each chunk's gradients are known up to a factor
as soon as its logits are. The forward pass adds them up, and the backward pass applies the factor. Only a loss that
weights its tokens by their log-probabilities, as DPO's does, needs the logits again in the backward pass.

A token's target is a bag of one id, so the bag-of-words kernels do the work on the logits.

A frozen weight, as under LoRA, gets no gradient. It may be stored in a lower precision than `x`, and is then upcast a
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
from .skinny import skinny_linear

_LOGITS_AT_ONCE = {"cpu": 2**25, "cuda": 2**28}
_UPCAST_AT_ONCE = {"cpu": 2**22, "cuda": 2**25}  # elements of the weight that are upcast together
_HEADROOM = 64  # in fp16 the weight's gradient is summed divided by this, or it could overflow at any loss scale


class VocabularyShard(NamedTuple):
    """Describes one rank's shard of the vocabulary, and how its results combine with those of the other shards."""

    ids: range  # the token ids of the weight's first rows. Any further rows are padding
    # Maps this shard's log-sum-exps and target logits to those of the whole vocabulary. All are [tokens].
    combine: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


def chunk_tokens(vocab_size: int, device: str) -> int:
    """Returns the number of tokens whose logits exist at once."""
    return max(1, _LOGITS_AT_ONCE["cpu" if device == "cpu" else "cuda"] // vocab_size)


def _upcast_slices(weight: Tensor, dtype: torch.dtype) -> Iterator[tuple[slice, Tensor]]:
    """Yields slices of the weight's rows, each with those rows upcast to `dtype`. All share one buffer."""
    size = max(1, _UPCAST_AT_ONCE["cpu" if weight.is_cpu else "cuda"] // weight.size(1))
    size += -size % aligned.MULTIPLE
    buffer = torch.empty_like(weight[:size], dtype=dtype)
    for start in range(0, len(weight), size):
        part = weight[start : start + size]
        yield slice(start, start + size), buffer[: len(part)].copy_(part)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return aligned.linear_forward(x, weight, bias) if aligned.is_needed(weight) else skinny_linear(x, weight, bias)


def _logits(x: Tensor, weight: Tensor, bias: Tensor | None, cap: float | None) -> Tensor:
    """Returns x @ weight.T + bias, in the dtype of `x` or, with a soft cap, in float32."""
    bias = None if bias is None else bias.to(x.dtype)
    if weight.dtype == x.dtype:
        logits = _linear(x, weight, bias)
    else:
        logits = aligned.empty_logits(x, weight)
        for ids, part in _upcast_slices(weight, x.dtype):
            logits[:, ids] = _linear(x, part, None if bias is None else bias[ids])
    return logits if cap is None else logits.float().div_(cap).tanh_().mul_(cap)


def _x_gradient(d_logits: Tensor, weight: Tensor) -> Tensor:
    if weight.dtype == d_logits.dtype:
        return aligned.input_gradient(d_logits, weight)
    dx = d_logits.new_zeros(len(d_logits), weight.size(1))
    for ids, part in _upcast_slices(weight, d_logits.dtype):
        dx += _x_gradient(d_logits[:, ids].contiguous() if weight.is_cpu else d_logits[:, ids], part)
    return dx


def _chunks(
    x: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, ids: range, cap: float | None
) -> Iterator[tuple[slice, Tensor, Bags]]:
    """Yields each chunk's slice of the tokens, its logits and its targets.

    The chunk size follows from the padded weight, so that all tensor-parallel ranks make the same chunks.
    """
    size = chunk_tokens(len(weight), x.device.type)
    numbers = torch.arange(min(size, len(x)) + 1, device=x.device)
    for start in range(0, len(x), size):
        chunk, count = slice(start, start + size), min(size, len(x) - start)
        bags = Bags(targets[chunk], numbers[:count], numbers[: count + 1])
        yield chunk, _logits(x[chunk], weight[: len(ids)], None if bias is None else bias[: len(ids)], cap), bags


class _GradientAccumulator:
    """Accumulates the gradients of x, the weight and the bias, a chunk at a time."""

    def __init__(self, ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, ids: range, cap: float | None) -> None:
        _, trains_weight, trains_bias, *_ = ctx.needs_input_grad
        self._count, self._cap = len(ids), cap
        self._dx = torch.empty_like(x)
        self._d_weight = torch.empty_like(weight, dtype=x.dtype) if trains_weight else None
        if self._d_weight is not None:
            self._d_weight[len(ids) if len(x) else 0 :].zero_()  # the first chunk writes the rest
        self._d_bias = torch.zeros_like(bias, dtype=torch.float32) if bias is not None and trains_bias else None

    def add(self, x: Tensor, weight: Tensor, chunk: slice, logits: Tensor, d_logits: Tensor) -> None:
        """Adds one chunk's gradients. It may overwrite `logits` and `d_logits`."""
        weight = weight[: self._count]
        if self._cap is not None:  # The soft cap's derivative is 1 - tanh^2.
            d_logits.addcmul_(d_logits, logits.detach().square_(), value=-(self._cap**-2))
        d_logits = aligned.aligned_gradient(d_logits, x[chunk], weight)
        self._dx[chunk] = _x_gradient(d_logits, weight)
        if self._d_weight is not None:
            inputs = x[chunk] / _HEADROOM if x.dtype == torch.float16 else x[chunk]
            aligned.weight_gradient(d_logits, inputs, self._d_weight[: self._count], adds=chunk.start > 0)
        if self._d_bias is not None:
            self._d_bias[: self._count] += d_logits.sum(0, dtype=torch.float32)

    def scaled(self, factor: Tensor | None) -> tuple[Tensor | None, ...]:
        """Scales the gradients in place by `factor`, and returns them as `backward` must. Call it only once."""
        dx, d_weight, d_bias = self._dx, self._d_weight, self._d_bias
        for each in dx, d_weight, d_bias:
            if each is not None and factor is not None:
                each.mul_(factor)
        if d_weight is not None and d_weight.dtype == torch.float16:
            d_weight.mul_(_HEADROOM)
        return dx, d_weight, None if d_bias is None else d_bias.to(dx.dtype), None, None, None, None


class _LogProbabilities(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        part: VocabularyShard,
        backend: Backend | None,
        cap: float | None,
    ) -> Tensor:
        lse, target_logits = x.new_empty(2, len(x), dtype=torch.float32)
        for chunk, logits, bags in _chunks(x, weight, bias, targets, part.ids, cap):
            lse[chunk], target_logits[chunk] = part.combine(*bag_terms(logits, bags, part.ids.start, backend))
        ctx.save_for_backward(x, weight, bias, targets)
        ctx.others = lse, part.ids, backend, cap
        return target_logits - lse

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, targets = ctx.saved_tensors
        lse, ids, backend, cap = ctx.others
        gradients = _GradientAccumulator(ctx, x, weight, bias, ids, cap)
        for chunk, logits, bags in _chunks(x, weight, bias, targets, ids, cap):
            with torch.enable_grad():
                local_lse, local_logits = bag_terms(logits.requires_grad_(), bags, ids.start, backend)
            share = (local_lse - lse[chunk]).exp()  # each token's probability mass in this shard
            (d_logits,) = torch.autograd.grad([local_lse, local_logits], logits, [-share * grad[chunk], grad[chunk]])
            gradients.add(x, weight, chunk, logits, d_logits)
        return gradients.scaled(None)


def target_log_probabilities(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    part: VocabularyShard,
    backend: Backend | None,
    cap: float | None = None,
) -> Tensor:
    """Returns the log-probability of each token's target under softmax(x @ weight.T + bias): [tokens], in float32.

    A soft `cap` turns each logit into cap x tanh(logit / cap). The gradient of `x` is only this shard's contribution.
    """
    return _LogProbabilities.apply(x, weight, bias, targets, part, backend, cap)


class _LogLikelihood(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        part: VocabularyShard,
        backend: Backend | None,
        cap: float | None,
    ) -> Tensor:
        total = x.new_zeros((), dtype=torch.float32)
        ctx.gradients = _GradientAccumulator(ctx, x, weight, bias, part.ids, cap)
        for chunk, logits, bags in _chunks(x, weight, bias, targets, part.ids, cap):
            with torch.enable_grad():
                local_lse, local_logits = bag_terms(logits.requires_grad_(), bags, part.ids.start, backend)
            lse, target_logits = part.combine(local_lse, local_logits)
            total += (target_logits - lse).sum()
            share = (local_lse - lse).exp()
            (d_logits,) = torch.autograd.grad([local_lse, local_logits], logits, [-share, torch.ones_like(share)])
            ctx.gradients.add(x, weight, chunk, logits, d_logits)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        found = ctx.gradients.scaled(grad)
        del ctx.gradients  # or autograd would copy them
        return found


def log_likelihood(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    part: VocabularyShard,
    backend: Backend | None,
    cap: float | None = None,
) -> Tensor:
    """Returns the sum of `target_log_probabilities`. Its gradient takes one matmul fewer than summing those would."""
    if torch.is_grad_enabled():
        return _LogLikelihood.apply(x, weight, bias, targets, part, backend, cap)
    return target_log_probabilities(x, weight, bias, targets, part, backend, cap).sum()
