"""The block of plain_block.py, as autograd functions that call fused kernels and have explicit backward passes.

Each function does its pointwise work in one pass over memory, and saves less for the backward pass than autograd would.
Under tensor parallelism, `_Projection` and `_Activation` are column-parallel: the ranks all-reduce the input's gradient
while they compute the weight's. `_ResidualSum` and `_ResidualSumAndNorm` are row-parallel: the ranks all-reduce the
output. Tensors are [tokens, features].
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megaplato.model.plain_block import BlockPass
from megaplato.parallel.flat import WeightAndBias
from megaplato.parallel.layers import linear_forward
from megaplato_kernels.columns import cat_columns
from megaplato_kernels.dropout import DropoutMask
from megaplato_kernels.linear import input_gradient, write_weight_gradient
from megaplato_kernels.pointwise import PointwiseKernels


class ProjectedHeads(NamedTuple):
    """Describes the queries, the keys or the values in a projection's output: their heads, and any norm and RoPE."""

    num_heads: int
    norm: WeightAndBias | None = None
    cos_sin: Tensor | None = None  # as rotary.py gives them


@dataclass
class FusedBlock(BlockPass):
    pointwise: PointwiseKernels

    def run(self, x: Tensor) -> Tensor:
        block, traits = self.block, self.block.traits
        after_attention, after_gelu, after_ffn = (each.mask for each in self.dropouts())
        if traits.pre_norm:
            x, normed = self._apply(_Norm, x, block.attention_norm)
            attended = self._attention(normed)
            x, normed = self._apply(
                _ResidualSumAndNorm, self.select_outputs(x), attended, block.output, after_attention, block.ffn_norm
            )
            return self._apply(
                _ResidualSum, x, self._apply(_Activation, normed, block.up, after_gelu), block.down, after_ffn
            )
        attended = self._attention(x)
        _, x = self._apply(
            _ResidualSumAndNorm, self.select_outputs(x), attended, block.output, after_attention, block.attention_norm
        )
        inner = self._apply(_Activation, x, block.up, after_gelu)
        return self._apply(_ResidualSumAndNorm, x, inner, block.down, after_ffn, block.ffn_norm)[1]

    def _attention(self, x: Tensor) -> Tensor:
        block = self.block
        queries = ProjectedHeads(block.heads, block.query_norm, self.output_cos_sin())
        keys, values = ProjectedHeads(block.kv_heads, block.key_norm, self.cos_sin), ProjectedHeads(block.kv_heads)
        if self.output_indices is None:
            q, k, v = self._apply(_Projection, x, block.qkv, [queries, keys, values])
        else:
            (q,) = self._apply(_Projection, self.select_outputs(x), block.query, [queries])
            k, v = self._apply(_Projection, x, block.key_and_value, [keys, values])
        return self.attend(block.index, q, k, v).flatten(1)

    def _apply(self, step: Any, *arguments: Any) -> Any:
        """Applies an autograd function. Without gradients it bypasses autograd, whose overhead dominates decoding."""
        return step.apply(self, *arguments) if torch.is_grad_enabled() else step.forward(_NoContext(), self, *arguments)


class _NoContext:
    """Replaces an autograd context where no backward pass will follow."""

    def save_for_backward(self, *_: Tensor | None) -> None: ...

    def set_materialize_grads(self, _: bool) -> None: ...


def _bias(run: FusedBlock, layer: WeightAndBias) -> Tensor | None:
    return run.views.value(layer.bias) if layer.bias else None


def _d_bias(run: FusedBlock, layer: WeightAndBias) -> Tensor | None:
    return run.views.gradient(layer.bias) if layer.bias else None


def _column_parallel(x: Tensor, run: FusedBlock, linear: WeightAndBias) -> Tensor:
    return linear_forward(x, run.views.value(linear.weight), _bias(run, linear))


