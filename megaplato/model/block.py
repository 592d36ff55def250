from collections.abc import Callable

from torch import Tensor, nn
from torch.nn import functional as F

from megaplato.model.dropout import Dropout
from megaplato.model.spec import ModelSpec
from megaplato.parallel.layers import Linear, Norm, RowLinear
from megaplato.parallel.tensor import TensorGroup

# Attention for a layer, from q, k and v as [rows, heads, size]: over a packed batch, or against a cache.
Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]


class Block(nn.Module):
    """A pre-norm layer."""

    def __init__(self, spec: ModelSpec, index: int, tp: TensorGroup) -> None:
        super().__init__()
        self.index, self.tp = index, tp
        self.head_shape = (spec.heads // tp.size, spec.head_size)
        self.attention_norm = Norm(spec.hidden)
        self.query = Linear(spec.hidden, spec.hidden, tp)
        self.key = Linear(spec.hidden, spec.hidden, tp)
        self.value = Linear(spec.hidden, spec.hidden, tp)
        self.output = RowLinear(spec.hidden, spec.hidden, tp)
        self.ffn_norm = Norm(spec.hidden)
        self.up = Linear(spec.hidden, spec.ffn, tp)
        self.down = RowLinear(spec.ffn, spec.hidden, tp)

    def forward(self, x: Tensor, attend: Attend, dropout: Dropout, rows: Tensor | None) -> Tensor:
        """Given `rows`, only they are carried on: the others are needed as keys and values alone."""
        asking = normed = self.tp.enter(self.attention_norm(x))
        if rows is not None:
            x, asking = x.index_select(0, rows), normed.index_select(0, rows)
        q, k, v = (y.unflatten(1, self.head_shape) for y in (self.query(asking), self.key(normed), self.value(normed)))
        x = dropout.at(self.index, "attention").add(x, self.output(attend(self.index, q, k, v).flatten(1)))
        inner = F.gelu(self.up(self.tp.enter(self.ffn_norm(x))))
        return dropout.at(self.index, "ffn").add(x, self.down(inner))
