"""A layer whose many tensors lie end to end in two or three flat parameters.

ZeRO-3's host overhead and its number of collectives grow with the number of parameters. A block has up to 16 tensors,
and would keep a GPU waiting. So it has one parameter for all its matrices, and one for its vectors:

    matrices   | query.weight | key.weight | value.weight | output.weight | up.weight | down.weight |
    vectors    | attention_norm.weight | attention_norm.bias | query.bias | key.bias | value.bias | ...

Under tensor parallelism the vectors that are split get a third, since the gradient's norm counts them differently.
Checkpoints and model folders know nothing of this: they name the tensors.

Autograd never sees a view of such a parameter. It would keep the view for the backward pass, and with it the gathered
weights that ZeRO-3 has released. Instead a function saves a `FlatSlice`, and makes the view when it needs it. Its
backward writes the tensor's gradient into a flat buffer, which autograd gets whole, with no copy, once all of it is
written.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from megaplato.parallel.layers import Layer, product
from megaplato_kernels.linear import input_gradient, write_weight_gradient

MATRICES = "matrices"


class Span(NamedTuple):
    """Locates a tensor in a flat parameter."""

    parameter: str
    start: int
    shape: tuple[int, ...]

    @property
    def elements(self) -> slice:
        return slice(self.start, self.start + math.prod(self.shape))

    def rows(self, start: int, stop: int) -> "Span":
        width = math.prod(self.shape[1:])
        return Span(self.parameter, self.start + start * width, (stop - start, *self.shape[1:]))


class Affine(NamedTuple):
    """Locates the weight and any bias of a linear layer or a norm."""

    weight: Span
    bias: Span | None

    def outputs(self, start: int, stop: int) -> "Affine":
        return Affine(self.weight.rows(start, stop), self.bias.rows(start, stop) if self.bias else None)


class FlatLayer(Layer):
    """Stores its tensors in flat parameters. A subclass calls `reserve`, then `allocate`, and uses `FlatViews`."""

    def reserve(self, shapes: dict[str, tuple[int, ...]], split_dim: int | None = None) -> Span:
        """Makes room for tensors of one width, which the tensor group must divide. The result stacks their rows."""
        placements = {name: self.placement(whole, split_dim) for name, whole in shapes.items()}
        first = next(iter(placements.values()))
        vectors = "split_vectors" if first.split else "vectors"
        parameter = MATRICES if len(first.whole) == 2 else vectors
        start = self.size_of(parameter)
        self.contents.setdefault(parameter, {}).update(placements)
        return Span(parameter, start, (sum(each.size[0] for each in placements.values()), *first.size[1:]))

    def size_of(self, parameter: str) -> int:
        return sum(math.prod(placement.size) for placement in self.contents.get(parameter, {}).values())

    def allocate(self) -> None:
        self.sizes = {parameter: self.size_of(parameter) for parameter in sorted(self.contents)}
        for parameter, size in self.sizes.items():
            self.register_parameter(parameter, nn.Parameter(torch.empty(size)))


class Views:
    """Provides a flat layer's tensors and their gradients, for one forward pass and its backward.

    Code under autograd uses each tensor once, through `matmul` or `vector`. An explicit backward pass uses `value` and
    `gradient`.
    """

    def __init__(self, layer: FlatLayer, parts: int) -> None:
        """Starts a pass. A vector's gradient is written as `parts` partial sums, which are added up at the end."""
        self._sizes = layer.sizes
        self._parameters: dict[str, Tensor] = {name: getattr(layer, name) for name in layer.sizes}
        self._parts = parts
        self._gradients: dict[str, Tensor] = {}

    def enter(self, x: Tensor) -> Tensor:
        """Marks the layer's input. When its gradient is complete, so are those of all the tensors."""
        # One node for each, so that every rank's gradients come in one order: the large one first.
        for name in reversed(self._parameters) if torch.is_grad_enabled() else ():
            x = _Enter.apply(x, self._parameters[name], self, name)
        return x

    def product(self, x: Tensor, matrix: Span) -> Tensor:
        """Returns x @ matrix.T, under autograd."""
        return _Product.apply(x, self, matrix) if torch.is_grad_enabled() else product(x, self.value(matrix), None)

    def vector(self, span: Span, before: Tensor) -> Tensor:
        """Returns a bias or a norm's weight, under autograd.

        `before` is any tensor computed from the layer's input. The vector's gradient is written ahead of that tensor's.
        """
        return _Vector.apply(before, self, span) if torch.is_grad_enabled() else self.value(span)

    def value(self, span: Span) -> Tensor:
        flat = self._parameters[span.parameter]
        strides = (*span.shape[1:], 1)  # it has one axis or two. This is one operator, where a slice's view is two
        return flat.as_strided(span.shape, strides, flat.storage_offset() + span.start)

    def gradient(self, span: Span) -> Tensor:
        """Returns the buffer for a tensor's gradient. The backward pass must write every tensor's exactly once."""
        name = span.parameter
        if name not in self._gradients:
            shape = [self._sizes[name]] if name == MATRICES else [self._parts, self._sizes[name]]
            self._gradients[name] = self._parameters[name].new_empty(shape)
        written = self._gradients[name][..., span.elements]
        return written.view(span.shape) if name == MATRICES else written

    def take_gradient(self, name: str) -> Tensor:
        """Returns a flat parameter's gradient, and drops its own reference, since autograd would otherwise copy it."""
        flat = self._gradients.pop(name)
        return flat if name == MATRICES else flat.sum(0)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, views: Views, matrix: Span) -> Tensor:
        ctx.save_for_backward(x)
        ctx.settings = views, matrix
        return product(x, views.value(matrix), None)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        views, matrix = ctx.settings
        (x,), grad = ctx.saved_tensors, grad.contiguous()
        write_weight_gradient(grad, x, views.gradient(matrix))
        return input_gradient(grad, views.value(matrix)), None, None


class _Vector(torch.autograd.Function):
    """Returns a copy of a vector, which autograd may safely save."""

    @staticmethod
    def forward(ctx: Any, _before: Tensor, views: Views, span: Span) -> Tensor:
        ctx.settings = views, span
        return views.value(span).clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, ...]:
        views, span = ctx.settings
        views.gradient(span).copy_(grad)
        return None, None, None


class _Enter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, _parameter: Tensor, views: Views, name: str) -> Tensor:
        ctx.views = views
        ctx.parameter = name
        return x

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad, ctx.views.take_gradient(ctx.parameter), None, None