def _column_parallel_backward(grad: Tensor, x: Tensor, run: FusedBlock, linear: WeightAndBias) -> Tensor:
    dx = input_gradient(grad, run.views.value(linear.weight))
    with run.block.tp.async_all_reduce(dx):
        write_weight_gradient(grad, x, run.views.gradient(linear.weight))
    return dx


def _row_parallel(x: Tensor, run: FusedBlock, linear: WeightAndBias) -> Tensor:
    bias = _bias(run, linear) if run.block.tp.rank == 0 else None  # so that the sum has it once
    out = linear_forward(x, run.views.value(linear.weight), bias)
    with run.block.tp.async_all_reduce(out):
        return out


def _row_parallel_backward(grad: Tensor, x: Tensor, run: FusedBlock, linear: WeightAndBias) -> Tensor:
    write_weight_gradient(grad, x, run.views.gradient(linear.weight))
    return input_gradient(grad, run.views.value(linear.weight))


def _norm(x: Tensor, branch: Tensor | None, mask: DropoutMask, run: FusedBlock, norm: WeightAndBias) -> tuple[Any, ...]:
    return run.pointwise.norm(x, branch, mask, run.views.value(norm.weight), _bias(run, norm), run.block.traits.eps)


def _head_norm_backward(grad: Tensor, saved: Sequence[Tensor], run: FusedBlock, norm: WeightAndBias) -> None:
    """Backpropagates through a per-head norm, in place. The ranks' heads share a weight, so they sum its gradient."""
    d_weight, weight = run.views.gradient(norm.weight), run.views.value(norm.weight)
    own = d_weight.new_empty(d_weight.shape)
    by_head = grad.contiguous().flatten(0, 1)
    dx, _ = run.pointwise.norm_backward(by_head, None, saved, weight, DropoutMask(), (own, None, None))
    with run.block.tp.async_all_reduce(own):
        grad.copy_(dx.view(grad.shape))
    d_weight.copy_(own)


class _Norm(torch.autograd.Function):
    """Returns x and norm(x). If the returned x is the residual, its gradient is added inside the norm's backward."""

    @staticmethod
    def forward(ctx: Any, run: FusedBlock, x: Tensor, norm: WeightAndBias) -> tuple[Tensor, Tensor]:
        _, normed, *statistics = _norm(x, None, DropoutMask(), run, norm)
        ctx.save_for_backward(x, *statistics)
        ctx.settings = run, norm
        return x, normed

    @staticmethod
    def backward(ctx: Any, d_same: Tensor, d_normed: Tensor) -> tuple[Tensor | None, ...]:
        run, norm = ctx.settings
        weight = run.views.value(norm.weight)
        d_vectors = run.views.gradient(norm.weight), _d_bias(run, norm), None
        d_normed, d_same = d_normed.contiguous(), d_same.contiguous()
        dx, _ = run.pointwise.norm_backward(d_normed, d_same, ctx.saved_tensors, weight, DropoutMask(), d_vectors)
        return None, dx, None


class _Projection(torch.autograd.Function):
    """Computes linear(x), split into `parts` of [tokens, heads, head size]."""

    @staticmethod
    def forward(
        ctx: Any, run: FusedBlock, x: Tensor, linear: WeightAndBias, parts: Sequence[ProjectedHeads]
    ) -> tuple[Tensor, ...]:
        """Applies the norms and RoPE in place, so that q, k and v stay slices of one tensor."""
        counts = [part.num_heads for part in parts]
        outputs = _column_parallel(x, run, linear).view(x.size(0), sum(counts), -1).split_with_sizes(counts, 1)
        saved = []  # three tensors for each norm
        for part, heads in zip(parts, outputs, strict=True):
            if part.norm:
                copy = heads.clone(memory_format=torch.contiguous_format).flatten(0, 1)
                _, normed, *statistics = _norm(copy, None, DropoutMask(), run, part.norm)
                heads.copy_(normed.view(heads.shape))
                saved += [copy, *statistics]
            if part.cos_sin is not None:
                run.pointwise.rotate(heads, *part.cos_sin)
        ctx.save_for_backward(x, *saved)
        ctx.settings = run, linear, parts
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        x, *saved = ctx.saved_tensors
        run, linear, parts = ctx.settings
        grad = cat_columns(grads)  # which only attention has made, so it may be overwritten
        for part, heads in zip(parts, grad.split([part.num_heads for part in parts], 1), strict=True):
            if part.cos_sin is not None:
                run.pointwise.rotate_backward(heads, *part.cos_sin)
            if part.norm:
                _head_norm_backward(heads, saved[:3], run, part.norm)
                del saved[:3]
        grad = run.pointwise.add_backward(grad.flatten(1), DropoutMask(), _d_bias(run, linear))
        return None, _column_parallel_backward(grad, x, run, linear), None, None


