"""The network of every model, in training and in inference. It is whole, or one rank's part.

Samples lie end to end, so a row is a token and there is no batch axis:

    embed       ids [5, rows]            ->  states [rows, hidden]
    transform   states [rows, hidden]    ->  states [rows, hidden], or [read rows, hidden] after the last layer
    logits      states [n, hidden]       ->  [n, this rank's part of the vocabulary]

The caller supplies attention, so the same blocks run over a packed batch or against a KV cache. An objective adds its
own tables and heads as attributes: see `Objective.add_layers`.
"""

from collections.abc import Collection
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from megaplato.config import PLATO_TURNS
from megaplato.model.block import Attend, Block
from megaplato.model.dropout import Dropout
from megaplato.model.language_head import LanguageHead
from megaplato.model.rotary import angles_of
from megaplato.model.spec import ModelSpec
from megaplato.parallel.layers import Norm, RmsNorm, Table, Targets, VocabTable
from megaplato.parallel.tensor import UNSPLIT, TensorGroup
from megaplato_kernels.backends import Backend


class Slots(NamedTuple):
    """Rows whose embedding comes from the objective, such as z's, and not from the tables."""

    rows: Tensor  # [slots]
    vectors: Tensor  # [slots, hidden]


class Transformer(nn.Module):
    def __init__(
        self,
        spec: ModelSpec,
        layers: Collection[int] | None = None,
        tp: TensorGroup = UNSPLIT,
        backend: Backend = "batched",
    ) -> None:
        """Holds the blocks `layers`, by default all, each split over `tp`. Its weights start undefined.

        `backend` is that of the blocks' pointwise functions.
        """
        super().__init__()
        self.spec = spec
        self.tp = tp
        layers = range(spec.layers) if layers is None else layers
        self.has_inputs = 0 in layers  # the embedding tables
        self.has_heads = spec.layers - 1 in layers
        self.tied: list[str] = []  # the parameters that both ends of a pipeline hold, and must keep equal
        self.decayed_biases: list[str] = []  # exceptions to the rule that only matrices get weight decay

        if self.has_inputs or (self.has_heads and spec.tied_head):
            self.tokens = VocabTable(spec.vocab_size, spec.hidden, tp)
            if spec.tied_head:
                self.tied.append("tokens.weight")
        if self.has_inputs:
            self._add_tables(spec)
        self.blocks = nn.ModuleDict({str(index): Block(spec, index, tp, backend) for index in layers})
        if self.has_heads and spec.traits.pre_norm:
            self.final_norm = (RmsNorm if spec.traits.rms_norm else Norm)(spec.hidden, spec.traits.eps)
        if self.has_heads and not spec.tied_head:
            self.unembedding = VocabTable(spec.vocab_size, spec.hidden, tp)
        if self.has_heads and spec.traits.head_transform:
            self.head = LanguageHead(spec, tp)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            """The layers that an objective has added."""

    def _add_tables(self, spec: ModelSpec) -> None:
        if spec.types:
            self.types = Table(spec.types, spec.hidden)
        if not spec.traits.rotary:
            self.positions = Table(spec.positions, spec.hidden)
        if spec.roles:
            self.roles = Table(spec.roles, spec.hidden)
        if spec.sample_layout.style == "plato":
            self.turns = Table(PLATO_TURNS, spec.hidden)
        if not spec.traits.pre_norm:
            self.input_norm = Norm(spec.hidden, spec.traits.eps)

    def block(self, index: int) -> Block:
        return cast(Block, self.blocks[str(index)])

    @property
    def output_table(self) -> VocabTable:
        """The one that states are scored against."""
        return self.tokens if self.spec.tied_head else self.unembedding

    @property
    def device(self) -> torch.device:
        """Where the tables and heads are."""
        return self.output_table.weight.device

    def embed(self, ids: Tensor, dropout: Dropout, slots: Slots | None = None) -> Tensor:
        """Sums the embeddings of those of each row's five ids that have a table. `slots` then overwrites some rows."""
        tokens, types, positions, roles, turns = ids
        x = self.tokens(tokens)
        if self.spec.types:
            x = x + self.types(types)
        if not self.spec.traits.rotary:
            x = x + self.positions(positions)
        if self.spec.roles:
            x = x + self.roles(roles.clamp(max=self.spec.roles - 1))  # any further speakers share the last row
        if self.spec.sample_layout.style == "plato":
            x = x + self.turns(turns)
        if slots:
            x = x.index_copy(0, slots.rows, slots.vectors)
        if not self.spec.traits.pre_norm:
            x = self.input_norm(x)
        return x if self.spec.traits.inner_dropout else dropout.at("input")(x)

    def transform(
        self, x: Tensor, positions: Tensor, layers: range, attend: Attend, read_rows: Tensor, dropout: Dropout
    ) -> Tensor:
        """Runs the blocks `layers`. The model's last block returns only `read_rows`, which saves most of its work."""
        angles = angles_of(positions.to(x.device), self.spec) if self.spec.traits.rotary else None
        for index in layers:
            rows = read_rows if index == self.spec.layers - 1 else None
            x = self.block(index)(x, attend=attend, dropout=dropout, rows=rows, angles=angles)
        if layers.stop == self.spec.layers and self.spec.traits.pre_norm:
            x = self.final_norm(x)
        return x

    def logits(self, states: Tensor) -> Tensor:
        return self._score(states, None)

    def log_probabilities(self, states: Tensor, targets: Targets) -> Tensor:
        """Of each state's target, or their sum, in float32."""
        return self._score(states, targets)

    def _score(self, states: Tensor, targets: Targets | None) -> Tensor:
        if self.spec.traits.head_transform:
            return self.head(states, self.output_table, targets)
        return self.output_table(states, None, targets)
