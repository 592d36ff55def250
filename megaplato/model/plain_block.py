"""What a block computes, in plain PyTorch under autograd.

This is the definition. It runs wherever there are no pointwise kernels, and sublayers.py must give the same results.
Tensors are [tokens, features], or [tokens, heads, head size].
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn import functional as F

from megaplato.model.dropout import NO_DROPOUT, Dropout
from megaplato.parallel.flat import FlatViews, WeightAndBias

if TYPE_CHECKING:
    from megaplato.model.block import Block

# `Mixer.attend`, which is all of a mixer that a block needs.
Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]


@dataclass
class BlockPass:
    """Holds the arguments of `Block.forward`, for one forward pass through one block."""

    block: "Block"
    views: FlatViews
    attend: Attend
    dropout: Dropout
    output_indices: Tensor | None
    cos_sin: Tensor | None

    def dropouts(self) -> tuple[Dropout, Dropout, Dropout]:
        """Returns the dropouts after attention, after the activation, and after the feed-forward layer."""
        inner = self.dropout.at("inner", self.block.tp.rank) if self.block.traits.inner_dropout else NO_DROPOUT
        return self.dropout.at("attention"), inner, self.dropout.at("ffn")

    def select_outputs(self, x: Tensor) -> Tensor:
        """Selects the tokens whose new hidden states are wanted."""
        return x if self.output_indices is None else x.index_select(0, self.output_indices)

    def output_cos_sin(self) -> Tensor | None:
        if self.cos_sin is None or self.output_indices is None:
            return self.cos_sin
        return self.cos_sin.index_select(1, self.output_indices)


class PlainBlock(BlockPass):
    def run(self, x: Tensor) -> Tensor:
        block = self.block
        after_attention, after_activation, after_ffn = self.dropouts()
        if block.traits.pre_norm:
            x = self.select_outputs(x) + after_attention(self._attention(self._norm(x, block.attention_norm)))
            return x + after_ffn(self._feed_forward(self._norm(x, block.ffn_norm), after_activation))
        x = self._norm(self.select_outputs(x) + after_attention(self._attention(x)), block.attention_norm)
        return self._norm(x + after_ffn(self._feed_forward(x, after_activation)), block.ffn_norm)

    def _attention(self, x: Tensor) -> Tensor:
        block = self.block
        x = block.tp.enter(x)
        q = self._column_parallel(self.select_outputs(x), block.query).unflatten(1, (block.heads, block.head_size))
        k, v = (
            self._column_parallel(x, block.key_and_value).unflatten(1, (2, block.kv_heads, block.head_size)).unbind(1)
        )
        if block.query_norm and block.key_norm:
            q, k = self._head_norm(q, block.query_norm), self._head_norm(k, block.key_norm)
        attended = self.attend(block.index, _apply_rope(q, self.output_cos_sin()), _apply_rope(k, self.cos_sin), v)
        return self._row_parallel(attended.flatten(1), block.output)

    def _feed_forward(self, x: Tensor, dropout: Dropout) -> Tensor:
        block = self.block
        inner = self._column_parallel(block.tp.enter(x), block.up)
        if block.traits.activation == "swiglu":
            gate, up = inner.chunk(2, 1)
            inner = F.silu(gate) * up
        else:
            inner = dropout(F.gelu(inner, approximate=block.traits.activation))
        return self._row_parallel(inner, block.down)

    def _column_parallel(self, x: Tensor, linear: WeightAndBias) -> Tensor:
        """Applies a linear layer of which this rank computes some of the output features."""
        return self._biased(self.views.matmul(x, linear.weight), linear)

    def _row_parallel(self, x: Tensor, linear: WeightAndBias) -> Tensor:
        """Applies a linear layer of which this rank has some of the input features. The ranks sum their results."""
        return self._biased(self.block.tp.leave(self.views.matmul(x, linear.weight)), linear)

    def _biased(self, x: Tensor, linear: WeightAndBias) -> Tensor:
        return x + self.views.vector(linear.bias, x) if linear.bias else x

    def _norm(self, x: Tensor, norm: WeightAndBias) -> Tensor:
        weight, eps = self.views.vector(norm.weight, x), self.block.traits.eps
        if norm.bias:
            return F.layer_norm(x, weight.shape, weight, self.views.vector(norm.bias, x), eps)
        return F.rms_norm(x, weight.shape, weight, eps)

    def _head_norm(self, x: Tensor, norm: WeightAndBias) -> Tensor:
        """Applies RMSNorm to each head. The ranks' different heads share one weight, so they sum its gradient."""
        weight = self.block.tp.enter(self.views.vector(norm.weight, x))
        return F.rms_norm(x, weight.shape, weight, self.block.traits.eps)


def _apply_rope(x: Tensor, cos_sin: Tensor | None) -> Tensor:
    """Applies RoPE: it rotates each pair of features i and i + size / 2 by its token's angle for that pair."""
    if cos_sin is None:
        return x
    (left, right), (cos, sin) = x.chunk(2, 2), cos_sin[:, :, None]
    return torch.cat([left * cos - right * sin, right * cos + left * sin], 2).to(x.dtype)
