"""One Transformer block: attention and a feed-forward layer, on hidden states of [tokens, hidden].

This file lays its tensors out, in flat parameters (parallel/flat.py). Under tensor parallelism a rank holds some of the
heads and some of the feed-forward's width. plain_block.py defines what a block computes, and sublayers.py computes the
same with kernels.
"""

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from megaplato.model.dropout import Dropout
from megaplato.model.plain_block import Attend, PlainBlock
from megaplato.model.spec import ModelSpec
from megaplato.model.sublayers import FusedBlock
from megaplato.parallel.flat import FlatLayer, FlatViews, WeightAndBias
from megaplato.parallel.tensor import TensorGroup
from megaplato_kernels.backends import Backend
from megaplato_kernels.pointwise import parts, pointwise_kernels

_COLUMN_PARALLEL, _ROW_PARALLEL = 0, 1  # the axis of a matrix, [outputs, inputs], that the tensor group splits


class Block(FlatLayer):
    def __init__(self, spec: ModelSpec, index: int, tp: TensorGroup, backend: Backend | None) -> None:
        super().__init__(tp)
        self.index = index
        self.traits = spec.traits
        self.head_size = spec.head_size
        self.heads, self.kv_heads = spec.heads // tp.size, spec.kv_heads // tp.size  # this rank's
        self.recompute = False  # whether to use activation checkpointing
        # The backend of the pointwise kernels. None uses a CPU's, but not a GPU's, which must be checked first.
        self.backend = backend

        self.attention_norm = self._norm("attention_norm", spec.hidden)
        widths = {"query": spec.query_width, "key": spec.key_width, "value": spec.key_width}
        self.qkv = self._linear(widths, spec.hidden, _COLUMN_PARALLEL)
        queries, outputs = self.heads * self.head_size, self.qkv.weight.shape[0]
        self.query, self.key_and_value = self.qkv.outputs(0, queries), self.qkv.outputs(queries, outputs)
        self.query_norm = self._norm("query_norm", spec.head_size) if self.traits.head_norm else None
        self.key_norm = self._norm("key_norm", spec.head_size) if self.traits.head_norm else None
        self.output = self._linear({"output": spec.hidden}, spec.query_width, _ROW_PARALLEL)
        self.ffn_norm = self._norm("ffn_norm", spec.hidden)
        inner = ["gate", "up"] if self.traits.activation == "swiglu" else ["up"]
        self.up = self._linear(dict.fromkeys(inner, spec.ffn), spec.hidden, _COLUMN_PARALLEL)
        self.down = self._linear({"down": spec.hidden}, spec.ffn, _ROW_PARALLEL)
        self.allocate()

    def _norm(self, name: str, width: int) -> WeightAndBias:
        weight = self.reserve({f"{name}.weight": (width,)})
        return WeightAndBias(weight, None if self.traits.rms_norm else self.reserve({f"{name}.bias": (width,)}))

    def _linear(self, outputs: dict[str, int], inputs: int, split_dim: int) -> WeightAndBias:
        """Reserves linear layers that share an input, and so one matmul. `outputs` has each one's name and width."""
        weight = self.reserve({f"{name}.weight": (width, inputs) for name, width in outputs.items()}, split_dim)
        if outputs.keys().isdisjoint(self.traits.biases):
            return WeightAndBias(weight, None)
        bias_split = 0 if split_dim == _COLUMN_PARALLEL else None
        return WeightAndBias(
            weight, self.reserve({f"{name}.bias": (width,) for name, width in outputs.items()}, bias_split)
        )

    def forward(
        self, x: Tensor, attend: Attend, dropout: Dropout, output_indices: Tensor | None, cos_sin: Tensor | None
    ) -> Tensor:
        """Returns the new hidden states of the tokens at `output_indices`, or of all tokens if that is None.

        The other tokens serve only as keys and values. `cos_sin` is from rotary.py and covers all tokens, if the
        architecture uses RoPE.
        """
        is_empty = (x if output_indices is None else output_indices).size(0) == 0  # CUDA cannot launch an empty grid
        backend = self.backend or ("cpu" if x.is_cpu else "batched")
        pointwise = None if is_empty else pointwise_kernels(backend, x.dtype)
        views = FlatViews(self, parts(x.size(0)) if pointwise else 1)
        settings = self, views, attend, dropout.at(self.index), output_indices, cos_sin
        run = FusedBlock(*settings, pointwise).run if pointwise else PlainBlock(*settings).run
        x = views.enter(x.contiguous())
        if self.recompute and torch.is_grad_enabled():
            return checkpoint(run, x, use_reentrant=False, preserve_rng_state=False)
        return run(x)
