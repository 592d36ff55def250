"""An objective, as the engine knows it: some laps through the layers, and a loss."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from megaplato.data.batch import Batch, Pass
from megaplato.data.layout import Sample
from megaplato.model.dropout import NO_DROPOUT, Dropout
from megaplato.model.spec import ModelSpec
from megaplato.model.transformer import Transformer
from megaplato.objectives.tally import Sums, Tally
from megaplato_kernels.attention import attention
from megaplato_kernels.backends import Backend

# What goes on to the next stage or lap, and a loss. Either may be absent.
Outcome = tuple[Tensor | None, Tensor | None]


class MicroBatch(NamedTuple):
    batch: Batch
    dropout: Dropout
    # What turns a sum into this micro-batch's part of the mean over the whole step's targets, or samples.
    per_target: Tensor
    per_sample: Tensor
    tally: Tally
    observe: Callable[[Tensor], None] | None = None  # is shown the logits


class Backends(NamedTuple):
    """None is the device's fastest."""

    attention: Backend | None = None
    bow: Backend | None = None


@dataclass(frozen=True)
class Objective(ABC):
    spec: ModelSpec
    backends: Backends

    @property
    @abstractmethod
    def sums(self) -> list[str]:
        """The names that it adds to a tally."""

    @abstractmethod
    def finish(self, model: Transformer, micro: MicroBatch, lap: int, states: Tensor) -> Outcome:
        """From a lap's final states."""

    @abstractmethod
    def metrics(self, sums: Sums) -> dict[str, float]:
        """`loss`, and its parts."""

    @abstractmethod
    def score(self, model: Transformer, samples: Sequence[Sample], mask: int) -> list[dict[str, Any]]:
        """What a whole model makes of each sample's reply."""

    def coherences(self, model: Transformer, samples: Sequence[Sample], mask: int) -> list[float]:
        """How likely each pair is to be a true one, if the objective has false pairs."""
        return [each["coherence"] for each in self.score(model, samples, mask)]

    def slots(self, model: Transformer, part: Pass, lap: int, z: Tensor | None) -> tuple[Tensor, Tensor] | None:
        return None

    def __call__(self, model: Transformer, micro: MicroBatch, lap: int, layers: range, x: Tensor | None) -> Outcome:
        """One stage's work on `x`, which the stage or lap before passed on."""
        x = self._run(model, micro.batch.passes[lap], lap, layers, x, micro.dropout.at(lap))
        return self.finish(model, micro, lap, x) if layers.stop == self.spec.layers else (x, None)

    def states(self, model: Transformer, batch: Batch, lap: int = 0, z: Tensor | None = None) -> Tensor:
        """A whole model's final states, with no dropout."""
        return self._run(model, batch.passes[lap], lap, range(self.spec.layers), z, NO_DROPOUT)

    def _run(self, model: Transformer, part: Pass, lap: int, layers: range, x: Any, dropout: Dropout) -> Tensor:
        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            packing = part.read_packing if layer == self.spec.layers - 1 else part.packing
            # Tensor-parallel ranks hold different heads, so their masks differ here.
            seed = dropout.at(layer, "weights", model.tp.rank).seed
            return attention(q, k, v, packing.to(q.device), dropout.rate, seed, self.backends.attention)

        if layers.start == 0:
            x = model.embed(part.ids, dropout, self.slots(model, part, lap, x))
        return model.transform(x, layers, attend, part.read_rows, dropout)


def target_log_probabilities(
    model: Transformer, batch: Batch, states: Tensor, observe: Callable[[Tensor], None] | None = None
) -> Tensor:
    logits = model.logits(states.index_select(0, batch.passes[-1].predictors))
    if observe:
        observe(logits)
    return model.tokens.log_probabilities(logits, batch.targets.ids)


def tallied_nll(model: Transformer, micro: MicroBatch, states: Tensor) -> Tensor:
    nll = -target_log_probabilities(model, micro.batch, states, micro.observe).sum()
    micro.tally.add("nll", nll)
    micro.tally.add("targets", len(micro.batch.targets.ids))
    return nll


def by_sample(batch: Batch, values: Tensor) -> list[list[float]]:
    """A value for each target, as a list for each sample."""
    return [part.tolist() for part in values.split(batch.targets.offsets.diff().tolist())]


def perplexity(nll: float) -> float:
    return math.inf if nll > 700 else math.exp(nll)
