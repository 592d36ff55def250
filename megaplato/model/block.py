"""One Transformer block: attention and a feed-forward layer, on states of [rows, hidden].

Its tensors lie in flat parameters (parallel/flat.py), and sublayers.py has the steps that use them. Under tensor
parallelism a rank holds some of the heads and some of the feed-forward's width.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from megaplato.model.dropout import NO_DROPOUT, Dropout
from megaplato.model.spec import ModelSpec
from megaplato.model.sublayers import Affine, Heads, Sublayers
from megaplato.parallel.flat import FlatLayer, Views
from megaplato.parallel.tensor import TensorGroup
from megaplato_kernels.backends import Backend
from megaplato_kernels.pointwise import functions_of

# `Mixer.attend`, which is all of a mixer that a block needs.
Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]

_COLUMN_PARALLEL, _ROW_PARALLEL = 0, 1  # the axis of a matrix, [outputs, inputs], that the tensor group splits


class Block(FlatLayer):
    def __init__(self, spec: ModelSpec, index: int, tp: TensorGroup, backend: Backend) -> None:
        super().__init__(tp)
        self.index = index
        self.traits = spec.traits
        self.head_size = spec.head_size
        self.heads, self.kv_heads = spec.heads // tp.size, spec.kv_heads // tp.size  # this rank's
        self.recompute = False  # whether to keep only the input, and run the forward again in the backward pass
        self.backend = backend  # of the pointwise functions

        self.attention_norm = self._norm("attention_norm", spec.hidden)
        widths = {"query": spec.query_width, "key": spec.key_width, "value": spec.key_width}
        self.qkv = self._linear(widths, spec.hidden, _COLUMN_PARALLEL)
        self.query_norm = self._norm("query_norm", spec.head_size) if self.traits.head_norm else None
        self.key_norm = self._norm("key_norm", spec.head_size) if self.traits.head_norm else None
        self.output = self._linear({"output": spec.hidden}, spec.query_width, _ROW_PARALLEL)
        self.ffn_norm = self._norm("ffn_norm", spec.hidden)
        inner = ["gate", "up"] if self.traits.activation == "swiglu" else ["up"]
        self.up = self._linear(dict.fromkeys(inner, spec.ffn), spec.hidden, _COLUMN_PARALLEL)
        self.down = self._linear({"down": spec.hidden}, spec.ffn, _ROW_PARALLEL)
        self.allocate()

    def _norm(self, name: str, width: int) -> Affine:
        gain = self.reserve({f"{name}.weight": (width,)})
        return Affine(gain, None if self.traits.rms_norm else self.reserve({f"{name}.bias": (width,)}))

    def _linear(self, outputs: dict[str, int], inputs: int, split_dim: int) -> Affine:
        """Layers that read the same input, as one product. `outputs` has each one's name and width."""
        weight = self.reserve({f"{name}.weight": (width, inputs) for name, width in outputs.items()}, split_dim)
        if outputs.keys().isdisjoint(self.traits.biases):
            return Affine(weight, None)
        bias_split = 0 if split_dim == _COLUMN_PARALLEL else None
        return Affine(weight, self.reserve({f"{name}.bias": (width,) for name, width in outputs.items()}, bias_split))

    def forward(
        self, x: Tensor, attend: Attend, dropout: Dropout, rows: Tensor | None, angles: Tensor | None
    ) -> Tensor:
        """Returns the new states of `rows`, or of all if that is None. The others serve only as keys and values.

        `angles` are rotary.py's, for all rows, if the architecture has them.
        """
        is_empty = len(x if rows is None else rows) == 0  # which is no grid that CUDA can launch
        pointwise = functions_of("batched" if is_empty else self.backend)
        views = Views(self, pointwise.parts(len(x)))
        step = Sublayers(views, self.tp, self.traits, pointwise)
        run = partial(self._run, step, attend, dropout.at(self.index), rows, angles)
        x = views.enter(x.contiguous())
        if self.recompute and torch.is_grad_enabled():
            return checkpoint(run, x, use_reentrant=False, preserve_rng_state=False)
        return run(x)

    def _run(
        self, step: Sublayers, attend: Attend, dropout: Dropout, rows: Tensor | None, angles: Tensor | None, x: Tensor
    ) -> Tensor:
        after_attention = dropout.at("attention").mask
        after_gelu = (dropout.at("inner", self.tp.rank) if self.traits.inner_dropout else NO_DROPOUT).mask
        after_ffn = dropout.at("ffn").mask
        if self.traits.pre_norm:
            x, normed = step.norm(x, self.attention_norm)
            attended = self._attention(step, normed, attend, rows, angles)
            x, normed = step.add_and_norm(_select(x, rows), attended, self.output, after_attention, self.ffn_norm)
            return step.add(x, step.activate(normed, self.up, after_gelu), self.down, after_ffn)
        attended = self._attention(step, x, attend, rows, angles)
        _, x = step.add_and_norm(_select(x, rows), attended, self.output, after_attention, self.attention_norm)
        _, x = step.add_and_norm(x, step.activate(x, self.up, after_gelu), self.down, after_ffn, self.ffn_norm)
        return x

    def _attention(
        self, step: Sublayers, x: Tensor, attend: Attend, rows: Tensor | None, angles: Tensor | None
    ) -> Tensor:
        read_angles = angles if angles is None or rows is None else angles.index_select(1, rows)
        queries = Heads(self.heads, self.query_norm, read_angles)
        keys, values = Heads(self.kv_heads, self.key_norm, angles), Heads(self.kv_heads)
        if rows is None:
            q, k, v = step.project(x, self.qkv, [queries, keys, values])
        else:
            width = self.heads * self.head_size
            (q,) = step.project(_select(x, rows), self.qkv.outputs(0, width), [queries])
            k, v = step.project(x, self.qkv.outputs(width, self.qkv.weight.shape[0]), [keys, values])
        return attend(self.index, q, k, v).flatten(1)


def _select(x: Tensor, rows: Tensor | None) -> Tensor:
    return x if rows is None else x.index_select(0, rows)
