"""Layers that may be split over a tensor group. With one rank they are the plain layers.

Parameters start empty: their values come later, by name, so that they do not depend on the layout.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from megaplato.parallel.tensor import UNSPLIT, TensorGroup
from megaplato_kernels.backends import Backend
from megaplato_kernels.bow import bag_terms
from megaplato_kernels.bow.bags import Bags
from megaplato_kernels.linear import linear
from megaplato_kernels.scores import table_scores


class Placement(NamedTuple):
    """The box that this rank holds of a whole tensor."""

    whole: tuple[int, ...]
    corner: tuple[int, ...]
    size: tuple[int, ...]  # without padding, which can only be rows at the end
    split: bool


class Layer(nn.Module):
    """Knows the placement of its parameters. Use them only in `forward`: that is when ZeRO-3 gathers them."""

    def __init__(self, tp: TensorGroup = UNSPLIT) -> None:
        super().__init__()
        self.tp = tp
        self.placements: dict[str, Placement] = {}

    def parameter(self, name: str, whole: tuple[int, ...], split_dim: int | None = None) -> nn.Parameter:
        corner, size, padded = [0] * len(whole), list(whole), list(whole)
        if split_dim is not None:
            part = self.tp.part(whole[split_dim])
            corner[split_dim], size[split_dim] = part.start, len(part)
            # With equal shapes, the group's ranks round alike in ZeRO's buffers, and replicated weights stay equal.
            padded[split_dim] = self.tp.width(whole[split_dim])
        self.placements[name] = Placement(whole, tuple(corner), tuple(size), split_dim is not None)
        return nn.Parameter(torch.empty(padded))


def placements(model: nn.Module) -> dict[str, Placement]:
    layers = ((path, layer) for path, layer in model.named_modules() if isinstance(layer, Layer))
    return {f"{path}.{name}": placement for path, layer in layers for name, placement in layer.placements.items()}


class Table(Layer):
    def __init__(self, rows: int, width: int) -> None:
        super().__init__()
        self.weight = self.parameter("weight", (rows, width))

    def forward(self, ids: Tensor) -> Tensor:
        return F.embedding(ids, self.weight)


class Codebook(Layer):
    """A few vectors. It mixes them by weights, or scores states against them."""

    def __init__(self, rows: int, width: int) -> None:
        super().__init__()
        self.weight = self.parameter("weight", (rows, width))

    def forward(self, x: Tensor, bias: Tensor | None = None, *, score: bool = False) -> Tensor:
        return F.linear(x, self.weight, bias) if score else x @ self.weight


class Norm(Layer):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.eps = eps
        self.kernel: Callable[..., Tensor] = F.layer_norm  # or apex's
        self.weight = self.parameter("weight", (width,))
        self.bias = self.parameter("bias", (width,))

    def forward(self, x: Tensor) -> Tensor:
        return self.kernel(x, x.shape[-1:], self.weight, self.bias, self.eps)


def _linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Decoding has few rows against any matrix, as the BOW head has against its table."""
    return table_scores(x, weight, bias) if torch.is_inference_mode_enabled() else linear(x, weight, bias)


class Linear(Layer):
    """Whole; or, given a group, column-parallel: a rank makes its part of the outputs from an input that `enter`ed."""

    def __init__(self, inputs: int, outputs: int, tp: TensorGroup | None = None) -> None:
        super().__init__(tp or UNSPLIT)
        self.weight = self.parameter("weight", (outputs, inputs), 0 if tp else None)
        self.bias = self.parameter("bias", (outputs,), 0 if tp else None)

    def forward(self, x: Tensor) -> Tensor:
        return _linear(x, self.weight, self.bias)


class RowLinear(Layer):
    """Takes each rank's part of the inputs, and gives every rank the whole output."""

    def __init__(self, inputs: int, outputs: int, tp: TensorGroup) -> None:
        super().__init__(tp)
        self.weight = self.parameter("weight", (outputs, inputs), 1)
        self.bias = self.parameter("bias", (outputs,))

    def forward(self, x: Tensor) -> Tensor:
        if self.tp.size == 1:
            return _linear(x, self.weight, self.bias)
        return self.tp.leave(linear(x, self.weight)) + self.bias


class VocabTable(Layer):
    """The token table, split by rows. It embeds ids, or scores states against its rows."""

    def __init__(self, vocab_size: int, width: int, tp: TensorGroup) -> None:
        super().__init__(tp)
        self.ids = tp.part(vocab_size)
        self.weight = self.parameter("weight", (vocab_size, width), 0)

    def forward(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if x.is_floating_point():
            return table_scores(self.tp.enter(x), self.weight, bias)[:, : len(self.ids)]
        if self.tp.size == 1:
            return F.embedding(x, self.weight)
        local, is_mine = self._local(x)
        return self.tp.leave(F.embedding(local, self.weight) * is_mine[:, None])

    def log_probabilities(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Of each row's target over the whole vocabulary, from this rank's part of the logits."""
        logits = logits.float()
        if self.tp.size == 1:
            return -F.cross_entropy(logits, targets, reduction="none")
        local, is_mine = self._local(targets)
        log_sums, picked = self._combined(logits.logsumexp(1), logits.gather(1, local[:, None])[:, 0] * is_mine)
        return picked - log_sums

    def bag_log_probabilities(self, logits: Tensor, bags: Bags, backend: Backend | None) -> Tensor:
        """The same, summed over each row's whole bag of targets."""
        log_sums, picked = self._combined(*bag_terms(logits, bags, self.ids.start, backend))
        return picked - bags.offsets.diff() * log_sums

    def _combined(self, log_sums: Tensor, picked: Tensor) -> tuple[Tensor, Tensor]:
        """The whole vocabulary's log-sum-exps and picked logits, from each rank's."""
        peak = self.tp.maximum(log_sums)
        totals, picked = self.tp.leave(torch.stack([(log_sums - peak).exp(), picked]))
        return peak + totals.log(), picked

    def _local(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        is_mine = (ids >= self.ids.start) & (ids < self.ids.stop)
        return (ids - self.ids.start) * is_mine, is_mine
