"""The network of PLATO-2 stage 1 and PLATO-XL, whole or as one rank's part. Rows are tokens, with no batch axis."""

from collections.abc import Collection
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from megaplato.model.block import Attend, Block
from megaplato.model.dropout import Dropout
from megaplato.model.spec import ModelSpec
from megaplato.parallel.layers import Layer, Linear, Norm, Table, VocabTable
from megaplato.parallel.tensor import UNSPLIT, TensorGroup

TIED = "tokens.weight"  # held by both ends of a pipeline


class LanguageHead(Layer):
    def __init__(self, spec: ModelSpec, tp: TensorGroup) -> None:
        super().__init__(tp)
        self.transform = Linear(spec.hidden, spec.hidden)
        self.norm = Norm(spec.hidden)
        self.bias = self.parameter("bias", (spec.vocab_size,), 0)

    def forward(self, x: Tensor, tokens: VocabTable) -> Tensor:
        return tokens(self.norm(F.gelu(self.transform(x))), self.bias)


class Transformer(nn.Module):
    """Holds `layers` (by default all), the tables if it has the first, and the head if it has the last."""

    def __init__(
        self, spec: ModelSpec, layers: Collection[int] | None = None, tp: TensorGroup = UNSPLIT, recompute: bool = False
    ) -> None:
        super().__init__()
        self.spec, self.tp, self.recompute = spec, tp, recompute
        layers = range(spec.layers) if layers is None else layers
        first, last = 0 in layers, spec.layers - 1 in layers
        if first or last:
            self.tokens = VocabTable(spec.vocab_size, spec.hidden, tp)
        if first:
            self.types = Table(spec.types, spec.hidden)
            self.positions = Table(spec.positions, spec.hidden)
            if spec.roles:
                self.roles = Table(spec.roles, spec.hidden)
        self.blocks = nn.ModuleDict({str(index): Block(spec, index, tp) for index in layers})
        if last:
            self.final_norm = Norm(spec.hidden)
            self.head = LanguageHead(spec, tp)

    def embed(self, ids: Tensor, dropout: Dropout) -> Tensor:
        tokens, types, positions, roles = ids
        x = self.tokens(tokens) + self.types(types) + self.positions(positions)
        if self.spec.roles:
            x = x + self.roles(roles.clamp(max=self.spec.roles - 1))  # any further speakers share the last row
        return dropout.at("input")(x)

    def transform(self, x: Tensor, layers: range, attend: Attend, read_rows: Tensor, dropout: Dropout) -> Tensor:
        """Runs `layers`. After the model's last one, only `read_rows` are left."""
        for index in layers:
            is_last = index == self.spec.layers - 1
            block = partial(
                self.blocks[str(index)], attend=attend, dropout=dropout, rows=read_rows if is_last else None
            )
            if self.recompute and torch.is_grad_enabled():
                x = checkpoint(block, x, use_reentrant=False, preserve_rng_state=False)
            else:
                x = block(x)
        return self.final_norm(x) if layers.stop == self.spec.layers else x

    def logits(self, states: Tensor) -> Tensor:
        """For this rank's part of the vocabulary."""
        return self.head(states, self.tokens)
