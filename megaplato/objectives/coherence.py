"""PLATO-2 stage 2.2: tell true pairs from false ones, and fill in masked tokens."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.nn.functional import cross_entropy

from megaplato.data.batch import Batch, coherence_batch
from megaplato.data.layout import Sample
from megaplato.model.transformer import Transformer
from megaplato.objectives.objective import MicroBatch, Objective, Outcome, tallied_nll
from megaplato.objectives.tally import Sums


class Coherence(Objective):
    @property
    def sums(self) -> list[str]:
        return ["nll", "targets", "coherence", "correct", "pairs"]

    def class_logits(self, model: Transformer, batch: Batch, states: Tensor) -> Tensor:
        return model.coherence(states.index_select(0, batch.passes[0].summaries)).float()

    def finish(self, model: Transformer, micro: MicroBatch, lap: int, states: Tensor) -> Outcome:
        logits, labels = self.class_logits(model, micro.batch, states), micro.batch.labels
        assert labels is not None
        coherence = cross_entropy(logits, labels, reduction="sum")
        micro.tally.add("coherence", coherence)
        micro.tally.add("correct", (logits.argmax(1) == labels).sum())
        micro.tally.add("pairs", len(labels))
        return None, coherence * micro.per_sample + tallied_nll(model, micro, states) * micro.per_target

    def metrics(self, sums: Sums) -> dict[str, float]:
        coherence, mlm = sums["coherence"] / sums["pairs"], sums["nll"] / max(1, sums["targets"])
        accuracy = sums["correct"] / sums["pairs"]
        return {"loss": coherence + mlm, "coherence_loss": coherence, "mlm_loss": mlm, "coherence_accuracy": accuracy}

    def score(self, model: Transformer, samples: Sequence[Sample], mask: int) -> list[dict[str, Any]]:
        batch = coherence_batch(samples, [1] * len(samples), [{}] * len(samples)).to(model.device)
        logits = self.class_logits(model, batch, self.states(model, batch))
        return [{"coherence": value} for value in logits.softmax(1)[:, 1].tolist()]
