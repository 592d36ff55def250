"""How a network's rows see one another. All else in it works on each row alone.

A backbone is given a mixer with its rows, so the same layers run over packed trees or against a cache.
"""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from megaplato.model.dropout import NO_DROPOUT, Dropout
from megaplato_kernels.attention import attention
from megaplato_kernels.attention.packing import Packing
from megaplato_kernels.attention.scoring import PLAIN, Scoring
from megaplato_kernels.backends import Backend
from megaplato_kernels.recurrence import tree_convolution, tree_delta_rule


class Mixer(Protocol):
    """`site` tells the calls of one pass apart, and is the same in every pass. In our backbone it is the layer."""

    def attend(self, site: int, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring = PLAIN) -> Tensor:
        """`q` and the result are [queries, heads, size], and `k` and `v` [rows, kv heads, size].

        Every row has a query or, in the last layer of our backbone, only the read rows do.
        """

    def convolve(self, site: int, x: Tensor, weight: Tensor) -> Tensor:
        """A causal convolution of each channel of `x`, [rows, channels]. The last of [channels, taps] is its own."""

    def recur(self, site: int, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
        """The gated delta rule. The first three are [rows, heads, size], and the last two [rows, heads]."""


@dataclass(frozen=True)
class PackedMixer:
    """For samples or trees that lie end to end."""

    packing: Packing
    read_packing: Packing  # with queries for the read rows only
    backend: Backend | None
    dropout: Dropout = NO_DROPOUT
    tp_rank: int = 0  # tensor-parallel ranks hold different heads, so their dropout masks differ

    def attend(self, site: int, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring = PLAIN) -> Tensor:
        packing = self.packing if len(q) == len(k) else self.read_packing
        seed = self.dropout.at(site, "weights", self.tp_rank).seed
        return attention(q, k, v, packing.to(q.device), self.dropout.rate, seed, self.backend, scoring)

    def convolve(self, site: int, x: Tensor, weight: Tensor) -> Tensor:
        return tree_convolution(x, weight, self.packing)

    def recur(self, site: int, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
        return tree_delta_rule(q, k, v, log_decay, beta, self.packing)
