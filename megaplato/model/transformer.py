"""The network of every PLATO model, whole or as one rank's part. Rows are tokens, with no batch axis."""

from collections.abc import Collection
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from megaplato.config import PLATO_TURNS
from megaplato.model.block import Attend, Block
from megaplato.model.dropout import Dropout
from megaplato.model.heads import CoherenceHead, LanguageHead, PosteriorHead
from megaplato.model.spec import ModelSpec
from megaplato.parallel.layers import Codebook, Linear, Norm, Table, VocabTable
from megaplato.parallel.tensor import UNSPLIT, TensorGroup


class Transformer(nn.Module):
    """Holds `layers` (by default all), the tables if it has the first, and the heads if it has the last."""

    def __init__(
        self, spec: ModelSpec, layers: Collection[int] | None = None, tp: TensorGroup = UNSPLIT, recompute: bool = False
    ) -> None:
        super().__init__()
        self.spec, self.tp, self.recompute = spec, tp, recompute
        layers = range(spec.layers) if layers is None else layers
        first, last = 0 in layers, spec.layers - 1 in layers
        self.tied: list[str] = []  # the parameters that both ends of a pipeline hold
        if first or last:
            self.tokens = VocabTable(spec.vocab_size, spec.hidden, tp)
            self.tied = ["tokens.weight"] + ["latents.weight"] * (spec.objective.name == "latent")
        if "latents.weight" in self.tied or (first and spec.objective.has_latent):
            self.latents = Codebook(spec.objective.latents, spec.hidden)
        if first:
            self._add_tables(spec)
        self.blocks = nn.ModuleDict({str(index): Block(spec, index, tp) for index in layers})
        if last:
            self._add_heads(spec, tp)

    def _add_tables(self, spec: ModelSpec) -> None:
        self.types = Table(spec.types, spec.hidden)
        self.positions = Table(spec.positions, spec.hidden)
        if spec.roles:
            self.roles = Table(spec.roles, spec.hidden)
        if spec.sample_layout.style == "plato":
            self.turns = Table(PLATO_TURNS, spec.hidden)
        if spec.objective.name == "plato":
            self.mask = Table(1, spec.hidden)
        if not spec.traits.pre_norm:
            self.input_norm = Norm(spec.hidden, spec.traits.eps)

    def _add_heads(self, spec: ModelSpec, tp: TensorGroup) -> None:
        if spec.traits.pre_norm:
            self.final_norm = Norm(spec.hidden, spec.traits.eps)
        if spec.traits.head_transform:
            self.head = LanguageHead(spec, tp)
        if spec.objective.name == "latent":
            self.posterior = PosteriorHead(spec)
            self.bow = LanguageHead(spec, tp)
        elif spec.objective.name == "plato":
            self.acts = Codebook(spec.objective.latents, spec.hidden)
            self.bow_table = VocabTable(spec.vocab_size, spec.hidden, tp)
            self.selection = Linear(spec.hidden, 1)
        elif spec.objective.name == "coherence":
            self.coherence = CoherenceHead(spec)

    @property
    def device(self) -> torch.device:
        """Of the tables and heads."""
        return self.tokens.weight.device

    def embed(self, ids: Tensor, dropout: Dropout, slots: tuple[Tensor, Tensor] | None = None) -> Tensor:
        """`slots` are rows, and the vectors (z or [M]) that they get in place of the tables' sum."""
        tokens, types, positions, roles, turns = ids
        x = self.tokens(tokens) + self.types(types) + self.positions(positions)
        if self.spec.roles:
            x = x + self.roles(roles.clamp(max=self.spec.roles - 1))  # any further speakers share the last row
        if self.spec.sample_layout.style == "plato":
            x = x + self.turns(turns)
        if slots:
            x = x.index_copy(0, *slots)
        if not self.spec.traits.pre_norm:
            x = self.input_norm(x)
        return x if self.spec.traits.inner_dropout else dropout.at("input")(x)

    def transform(self, x: Tensor, layers: range, attend: Attend, read_rows: Tensor, dropout: Dropout) -> Tensor:
        """Runs `layers`. After the model's last one, only `read_rows` are left."""
        for index in layers:
            rows = read_rows if index == self.spec.layers - 1 else None
            block = partial(self.blocks[str(index)], attend=attend, dropout=dropout, rows=rows)
            if self.recompute and torch.is_grad_enabled():
                x = checkpoint(block, x, use_reentrant=False, preserve_rng_state=False)
            else:
                x = block(x)
        return self.final_norm(x) if layers.stop == self.spec.layers and self.spec.traits.pre_norm else x

    def logits(self, states: Tensor) -> Tensor:
        """For this rank's part of the vocabulary."""
        return self.head(states, self.tokens) if self.spec.traits.head_transform else self.tokens(states)
