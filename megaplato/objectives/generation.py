"""PLATO-2 stage 1 and PLATO-XL: the response's negative log-likelihood, as a mean over its tokens."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from torch import Tensor

from megaplato.data.batch import Batch, Pass
from megaplato.data.layouts import style_of
from megaplato.data.sample import Sample
from megaplato.data.sample_set import SampleSet
from megaplato.model.backbone import Backbone
from megaplato.objectives.metric_sums import Sums
from megaplato.objectives.objective import MicroBatch, Objective, PassOutput, Scores, perplexity
from megaplato.objectives.prediction import (
    by_sample,
    response_targets,
    summed_nll,
    target_log_probabilities,
    writing_pass,
)
from megaplato_kernels.bow.bags import Bags


def generation_batch(samples: Sequence[Sample]) -> Batch:
    return Batch((writing_pass(samples),), response_targets(samples))


class Generation(Objective):
    writes_replies = True
    takes_threads = True
    decoding: ClassVar[Mapping[str, Any]] = {"samples": 20}

    def batch(self, chosen: SampleSet) -> Batch:
        if not style_of(chosen.sample_layout).trains_on_trees:
            return generation_batch(chosen.samples())
        excerpts = chosen.excerpts()
        return Batch((Pass.of_excerpts(excerpts),), Bags.of([excerpt.targets for excerpt in excerpts]))

    def finish(self, model: Backbone, micro: MicroBatch, number: int, states: Tensor) -> PassOutput:
        return PassOutput(loss=summed_nll(model, micro, states, self.backends.bow) * micro.per_target)

    @property
    def sums(self) -> list[str]:
        return ["nll", "targets"]

    def metrics(self, sums: Sums) -> dict[str, float]:
        nll = sums["nll"] / sums["targets"]
        return {"loss": nll, "perplexity": perplexity(nll)}

    def score(self, model: Backbone, samples: Sequence[Sample], mask: int) -> list[Scores]:
        batch = generation_batch(samples).to(model.device)
        found = target_log_probabilities(model, batch, self.states(model, batch))
        return [{"token_logprobs": values} for values in by_sample(batch, found)]

    def writing_batch(self, samples: Sequence[Sample], z: Sequence[int | None], mask: int) -> Batch:
        return generation_batch(samples)
