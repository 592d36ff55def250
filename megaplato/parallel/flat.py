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

from megaplato.parallel.layers import Layer, linear_forward
from megaplato_kernels.linear import input_gradient, write_weight_gradient

MATRICES = "matrices"


class FlatSlice(NamedTuple):
    """Locates a tensor in a flat parameter."""

    parameter: str
    start: int
    shape: tuple[int, ...]

    @property
    def elements(self) -> slice:
        return slice(self.start, self.start + math.prod(self.shape))

    def rows(self, start: int, stop: int) -> "FlatSlice":
        width = math.prod(self.shape[1:])
        return FlatSlice(self.parameter, self.start + start * width, (stop - start, *self.shape[1:]))


class WeightAndBias(NamedTuple):
    """Locates the weight and any bias of a linear layer or a norm."""

    weight: FlatSlice
    bias: FlatSlice | None

    def outputs(self, start: int, stop: int) -> "WeightAndBias":
        return WeightAndBias(self.weight.rows(start, stop), self.bias.rows(start, stop) if self.bias else None)


class FlatLayer(Layer):
    """Stores its tensors in flat parameters. A subclass calls `reserve`, then `allocate`, and uses `FlatViews`."""

    def reserve(self, shapes: dict[str, tuple[int, ...]], split_dim: int | None = None) -> FlatSlice:
        """Makes room for tensors of one width, which the tensor group must divide. The result stacks their rows."""
        placements = {name: self.placement(whole, split_dim) for name, whole in shapes.items()}
        first = next(iter(placements.values()))
        vectors = "split_vectors" if first.split else "vectors"
        parameter = MATRICES if len(first.full_shape) == 2 else vectors
        start = self.size_of(parameter)
        self.placements.setdefault(parameter, {}).update(placements)
        return FlatSlice(parameter, start, (sum(each.size[0] for each in placements.values()), *first.size[1:]))

    def size_of(self, parameter: str) -> int:
        return sum(math.prod(placement.size) for placement in self.placements.get(parameter, {}).values())

    def allocate(self) -> None:
        self.sizes = {parameter: self.size_of(parameter) for parameter in sorted(self.placements)}
        for parameter, size in self.sizes.items():
            self.register_parameter(parameter, nn.Parameter(torch.empty(size)))


class FlatViews:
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
            x = _LayerEntry.apply(x, self._parameters[name], self, name)
        return x

    def matmul(self, x: Tensor, matrix: FlatSlice) -> Tensor:
        """Returns x @ matrix.T, under autograd."""
        return (
            _MatmulFunction.apply(x, self, matrix)
            if torch.is_grad_enabled()
            else linear_forward(x, self.value(matrix), None)
        )

    def vector(self, flat_slice: FlatSlice, before: Tensor) -> Tensor:
        """Returns a bias or a norm's weight, under autograd.

        `before` is any tensor computed from the layer's input. The vector's gradient is written ahead of that tensor's.
        """
        return _VectorCopy.apply(before, self, flat_slice) if torch.is_grad_enabled() else self.value(flat_slice)

    def value(self, flat_slice: FlatSlice) -> Tensor:
        flat = self._parameters[flat_slice.parameter]
        strides = (
            *flat_slice.shape[1:],
            1,
        )  # it has one axis or two. This is one operator, where a slice's view is two
        return flat.as_strided(flat_slice.shape, strides, flat.storage_offset() + flat_slice.start)

    def gradient(self, flat_slice: FlatSlice) -> Tensor:
        """Returns the buffer for a tensor's gradient. The backward pass must write every tensor's exactly once."""
        name = flat_slice.parameter
        if name not in self._gradients:
            shape = [self._sizes[name]] if name == MATRICES else [self._parts, self._sizes[name]]
            self._gradients[name] = self._parameters[name].new_empty(shape)
        written = self._gradients[name][..., flat_slice.elements]
        return written.view(flat_slice.shape) if name == MATRICES else written

    def take_gradient(self, name: str) -> Tensor:
        """Returns a flat parameter's gradient, and drops its own reference, since autograd would otherwise copy it."""
        flat = self._gradients.pop(name)
        return flat if name == MATRICES else flat.sum(0)


class _MatmulFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, views: FlatViews, matrix: FlatSlice) -> Tensor:
        ctx.save_for_backward(x)
        ctx.settings = views, matrix
        return linear_forward(x, views.value(matrix), None)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        views, matrix = ctx.settings
        (x,), grad = ctx.saved_tensors, grad.contiguous()
        write_weight_gradient(grad, x, views.gradient(matrix))
        return input_gradient(grad, views.value(matrix)), None, None


class _VectorCopy(torch.autograd.Function):
    """Returns a copy of a vector, which autograd may safely save."""

    @staticmethod
    def forward(ctx: Any, _before: Tensor, views: FlatViews, flat_slice: FlatSlice) -> Tensor:
        ctx.settings = views, flat_slice
        return views.value(flat_slice).clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, ...]:
        views, flat_slice = ctx.settings
        views.gradient(flat_slice).copy_(grad)
        return None, None, None


class _LayerEntry(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, _parameter: Tensor, views: FlatViews, name: str) -> Tensor:
        ctx.views = views
        ctx.parameter = name
        return x

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad, ctx.views.take_gradient(ctx.parameter), None, None
