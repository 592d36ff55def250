"""The four steps that a block is made of, each with its backward pass written out.

That lets a step do its pointwise work in one pass over memory, and write its weights' gradients where ZeRO wants them
(see parallel/flat.py). Under tensor parallelism, as in Megatron-LM, `project` and `activate` are column-parallel: a
rank makes its own columns, and the ranks sum the input's gradient. `add` is row-parallel: the ranks sum the output.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megaplato.model.spec import Traits
from megaplato.parallel.flat import Span, Views
from megaplato.parallel.layers import product
from megaplato.parallel.tensor import TensorGroup
from megaplato_kernels.columns import side_by_side
from megaplato_kernels.dropout import Mask
from megaplato_kernels.linear import input_gradient, write_weight_gradient


class Affine(NamedTuple):
    """A linear layer's matrix and bias, or a norm's gain and shift."""

    weight: Span
    bias: Span | None

    def outputs(self, start: int, stop: int) -> "Affine":
        return Affine(self.weight.rows(start, stop), self.bias.rows(start, stop) if self.bias else None)


class Heads(NamedTuple):
    """The queries, the keys or the values among a projection's outputs, and what is then done to each head."""

    number: int
    norm: Affine | None = None
    angles: Tensor | None = None  # as rotary.py gives them


@dataclass(frozen=True)
class Sublayers:
    """The steps of one forward pass through one block. Tensors are [rows, features]."""

    views: Views
    tp: TensorGroup
    traits: Traits
    pointwise: ModuleType  # a backend of megaplato_kernels.pointwise

    def norm(self, x: Tensor, norm: Affine) -> tuple[Tensor, Tensor]:
        """x and norm(x). Use this x for the residual: its gradient is then added within the norm's backward."""
        return _Norm.apply(x, self, norm)

    def project(self, x: Tensor, linear: Affine, parts: Sequence[Heads]) -> tuple[Tensor, ...]:
        """linear(x), cut into `parts` of [rows, heads, head size]."""
        return _Project.apply(x, self, linear, parts)

    def activate(self, x: Tensor, linear: Affine, mask: Mask) -> Tensor:
        """dropout(gelu(linear(x))), or swiglu(linear(x))."""
        return _Activate.apply(x, self, linear, mask)

    def add(self, residual: Tensor, x: Tensor, linear: Affine, mask: Mask) -> Tensor:
        """residual + dropout(linear(x))."""
        return _Add.apply(residual, x, self, linear, mask)

    def add_and_norm(self, residual: Tensor, x: Tensor, linear: Affine, mask: Mask, norm: Affine) -> tuple[Tensor, ...]:
        """The result of `add`, and its norm."""
        return _AddAndNorm.apply(residual, x, self, linear, mask, norm)


def _bias(step: Sublayers, layer: Affine) -> Tensor | None:
    return step.views.value(layer.bias) if layer.bias else None


def _d_bias(step: Sublayers, layer: Affine) -> Tensor | None:
    return step.views.gradient(layer.bias) if layer.bias else None


def _columns(x: Tensor, step: Sublayers, linear: Affine) -> Tensor:
    return product(x, step.views.value(linear.weight), _bias(step, linear))


def _columns_backward(grad: Tensor, x: Tensor, step: Sublayers, linear: Affine) -> Tensor:
    dx = input_gradient(grad, step.views.value(linear.weight))
    with step.tp.summing(dx):
        write_weight_gradient(grad, x, step.views.gradient(linear.weight))
    return dx


def _rows(x: Tensor, step: Sublayers, linear: Affine) -> Tensor:
    bias = _bias(step, linear) if step.tp.rank == 0 else None  # so that the sum has it once
    out = product(x, step.views.value(linear.weight), bias)
    with step.tp.summing(out):
        return out


def _rows_backward(grad: Tensor, x: Tensor, step: Sublayers, linear: Affine) -> Tensor:
    write_weight_gradient(grad, x, step.views.gradient(linear.weight))
    return input_gradient(grad, step.views.value(linear.weight))


def _norm(x: Tensor, branch: Tensor | None, mask: Mask, step: Sublayers, norm: Affine) -> tuple[Tensor, ...]:
    return step.pointwise.norm(x, branch, mask, step.views.value(norm.weight), _bias(step, norm), step.traits.eps)


