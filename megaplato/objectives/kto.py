"""Kahneman-Tversky optimisation (Ethayarajh et al., 2024), which needs no pairs: each reply is good or bad by itself.

A reply's log-ratio is its log-probability minus the reference's, which is the starting model's. The loss is a mean:

    a good reply   1 - sigmoid(beta x (its log-ratio - the baseline))
    a bad one      1 - sigmoid(beta x (the baseline - its log-ratio)), times bad_weight

The baseline estimates the KL divergence from the reference. It is the mean log-ratio of mismatched replies, but at
least 0, and has no gradient. The mean is over the whole step, so that it does not depend on the parallel layout.
"""

import numpy as np
from torch import Tensor

from megaplato.data.batch import Batch
from megaplato.data.comparisons.cutting import BAD, GOOD
from megaplato.data.comparisons.index import LabelIndex
from megaplato.data.comparisons.mixture import ExcerptReply
from megaplato.data.loader import Batcher
from megaplato.data.sample_set import SampleSet
from megaplato.data.trees import Indices
from megaplato.model.backbone import Backbone
from megaplato.objectives.generation import Generation
from megaplato.objectives.metric_sums import Sums
from megaplato.objectives.objective import MicroBatch, PassOutput, perplexity
from megaplato.objectives.prediction import reply_log_probabilities
from megaplato.objectives.preference import (
    mixture_of,
    other_reply_length,
    referenced_batch,
    with_other_reply,
)

_SIDES = {"good": GOOD, "bad": BAD}


class _Mismatches:
    """Builds each excerpt's first context with a random reply. That never changes, as its reference score is stored."""

    preview = None

    def _replies(self, chosen: SampleSet) -> list[ExcerptReply]:
        return mixture_of(chosen).random_replies(chosen.split, chosen.keys, positions=chosen.keys, seed=0)

    def token_counts(self, chosen: SampleSet) -> Indices:
        prompts = [int(mixture_of(chosen).reply_records(key)["prompt"][0]) for key in chosen.keys.tolist()]
        others = zip(self._replies(chosen), prompts, strict=True)
        return np.array([prompt - 1 + other_reply_length(chosen, reply, prompt) for reply, prompt in others], np.int64)

    def batch(self, chosen: SampleSet) -> Batch:
        mixture, keys = mixture_of(chosen), chosen.keys.tolist()
        contexts = (mixture.samples_in(key, chosen.sample_layout)[0] for key in keys)
        samples = [with_other_reply(chosen, *each) for each in zip(contexts, self._replies(chosen), strict=True)]
        return referenced_batch(chosen, samples, np.array([mixture.places(key)[-1] for key in keys], np.int64))


class Kto(Generation):
    comparisons = LabelIndex
    needs_reference = True
    needs_starting_model = True

    @property
    def preview(self) -> Batcher:
        return _Mismatches()

    def batch(self, chosen: SampleSet) -> Batch:
        found = mixture_of(chosen).comparisons(chosen.keys)
        return referenced_batch(chosen, found.samples, found.places, labels=found.labels)

    def finish(self, model: Backbone, micro: MicroBatch, number: int, states: Tensor) -> PassOutput:
        scores = reply_log_probabilities(model, micro.batch, states, self.backends.bow)
        if micro.previewed is None:  # these are the mismatches, which only set the baseline
            micro.metric_sums.add("mismatched_log_ratio", (scores - micro.batch.extras["reference"]).sum())
            micro.metric_sums.add("mismatched", len(scores))
            return PassOutput(loss=states.new_zeros(()).float())
        baseline = max(0.0, micro.previewed["mismatched_log_ratio"] / micro.previewed["mismatched"])
        return PassOutput(loss=(self._summed_loss(micro, scores, baseline) * micro.per_sample).float())

    def _summed_loss(self, micro: MicroBatch, scores: Tensor, baseline: float) -> Tensor:
        """Returns the loss summed over the replies, whose log-probabilities are `scores`, and adds metric sums."""
        batch, metric_sums, settings = micro.batch, micro.metric_sums, self.spec.objective
        log_ratios = scores - batch.extras["reference"]
        labels, lengths = batch.extras["labels"], batch.targets.offsets.diff()
        margins = labels * settings.beta * (log_ratios - baseline)
        loss = ((1 - margins.sigmoid()) * ((labels == GOOD) + settings.bad_weight * (labels == BAD).double())).sum()

        metric_sums.add("preference", loss)
        metric_sums.add("baseline", log_ratios.new_full((), baseline * len(labels)))
        for side, label in _SIDES.items():
            is_own = labels == label
            metric_sums.add(side, is_own.sum())
            metric_sums.add(f"{side}_right", (is_own * (margins.sign() + 1) / 2).sum())
            metric_sums.add(f"{side}_reward", settings.beta * (is_own * log_ratios).sum())
        metric_sums.add("nll", -(scores * (labels == GOOD)).sum())
        metric_sums.add("targets", (lengths * (labels == GOOD)).sum())
        return loss

    @property
    def sums(self) -> list[str]:
        by_side = [side + ending for side in _SIDES for ending in ("", "_right", "_reward")]
        return ["mismatched_log_ratio", "mismatched", "preference", "baseline", *by_side, "nll", "targets"]

    def metrics(self, sums: Sums) -> dict[str, float]:
        """The accuracy is the share of replies on the right side of the baseline, with both labels weighted equally."""
        count, sides = sums["good"] + sums["bad"], [side for side in _SIDES if sums[side]]
        found = {
            "loss": sums["preference"] / count,
            "preference_loss": sums["preference"] / count,
            "accuracy": sum(sums[f"{side}_right"] / sums[side] for side in sides) / len(sides),
            "kl": sums["baseline"] / count,
        }
        if sums["good"]:
            found["perplexity"] = perplexity(sums["nll"] / sums["targets"])
            found["chosen_reward"] = sums["good_reward"] / sums["good"]
        if sums["good"] and sums["bad"]:
            found["margin"] = found["chosen_reward"] - sums["bad_reward"] / sums["bad"]
        return found