class _Activation(torch.autograd.Function):
    """Computes dropout(gelu(linear(x))), or swiglu(linear(x)).

    Its backward overwrites the gradient that it is given, so its output must go only to `_ResidualSum` or
    `_ResidualSumAndNorm`.
    """

    @staticmethod
    def forward(ctx: Any, run: FusedBlock, x: Tensor, linear: WeightAndBias, mask: DropoutMask) -> Tensor:
        inner = _column_parallel(x, run, linear)
        ctx.save_for_backward(x, inner)
        ctx.settings = run, linear, mask
        if run.block.traits.activation == "swiglu":
            return run.pointwise.swiglu(inner)
        return run.pointwise.gelu(inner, run.block.traits.activation, mask)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, inner = ctx.saved_tensors
        run, linear, mask = ctx.settings
        if run.block.traits.activation == "swiglu":
            grad = run.pointwise.swiglu_backward(grad, inner)
        else:
            grad = run.pointwise.gelu_backward(grad, inner, run.block.traits.activation, mask, _d_bias(run, linear))
        return None, _column_parallel_backward(grad, x, run, linear), None, None


class _ResidualSum(torch.autograd.Function):
    """Computes residual + dropout(linear(x))."""

    @staticmethod
    def forward(
        ctx: Any, run: FusedBlock, residual: Tensor, x: Tensor, linear: WeightAndBias, mask: DropoutMask
    ) -> Tensor:
        ctx.save_for_backward(x)
        ctx.settings = run, linear, mask
        return run.pointwise.add(residual, _row_parallel(x, run, linear), mask)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x,) = ctx.saved_tensors
        run, linear, mask = ctx.settings
        d_branch = run.pointwise.add_backward(grad.contiguous(), mask, _d_bias(run, linear))
        return None, grad, _row_parallel_backward(d_branch, x, run, linear), None, None


class _ResidualSumAndNorm(torch.autograd.Function):
    """Computes residual + dropout(linear(x)), and returns that sum and its norm."""

    @staticmethod
    def forward(
        ctx: Any,
        run: FusedBlock,
        residual: Tensor,
        x: Tensor,
        linear: WeightAndBias,
        mask: DropoutMask,
        norm: WeightAndBias,
    ) -> tuple[Tensor, Tensor]:
        total, normed, *statistics = _norm(residual, _row_parallel(x, run, linear), mask, run, norm)
        ctx.save_for_backward(x, total, *statistics)
        ctx.set_materialize_grads(False)  # a post-norm block does not use the sum
        ctx.settings = run, linear, mask, norm
        return total, normed

    @staticmethod
    def backward(ctx: Any, d_total: Tensor | None, d_normed: Tensor) -> tuple[Tensor | None, ...]:
        x, *saved = ctx.saved_tensors
        run, linear, mask, norm = ctx.settings
        weight = run.views.value(norm.weight)
        d_vectors = run.views.gradient(norm.weight), _d_bias(run, norm), _d_bias(run, linear)
        d_total = None if d_total is None else d_total.contiguous()
        d_sum, d_branch = run.pointwise.norm_backward(d_normed.contiguous(), d_total, saved, weight, mask, d_vectors)
        return None, d_sum, _row_parallel_backward(d_branch, x, run, linear), None, None, None
