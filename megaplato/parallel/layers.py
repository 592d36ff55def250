"""The layers that hold the model's parameters. Some are split over a tensor group of `tp` ranks (see tensor.py).

Activations have no batch axis: they are [tokens, features], for all tokens of the micro-batch.

    layer                    a rank's weight        input                  output
    Embedding                [entries, width]       ids [tokens]           [tokens, width]
    Codebook                 [entries, width]       [tokens, entries]      [tokens, width], or the reverse
    LayerNorm, RMSNorm       [width]                [tokens, width]        [tokens, width]
    Linear                   [outputs, inputs]      [tokens, inputs]       [tokens, outputs]
    VocabParallelEmbedding   [vocab / tp, width]    ids [tokens]           [tokens, width]
                                                    or [tokens, width]     logits [tokens, vocab / tp]

With one rank they are the plain layers. Parameters start uninitialised. Their values are filled in later, by name and
from whole tensors, so that they do not depend on the layout of the ranks.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from megaplato.parallel.tensor import UNSPLIT, TensorGroup
from megaplato_kernels.backends import Backend
from megaplato_kernels.bow import bag_terms
from megaplato_kernels.bow.bags import Bags
from megaplato_kernels.likelihood import VocabularyShard, log_likelihood, target_log_probabilities
from megaplato_kernels.linear import linear
from megaplato_kernels.skinny import inference_linear, skinny_linear


class Placement(NamedTuple):
    """Locates the box (a rectangular slice) of a whole tensor that tensor parallelism gives this rank.

    For example, the right half of a [4, 8] matrix has the size (4, 4) and the corner (0, 4).
    """

    full_shape: tuple[int, ...]  # the whole tensor's shape
    corner: tuple[int, ...]  # the index of the box's first element in the whole
    size: tuple[int, ...]  # the box's shape, without padding. Padding can only be rows at the end
    split: bool  # whether the tensor group divides the tensor. If not, each of its ranks has a copy

    @classmethod
    def of_whole(cls, shape: tuple[int, ...]) -> "Placement":
        """Returns the placement of an unsplit tensor. A box has at most two axes, so all before the last are merged."""
        size = (math.prod(shape[:-1]), shape[-1]) if len(shape) > 1 else (math.prod(shape),)
        return cls(shape, (0,) * len(size), size, split=False)


Placements = dict[str, dict[str, Placement]]  # by parameter, and then by tensor


class Layer(nn.Module):
    """Extends `nn.Module` to record the placement of each of its tensors.

    Use a layer's parameters only inside its `forward`: ZeRO-3 gathers them just before, and releases them after. That
    is why an embedding with two uses has one `forward` that does both.
    """

    def __init__(self, tp: TensorGroup = UNSPLIT) -> None:
        super().__init__()
        self.tp = tp
        # For each parameter, the tensors that lie in it, end to end. Only a flat layer's hold more than one.
        self.placements: Placements = {}

    def placement(self, full_shape: tuple[int, ...], split_dim: int | None) -> Placement:
        """Returns this rank's box of a tensor of shape `full_shape`, split along `split_dim` if that is given."""
        corner = [0] * len(full_shape)
        size = list(full_shape)
        if split_dim is not None:
            part = self.tp.part(full_shape[split_dim])
            corner[split_dim] = part.start
            size[split_dim] = len(part)
        return Placement(full_shape, tuple(corner), tuple(size), split=split_dim is not None and self.tp.size > 1)

    def parameter(self, name: str, full_shape: tuple[int, ...], *, split: bool = False) -> nn.Parameter:
        """Creates this rank's uninitialised box of a parameter of shape `full_shape`, which may be `split` by rows."""
        self.placements[name] = {name: self.placement(full_shape, 0 if split else None)}
        # Every rank of the group allocates the same shape. ZeRO's flat buffers are then laid out alike on all of them,
        # so they round alike, and their copies of the replicated weights stay equal.
        rows = self.tp.width(full_shape[0]) if split else full_shape[0]
        return nn.Parameter(torch.empty(rows, *full_shape[1:]))


def collect_placements(model: nn.Module) -> Placements:
    """Returns the placement of each tensor in each of the model's parameters, all by their full names."""
    found: Placements = {}
    for path, layer in model.named_modules():
        if isinstance(layer, Layer):
            for parameter, tensors in layer.placements.items():
                found[f"{path}.{parameter}"] = {f"{path}.{name}": placement for name, placement in tensors.items()}
    return found


class Embedding(Layer):
    """Looks ids up in an embedding that every rank holds whole, such as that of the positions."""

    def __init__(self, entries: int, width: int) -> None:
        super().__init__()
        self.weight = self.parameter("weight", (entries, width))

    def forward(self, ids: Tensor) -> Tensor:
        return F.embedding(ids, self.weight)


