"""Our own backbone: the PLATO family, BERT, GPT-2, Llama and Qwen. It splits over tensor groups and pipelines.

An objective adds its own embeddings and heads as attributes: see `Objective.add_layers`.
"""

from collections.abc import Collection, Iterable
from typing import cast

import torch
from torch import Tensor, nn

from megaplato.model.backbone import Backbone, InjectedEmbeddings
from megaplato.model.block import Block
from megaplato.model.dropout import Dropout
from megaplato.model.language_head import LanguageHead
from megaplato.model.mixer import Mixer
from megaplato.model.rotary import rope_cos_sin
from megaplato.model.spec import ModelSpec
from megaplato.parallel.layers import (
    Embedding,
    LayerNorm,
    Placements,
    RMSNorm,
    Targets,
    VocabParallelEmbedding,
    collect_placements,
)
from megaplato.parallel.tensor import UNSPLIT, TensorGroup
from megaplato_kernels.backends import Backend


class Transformer(Backbone):
    def __init__(
        self,
        spec: ModelSpec,
        layers: Collection[int] | None = None,
        tp: TensorGroup = UNSPLIT,
        backend: Backend | None = None,
    ) -> None:
        """Builds the blocks `layers`, by default all, each split over `tp`. The weights start uninitialised.

        `backend` chooses the blocks' pointwise kernels.
        """
        layers = range(spec.layers) if layers is None else layers
        super().__init__(spec, tp, has_inputs=0 in layers, has_heads=spec.layers - 1 in layers)
        if self.has_inputs or (self.has_heads and spec.tied_head):
            self.tokens = VocabParallelEmbedding(spec.vocab_size, spec.hidden, tp)
            if spec.tied_head:
                self.tied.append("tokens.weight")
        if self.has_inputs:
            self._add_embeddings(spec)
        self.blocks = nn.ModuleDict({str(index): Block(spec, index, tp, backend) for index in layers})
        if self.has_heads and spec.traits.pre_norm:
            self.final_norm = (RMSNorm if spec.traits.rms_norm else LayerNorm)(spec.hidden, spec.traits.eps)
        if self.has_heads and not spec.tied_head:
            self.unembedding = VocabParallelEmbedding(spec.vocab_size, spec.hidden, tp)
        if self.has_heads and spec.traits.head_transform:
            self.head = LanguageHead(spec, tp)

    def _add_embeddings(self, spec: ModelSpec) -> None:
        if spec.types:
            self.types = Embedding(spec.types, spec.hidden)
        if not spec.traits.rotary:
            self.positions = Embedding(spec.positions, spec.hidden)
        if spec.roles:
            self.roles = Embedding(spec.roles, spec.hidden)
        if spec.style.turn_ids:
            self.turns = Embedding(spec.style.turn_ids, spec.hidden)
        if not spec.traits.pre_norm:
            self.input_norm = LayerNorm(spec.hidden, spec.traits.eps)

    def placements(self) -> Placements:
        return collect_placements(self)

    def block(self, index: int) -> Block:
        return cast(Block, self.blocks[str(index)])

    def recompute(self, layers: Iterable[int]) -> None:
        for index in layers:
            self.block(index).recompute = True

    @property
    def output_embedding(self) -> VocabParallelEmbedding:
        """Returns the embedding that the final hidden states are scored against."""
        return self.tokens if self.spec.tied_head else self.unembedding

    @property
    def device(self) -> torch.device:
        return self.output_embedding.weight.device

    def embed(self, ids: Tensor, dropout: Dropout, injected: InjectedEmbeddings | None = None) -> Tensor:
        """Sums each token's embeddings, for those of its five ids that the model embeds.

        `injected` then replaces the sums of some tokens.
        """
        tokens, types, positions, roles, turns = ids
        x = self.tokens(tokens)
        if self.spec.types:
            x = x + self.types(types)
        if not self.spec.traits.rotary:
            x = x + self.positions(positions)
        if self.spec.roles:
            x = x + self.roles(roles.clamp(max=self.spec.roles - 1))  # any further speakers share the last one
        if self.spec.style.turn_ids:
            x = x + self.turns(turns)
        if injected:
            x = x.index_copy(0, injected.indices, injected.vectors)
        if not self.spec.traits.pre_norm:
            x = self.input_norm(x)
        return x if self.spec.traits.inner_dropout else dropout.at("input")(x)

    def transform(
        self, x: Tensor, positions: Tensor, layers: range, mixer: Mixer, output_indices: Tensor, dropout: Dropout
    ) -> Tensor:
        """Runs the blocks `layers`.

        The model's last block computes only the tokens at `output_indices`, which saves most of its work.
        """
        cos_sin = rope_cos_sin(positions.to(x.device), self.spec) if self.spec.traits.rotary else None
        for index in layers:
            wanted = output_indices if index == self.spec.layers - 1 else None
            x = self.block(index)(x, attend=mixer.attend, dropout=dropout, output_indices=wanted, cos_sin=cos_sin)
        if layers.stop == self.spec.layers and self.spec.traits.pre_norm:
            x = self.final_norm(x)
        return x

    def logits(self, hidden_states: Tensor) -> Tensor:
        return self._score(hidden_states, None)

    def log_probabilities(self, hidden_states: Tensor, targets: Targets) -> Tensor:
        return self._score(hidden_states, targets)

    def _score(self, hidden_states: Tensor, targets: Targets | None) -> Tensor:
        if self.spec.traits.head_transform:
            return self.head(hidden_states, self.output_embedding, targets)
        return self.output_embedding(hidden_states, None, targets)
