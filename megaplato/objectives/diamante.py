"""Diamante (Lu et al., 2022): one model both writes replies and judges them, with no reference.

A linear layer turns the final hidden state of a reply's closing token into its score. Each pair becomes a triple, in
which the chosen reply beats the rejected one, and both beat a random reply to another message, new in each epoch.

    loss = the mean NLL of the chosen replies' tokens
           + the mean over the triples' three pairs of -log sigmoid(the better score - the worse)

To reply, it draws several candidates and keeps the one with the best score.
"""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
from torch import Tensor
from torch.nn.functional import logsigmoid

from megaplato.data.batch import Batch, long_tensor
from megaplato.data.comparisons.index import FamilyIndex
from megaplato.data.comparisons.merging import merged_pass
from megaplato.data.comparisons.mixture import ExcerptReply
from megaplato.data.sample import Sample
from megaplato.data.sample_set import SampleSet
from megaplato.data.trees import Indices
from megaplato.model.backbone import Backbone
from megaplato.objectives.generation import Generation
from megaplato.objectives.metric_sums import Sums
from megaplato.objectives.objective import MicroBatch, PassOutput, Scores
from megaplato.objectives.prediction import reply_log_probabilities
from megaplato.objectives.preference import (
    PAIR_SUMS,
    add_pair_sums,
    mixture_of,
    other_reply_length,
    pair_metrics,
    with_other_reply,
)
from megaplato.parallel.layers import Linear
from megaplato_kernels.bow.bags import Bags


def diamante_batch(samples: Sequence[Sample], triples: Indices) -> Batch:
    """Returns a batch that scores all samples, and predicts the tokens of the best in each triple.

    `triples` is [triples, 3]: indices into `samples`, from the best to the worst.
    """
    best = set(triples[:, 0].tolist())
    targets = [sample.targets if at in best else [] for at, sample in enumerate(samples)]
    whole = [sample.with_reply(sample.targets) for sample in samples]  # so that the closing token is an input too
    inputs = merged_pass(whole, [*map(len, targets)], summarised=True)
    lengths = long_tensor([len(sample.targets) for sample in samples])
    return Batch((inputs,), Bags.of(targets), {"triples": long_tensor(triples), "lengths": lengths})


class Diamante(Generation):
    comparisons = FamilyIndex
    pairs_per_sample = 2  # a random reply may be as long as a whole excerpt
    needs_starting_model = True
    takes_wrapped = False
    ranks_replies = True
    decoding: ClassVar[Mapping[str, Any]] = {"samples": 20, "top_k": 10}

    def add_layers(self, model: Backbone) -> None:
        if model.has_heads:
            model.preference = Linear(self.spec.hidden, 1)

    def _random(self, chosen: SampleSet) -> list[tuple[int, ExcerptReply]]:
        """Returns, for each excerpt, the place of its first chosen reply, and a random one to put in that context."""
        mixture, keys = mixture_of(chosen), chosen.keys.tolist()
        places = [int(np.flatnonzero(mixture.reply_records(key)["beats"])[0]) for key in keys]
        others = mixture.random_replies(chosen.split, chosen.keys, chosen.positions, chosen.seed)
        return [*zip(places, others, strict=True)]

    def token_counts(self, chosen: SampleSet) -> Indices:
        added = []
        for key, (place, reply) in zip(chosen.keys.tolist(), self._random(chosen), strict=True):
            prompts = mixture_of(chosen).reply_records(key)["prompt"]
            added.append(len(prompts) + other_reply_length(chosen, reply, int(prompts[place])))
        return chosen.lengths + np.array(added, np.int64)

    def batch(self, chosen: SampleSet) -> Batch:
        found = mixture_of(chosen).comparisons(chosen.keys)
        starts = found.excerpts.searchsorted(range(len(chosen))).tolist()
        randoms = [
            with_other_reply(chosen, found.samples[start + place], reply)
            for start, (place, reply) in zip(starts, self._random(chosen), strict=True)
        ]
        worst = len(found.samples) + found.excerpts[found.pairs[:, 0]]
        return diamante_batch(found.samples + randoms, np.column_stack([found.pairs, worst]))

    def counts(self, batch: Batch) -> tuple[int, int]:
        best = batch.extras["triples"][:, 0]
        return int(batch.extras["lengths"][best].sum()), len(best)

    def _scores(self, model: Backbone, batch: Batch, states: Tensor) -> Tensor:
        return model.preference(states.index_select(0, batch.passes[0].summaries))[:, 0].float()

    def finish(self, model: Backbone, micro: MicroBatch, number: int, states: Tensor) -> PassOutput:
        batch, metric_sums = micro.batch, micro.metric_sums
        triples, lengths = batch.extras["triples"], batch.extras["lengths"]
        scores = self._scores(model, batch, states)
        chosen, rejected, random = (scores.index_select(0, side) for side in triples.T)
        preference = -(logsigmoid(chosen - rejected) + logsigmoid(chosen - random) + logsigmoid(rejected - random))
        nll = -reply_log_probabilities(model, batch, states, self.backends.bow).index_select(0, triples[:, 0]).sum()

        add_pair_sums(metric_sums, chosen - rejected, lengths[triples[:, :2]])
        metric_sums.add("preference", preference.sum() / 3)
        metric_sums.add("nll", nll)
        metric_sums.add("targets", lengths[triples[:, 0]].sum())
        return PassOutput(loss=preference.sum() / 3 * micro.per_sample + nll.float() * micro.per_target)

    @property
    def sums(self) -> list[str]:
        return [*PAIR_SUMS, "preference"]

    def metrics(self, sums: Sums) -> dict[str, float]:
        preference = sums["preference"] / sums["pairs"]
        return {"loss": preference + sums["nll"] / sums["targets"], "preference_loss": preference, **pair_metrics(sums)}

    def score(self, model: Backbone, samples: Sequence[Sample], mask: int) -> list[Scores]:
        scored = zip(super().score(model, samples, mask), self.coherences(model, samples, mask), strict=True)
        return [scores | {"coherence": coherence} for scores, coherence in scored]

    def coherences(self, model: Backbone, samples: Sequence[Sample], mask: int) -> list[float]:
        """Returns the sigmoid of each score. The samples' shared contexts are processed once."""
        batch = diamante_batch(samples, np.empty((0, 3), np.int64)).to(model.device)
        return self._scores(model, batch, self.states(model, batch)).cpu().double().sigmoid().tolist()