def _head_norm_backward(grad: Tensor, saved: Sequence[Tensor], step: Sublayers, norm: Affine) -> None:
    """In place. The ranks have different heads under one gain, so they sum its gradient."""
    d_gain, gain = step.views.gradient(norm.weight), step.views.value(norm.weight)
    own = d_gain.new_empty(d_gain.shape)
    by_head = grad.contiguous().flatten(0, 1)
    dx, _ = step.pointwise.norm_backward(by_head, None, saved, gain, Mask(), (own, None, None))
    with step.tp.summing(own):
        grad.copy_(dx.view(grad.shape))
    d_gain.copy_(own)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, step: Sublayers, norm: Affine) -> tuple[Tensor, Tensor]:
        _, normed, *statistics = _norm(x, None, Mask(), step, norm)
        ctx.save_for_backward(x, *statistics)
        ctx.settings = step, norm
        return x, normed

    @staticmethod
    def backward(ctx: Any, d_same: Tensor, d_normed: Tensor) -> tuple[Tensor | None, ...]:
        step, norm = ctx.settings
        gain = step.views.value(norm.weight)
        d_vectors = step.views.gradient(norm.weight), _d_bias(step, norm), None
        dx, _ = step.pointwise.norm_backward(d_normed, d_same.contiguous(), ctx.saved_tensors, gain, Mask(), d_vectors)
        return dx, None, None


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, step: Sublayers, linear: Affine, parts: Sequence[Heads]) -> tuple[Tensor, ...]:
        """Norms and turns work in place, so that q, k and v stay side by side."""
        counts = [part.number for part in parts]
        outputs = _columns(x, step, linear).unflatten(1, (sum(counts), -1)).split(counts, 1)
        saved = []  # three tensors for each norm
        for part, heads in zip(parts, outputs, strict=True):
            if part.norm:
                copy = heads.clone(memory_format=torch.contiguous_format).flatten(0, 1)
                _, normed, *statistics = _norm(copy, None, Mask(), step, part.norm)
                heads.copy_(normed.view(heads.shape))
                saved += [copy, *statistics]
            if part.angles is not None:
                step.pointwise.rotate(heads, *part.angles)
        ctx.save_for_backward(x, *saved)
        ctx.settings = step, linear, parts
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        x, *saved = ctx.saved_tensors
        step, linear, parts = ctx.settings
        grad = side_by_side(grads)  # which only attention has made, so it may be overwritten
        for part, heads in zip(parts, grad.split([part.number for part in parts], 1), strict=True):
            if part.angles is not None:
                step.pointwise.rotate_backward(heads, *part.angles)
            if part.norm:
                _head_norm_backward(heads, saved[:3], step, part.norm)
                del saved[:3]
        grad = step.pointwise.add_backward(grad.flatten(1), Mask(), _d_bias(step, linear))
        return _columns_backward(grad, x, step, linear), None, None, None


class _Activate(torch.autograd.Function):
    """Its backward overwrites the gradient that it is given, which only `add` or `add_and_norm` may have made."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, step: Sublayers, linear: Affine, mask: Mask) -> Tensor:
        inner = _columns(x, step, linear)
        ctx.save_for_backward(x, inner)
        ctx.settings = step, linear, mask
        if step.traits.activation == "swiglu":
            return step.pointwise.swiglu(inner)
        return step.pointwise.gelu(inner, step.traits.activation, mask)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, inner = ctx.saved_tensors
        step, linear, mask = ctx.settings
        if step.traits.activation == "swiglu":
            grad = step.pointwise.swiglu_backward(grad, inner)
        else:
            grad = step.pointwise.gelu_backward(grad, inner, step.traits.activation, mask, _d_bias(step, linear))
        return _columns_backward(grad, x, step, linear), None, None, None


class _Add(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, residual: Tensor, x: Tensor, step: Sublayers, linear: Affine, mask: Mask) -> Tensor:
        ctx.save_for_backward(x)
        ctx.settings = step, linear, mask
        return step.pointwise.add(residual, _rows(x, step, linear), mask)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x,) = ctx.saved_tensors
        step, linear, mask = ctx.settings
        d_branch = step.pointwise.add_backward(grad.contiguous(), mask, _d_bias(step, linear))
        return grad, _rows_backward(d_branch, x, step, linear), None, None, None


class _AddAndNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, residual: Tensor, x: Tensor, step: Sublayers, linear: Affine, mask: Mask, norm: Affine
    ) -> tuple[Tensor, Tensor]:
        total, normed, *statistics = _norm(residual, _rows(x, step, linear), mask, step, norm)
        ctx.save_for_backward(x, total, *statistics)
        ctx.set_materialize_grads(False)  # a post-norm block does not use the sum
        ctx.settings = step, linear, mask, norm
        return total, normed

    @staticmethod
    def backward(ctx: Any, d_total: Tensor | None, d_normed: Tensor) -> tuple[Tensor | None, ...]:
        x, *saved = ctx.saved_tensors
        step, linear, mask, norm = ctx.settings
        gain = step.views.value(norm.weight)
        d_vectors = step.views.gradient(norm.weight), _d_bias(step, norm), _d_bias(step, linear)
        d_total = None if d_total is None else d_total.contiguous()
        d_sum, d_branch = step.pointwise.norm_backward(d_normed.contiguous(), d_total, saved, gain, mask, d_vectors)
        return d_sum, _rows_backward(d_branch, x, step, linear), None, None, None, None
