"""Token mixers: the only operations through which one token sees another.

Everything else in a network works on each token alone. A backbone is given a mixer with its inputs, so the same layers
run over packed trees or against a KV cache.
"""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from megaplato.model.dropout import NO_DROPOUT, Dropout
from megaplato_kernels.attention import attention
from megaplato_kernels.attention.packing import Packing
from megaplato_kernels.attention.scoring import PLAIN, ScoringOptions
from megaplato_kernels.backends import Backend
from megaplato_kernels.recurrence import tree_convolution, tree_delta_rule


class Mixer(Protocol):
    """Provides attention, the causal convolution and the gated delta rule.

    `site` numbers the calls within a forward pass, in the same way in every pass. In our backbone it is the layer.
    """

    def attend(self, site: int, q: Tensor, k: Tensor, v: Tensor, scoring: ScoringOptions = PLAIN) -> Tensor:
        """Computes attention. `q` and the result are [queries, heads, size], `k` and `v` [tokens, kv heads, size].

        Every token has a query, except in the last layer of our backbone, where only the output tokens do.
        """

    def convolve(self, site: int, x: Tensor, weight: Tensor) -> Tensor:
        """Convolves `x`, [tokens, channels], causally with `weight`, [channels, taps].

        The last tap applies to the token itself.
        """

    def recur(self, site: int, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
        """Applies the gated delta rule. q, k and v are [tokens, heads, size], and the last two [tokens, heads]."""


@dataclass(frozen=True)
class PackedMixer:
    """Mixes the tokens of packed samples or trees, with no cache."""

    packing: Packing
    output_packing: Packing  # with queries for the output tokens only
    backend: Backend | None
    dropout: Dropout = NO_DROPOUT
    tp_rank: int = 0  # tensor-parallel ranks hold different heads, so their dropout masks differ

    def attend(self, site: int, q: Tensor, k: Tensor, v: Tensor, scoring: ScoringOptions = PLAIN) -> Tensor:
        packing = self.packing if len(q) == len(k) else self.output_packing
        seed = self.dropout.at(site, "weights", self.tp_rank).seed
        return attention(q, k, v, packing.to(q.device), self.dropout.rate, seed, self.backend, scoring)

    def convolve(self, site: int, x: Tensor, weight: Tensor) -> Tensor:
        return tree_convolution(x, weight, self.packing)

    def recur(self, site: int, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
        return tree_delta_rule(q, k, v, log_decay, beta, self.packing)
