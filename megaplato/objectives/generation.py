"""The objective of PLATO-2 stage 1 and PLATO-XL: the response's negative log-likelihood, under the prefix mask."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from megaplato.data.batch import Batch
from megaplato.model.dropout import NO_DROPOUT, Dropout
from megaplato.model.transformer import Transformer
from megaplato_kernels.attention import Backend, attention


class MicroBatch(NamedTuple):
    batch: Batch
    dropout: Dropout
    step_targets: int  # over all micro-batches and ranks


@dataclass(frozen=True)
class Generation:
    backend: Backend | None = None

    def __call__(self, model: Transformer, micro: MicroBatch, layers: range, x: Tensor | None) -> Tensor:
        """One stage's work on the states `x` of the stage before. The last gives its part of the step's mean loss."""
        x = self._states(model, micro.batch, micro.dropout, layers, x)
        if layers.stop < model.spec.layers:
            return x
        return -model.tokens.log_probabilities(model.logits(x), micro.batch.targets).sum() / micro.step_targets

    def logits(self, model: Transformer, batch: Batch) -> Tensor:
        """A whole model's, a row for each target."""
        return model.logits(self._states(model, batch, NO_DROPOUT, range(model.spec.layers), None))

    def _states(self, model: Transformer, batch: Batch, dropout: Dropout, layers: range, x: Tensor | None) -> Tensor:
        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            packing = batch.read_packing if layer == model.spec.layers - 1 else batch.packing
            # Tensor-parallel ranks hold different heads, so here alone their masks differ.
            seed = dropout.at(layer, "weights", model.tp.rank).seed
            return attention(q, k, v, packing, dropout.rate, seed, self.backend)

        return model.transform(
            model.embed(batch.ids, dropout) if x is None else x, layers, attend, batch.read_rows, dropout
        )