class Codebook(Layer):
    """Holds a few vectors, such as the latent's. Every rank has them all."""

    def __init__(self, entries: int, width: int) -> None:
        super().__init__()
        self.weight = self.parameter("weight", (entries, width))

    def forward(self, x: Tensor, bias: Tensor | None = None, *, score: bool = False) -> Tensor:
        """Mixes the vectors by the weights `x`: [tokens, entries] to [tokens, width].

        With `score`, it scores the hidden states `x` against the vectors and adds `bias`: [tokens, width] to [tokens,
        entries].
        """
        return linear(x, self.weight, bias) if score else x @ self.weight


class RMSNorm(Layer):
    """Divides by the root mean square, and multiplies by a weight."""

    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.eps = eps
        self.weight = self.parameter("weight", (width,))

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x.float(), x.shape[-1:], eps=self.eps).to(x.dtype) * self.weight


class LayerNorm(Layer):
    """Applies layer normalisation, with a weight and a bias."""

    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.eps = eps
        self.kernel: Callable[..., Tensor] = F.layer_norm  # the engine may put apex's in its place
        self.weight = self.parameter("weight", (width,))
        self.bias = self.parameter("bias", (width,))

    def forward(self, x: Tensor) -> Tensor:
        return self.kernel(x, x.shape[-1:], self.weight, self.bias, self.eps)


def linear_forward(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Returns x @ weight.T + bias. In inference mode it uses the kernels for a few tokens and a large matrix."""
    return inference_linear(x, weight, bias) if torch.is_inference_mode_enabled() else linear(x, weight, bias)


class Linear(Layer):
    """Applies a linear layer that every rank holds whole."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = self.parameter("weight", (outputs, inputs))
        self.bias = self.parameter("bias", (outputs,))

    def forward(self, x: Tensor) -> Tensor:
        return linear_forward(x, self.weight, self.bias)


class Targets(NamedTuple):
    """Asks the output layer for these tokens' log-probabilities in place of logits, which are then never held whole."""

    ids: Tensor  # [tokens]
    backend: Backend | None  # for the bag-of-words kernels, which compute the softmax
    summed: bool  # whether only their sum is wanted, whose gradient is cheaper


class VocabParallelEmbedding(Layer):
    """Serves as the token embedding, the output layer, or both. Each rank holds the rows of one range of ids."""

    def __init__(self, vocab_size: int, width: int, tp: TensorGroup) -> None:
        super().__init__(tp)
        self.ids = tp.part(vocab_size)
        self.weight = self.parameter("weight", (vocab_size, width), split=True)

    def forward(self, x: Tensor, bias: Tensor | None = None, targets: Targets | None = None) -> Tensor:
        """Embeds ids or scores hidden states, according to the dtype of `x`.

        Integer ids, [tokens], give their embeddings, [tokens, width], on every rank. Hidden states, [tokens, width],
        give the logits of this rank's ids, [tokens, len(ids)], with this rank's part of `bias` added.

        With `targets`, hidden states give each target's log-probability under a softmax over the whole vocabulary, in
        float32 and on every rank. The ranks exchange a few numbers for each token, and never the logits.
        """
        if targets:
            score = log_likelihood if targets.summed else target_log_probabilities
            part = VocabularyShard(self.ids, self._over_whole_vocabulary)
            return score(self.tp.enter(x), self.weight, bias, targets.ids, part, targets.backend)
        if x.is_floating_point():
            return skinny_linear(self.tp.enter(x), self.weight, bias)[:, : len(self.ids)]  # without the padding
        if self.tp.size == 1:
            return F.embedding(x, self.weight)
        # A rank gives zeros for the ids of the others, so the sum over the ranks is the embedding.
        is_mine = (x >= self.ids.start) & (x < self.ids.stop)
        return self.tp.leave(F.embedding((x - self.ids.start) * is_mine, self.weight) * is_mine[:, None])

    def bag_log_probabilities(self, logits: Tensor, bags: Bags, backend: Backend | None) -> Tensor:
        """Returns the summed log-probabilities of each row's bag of targets, given this rank's part of the logits."""
        lse, target_logits = self._over_whole_vocabulary(*bag_terms(logits, bags, self.ids.start, backend))
        bag_sizes = bags.offsets.diff()
        return target_logits - bag_sizes * lse

    def _over_whole_vocabulary(self, lse: Tensor, target_logits: Tensor) -> tuple[Tensor, Tensor]:
        """Combines the ranks' log-sum-exps, and sums their targets' logits. All four tensors are [rows]."""
        if self.tp.size == 1:
            return lse, target_logits
        row_max = self.tp.maximum(lse)  # subtracted, so that exp cannot overflow
        totals, target_logits = self.tp.leave(torch.stack([(lse - row_max).exp(), target_logits]))
        return row_max + totals.log(), target_logits
