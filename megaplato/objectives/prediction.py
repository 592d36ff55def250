"""Predicts target tokens with the language head, which every objective here does in some way."""

from collections.abc import Sequence

import torch
from torch import Tensor

from megaplato.data.batch import Batch, Pass
from megaplato.data.sample import Sample
from megaplato.model.backbone import Backbone
from megaplato.objectives.objective import MicroBatch
from megaplato.parallel.layers import Targets
from megaplato_kernels.backends import Backend
from megaplato_kernels.bow.bags import Bags


def writing_pass(samples: Sequence[Sample], slot: int | None = None) -> Pass:
    """Returns a pass in which each response token predicts the next.

    Given a token id `slot`, each sample gets a slot with that id, which is its summary.
    """
    inputs = [sample.without_last() for sample in samples]
    if slot is None:
        return Pass.of(inputs, [range(each.prefix, len(each.tokens)) for each in inputs], full=False, summarised=False)
    inputs = [each.with_slot(slot) for each in inputs]
    return Pass.of(inputs, [range(each.prefix - 1, len(each.tokens)) for each in inputs], full=False, summarised=True)


def response_targets(samples: Sequence[Sample]) -> Bags:
    """Returns the tokens that a `writing_pass` of these samples predicts."""
    return Bags.of([sample.targets for sample in samples])


def target_log_probabilities(model: Backbone, batch: Batch, states: Tensor) -> Tensor:
    """Returns the float32 log-probability of each of `batch.targets.ids`, from the last pass's final hidden states.

    It is for inference, so it does not use the GPU kernels, which run only where training has checked them.
    """
    targets = Targets(batch.targets.ids, "cpu" if states.is_cpu else "batched", summed=False)
    return model.log_probabilities(_predictors(batch, states), targets)


def reply_log_probabilities(model: Backbone, batch: Batch, states: Tensor, backend: Backend | None) -> Tensor:
    """Returns the log-probability of each sample's targets together, with a gradient.

    It is in float64, since a preference is a small difference between sums of hundreds.
    """
    found = model.log_probabilities(_predictors(batch, states), Targets(batch.targets.ids, backend, summed=False))
    return found.new_zeros(len(batch.targets), dtype=torch.float64).index_add(0, batch.targets.rows, found.double())


def _predictors(batch: Batch, states: Tensor) -> Tensor:
    return states.index_select(0, batch.passes[-1].predictors)


def summed_nll(model: Backbone, micro: MicroBatch, states: Tensor, backend: Backend | None) -> Tensor:
    """Returns the summed negative log-likelihood of the targets, and adds to the metric sums "nll" and "targets"."""
    targets = Targets(micro.batch.targets.ids, backend, summed=True)
    nll = -model.log_probabilities(_predictors(micro.batch, states), targets)
    micro.metric_sums.add("nll", nll)
    micro.metric_sums.add("targets", len(micro.batch.targets.ids))
    return nll


def by_sample(batch: Batch, values: Tensor) -> list[list[float]]:
    """Splits a value for each target token into a list for each sample."""
    return [part.tolist() for part in values.split(batch.targets.offsets.diff().tolist())]
