"""PLATO-2 stage 1 and PLATO-XL: the response's negative log-likelihood, under the prefix mask."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from megaplato.data.batch import generation_batch
from megaplato.data.layout import Sample
from megaplato.model.transformer import Transformer
from megaplato.objectives.objective import (
    MicroBatch,
    Objective,
    Outcome,
    by_sample,
    perplexity,
    tallied_nll,
    target_log_probabilities,
)
from megaplato.objectives.tally import Sums


class Generation(Objective):
    @property
    def sums(self) -> list[str]:
        return ["nll", "targets"]

    def finish(self, model: Transformer, micro: MicroBatch, lap: int, states: Tensor) -> Outcome:
        return None, tallied_nll(model, micro, states) * micro.per_target

    def metrics(self, sums: Sums) -> dict[str, float]:
        nll = sums["nll"] / sums["targets"]
        return {"loss": nll, "perplexity": perplexity(nll)}

    def score(self, model: Transformer, samples: Sequence[Sample], mask: int) -> list[dict[str, Any]]:
        batch = generation_batch(samples).to(model.device)
        found = target_log_probabilities(model, batch, self.states(model, batch))
        return [{"token_logprobs": values} for values in by_sample(batch, found)]
