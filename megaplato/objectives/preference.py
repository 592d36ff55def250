"""What the objectives that learn from preferences have in common. Their samples are data/comparisons/'s excerpts."""

from collections.abc import Sequence

import torch
from torch import Tensor

from megaplato.data.batch import Batch, long_tensor
from megaplato.data.comparisons.merging import merged_pass
from megaplato.data.comparisons.mixture import ComparisonMixture, ExcerptReply
from megaplato.data.sample import Sample
from megaplato.data.sample_set import SampleSet
from megaplato.data.trees import Indices
from megaplato.objectives.metric_sums import MetricSums, Sums
from megaplato.objectives.objective import perplexity
from megaplato.objectives.prediction import response_targets

PAIR_SUMS = ["pairs", "right", "margin", "preferred_length", "nll", "targets"]


def mixture_of(chosen: SampleSet) -> ComparisonMixture:
    assert isinstance(chosen.corpus, ComparisonMixture)
    return chosen.corpus


def referenced_batch(chosen: SampleSet, samples: Sequence[Sample], places: Indices, **extras: Indices) -> Batch:
    """Returns a batch that predicts each sample's reply, with the reference's scores at these `places`."""
    inputs = merged_pass(samples, [len(sample.targets) for sample in samples])
    known = {"places": long_tensor(places), "reference": torch.tensor(mixture_of(chosen).reference[places])}
    return Batch(
        (inputs,), response_targets(samples), known | {name: long_tensor(each) for name, each in extras.items()}
    )


def other_reply_length(chosen: SampleSet, other: ExcerptReply, prompt: int) -> int:
    """Returns how many tokens `with_other_reply` puts after a prompt of `prompt` tokens, without reading any.

    The whole is never longer than the longest excerpt, for which micro-batches are sized.
    """
    mixture = mixture_of(chosen)
    record = mixture.reply_records(other.key)[other.place]
    return min(
        int(record["length"] - record["prompt"]), min(chosen.sample_layout.longest, mixture.longest + 1) - prompt
    )


def with_other_reply(chosen: SampleSet, sample: Sample, other: ExcerptReply) -> Sample:
    """Returns the sample's context with another reply, which is cut if it does not fit there."""
    targets = chosen.corpus.samples_in(other.key, chosen.sample_layout)[other.place].targets
    *token_ids, last = targets[: other_reply_length(chosen, other, sample.prefix + 1)]
    return sample.with_reply(token_ids, last)


def add_pair_sums(metric_sums: MetricSums, margins: Tensor, lengths: Tensor) -> None:
    """Adds the pairs' accuracy, margin and preferred length to the metric sums. A tie counts as half right.

    `lengths` is [pairs, 2]: the tokens of the chosen reply and of the rejected one.
    """
    right = (margins.detach().sign() + 1) / 2
    metric_sums.add("pairs", len(margins))
    metric_sums.add("right", right.sum())
    metric_sums.add("margin", margins.sum())
    metric_sums.add("preferred_length", (right * lengths[:, 0] + (1 - right) * lengths[:, 1]).sum())


def pair_metrics(sums: Sums) -> dict[str, float]:
    """Returns the metrics of pairs.

    The perplexity is the chosen replies'. The length is that of the reply which the model prefers in each pair.
    """
    return {
        "accuracy": sums["right"] / sums["pairs"],
        "margin": sums["margin"] / sums["pairs"],
        "perplexity": perplexity(sums["nll"] / sums["targets"]),
        "preferred_length": sums["preferred_length"] / sums["pairs"],
    }
