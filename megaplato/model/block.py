"""One Transformer block: attention and a feed-forward layer, on states of [rows, hidden].

Under tensor parallelism, as in Megatron-LM, a rank holds some of the heads and some of the feed-forward's width. The
input of each sublayer `enter`s the split region, and a RowLinear sums the ranks' outputs.
"""

from collections.abc import Callable

from torch import Tensor, nn
from torch.nn import functional as F

from megaplato.model.dropout import Dropout
from megaplato.model.spec import ModelSpec
from megaplato.parallel.layers import Linear, Norm, RowLinear
from megaplato.parallel.tensor import TensorGroup

# Attention, over a packed batch or against a cache. It takes the layer's index, q as [queries, heads, head size], and k
# and v as [rows, heads, head size], and returns the shape of q.
Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]


class Block(nn.Module):
    def __init__(self, spec: ModelSpec, index: int, tp: TensorGroup) -> None:
        super().__init__()
        self.index = index
        self.tp = tp
        self.traits = spec.traits
        self.head_shape = (spec.heads // tp.size, spec.head_size)
        self.attention_norm = Norm(spec.hidden, spec.traits.eps)
        self.query = Linear(spec.hidden, spec.hidden, tp)
        self.key = Linear(spec.hidden, spec.hidden, tp)
        self.value = Linear(spec.hidden, spec.hidden, tp)
        self.output = RowLinear(spec.hidden, spec.hidden, tp)
        self.ffn_norm = Norm(spec.hidden, spec.traits.eps)
        self.up = Linear(spec.hidden, spec.ffn, tp)
        self.down = RowLinear(spec.ffn, spec.hidden, tp)

    def forward(self, x: Tensor, attend: Attend, dropout: Dropout, rows: Tensor | None) -> Tensor:
        """Returns the new states of `rows`, or of all if that is None. The others serve only as keys and values."""
        dropout = dropout.at(self.index)
        kept = x if rows is None else x.index_select(0, rows)
        if self.traits.pre_norm:
            x = dropout.at("attention").add(kept, self._attention(self.attention_norm(x), attend, rows))
            return dropout.at("ffn").add(x, self._feed_forward(self.ffn_norm(x), dropout))
        x = self.attention_norm(dropout.at("attention").add(kept, self._attention(x, attend, rows)))
        return self.ffn_norm(dropout.at("ffn").add(x, self._feed_forward(x, dropout)))

    def _attention(self, x: Tensor, attend: Attend, rows: Tensor | None) -> Tensor:
        x = self.tp.enter(x)
        queried = x if rows is None else x.index_select(0, rows)
        q, k, v = (y.unflatten(1, self.head_shape) for y in (self.query(queried), self.key(x), self.value(x)))
        return self.output(attend(self.index, q, k, v).flatten(1))

    def _feed_forward(self, x: Tensor, dropout: Dropout) -> Tensor:
        inner = F.gelu(self.up(self.tp.enter(x)), approximate=self.traits.gelu)
        return self.down(dropout.at("inner", self.tp.rank)(inner) if self.traits.inner_dropout else inner)
