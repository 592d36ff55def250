"""Direct preference optimisation (Rafailov et al., 2023), with the chosen replies' negative log-likelihood.

A reply's reward is beta times its log-probability minus the reference's, which is the starting model's.

    loss = the mean over pairs of -log sigmoid(the chosen reply's reward - the rejected one's)
           + nll_weight x the mean NLL of the chosen replies' tokens

The first term alone can lower the likelihood of both replies. A reply counts once for each pair that it is in.
"""

from torch import Tensor
from torch.nn.functional import logsigmoid

from megaplato.data.batch import Batch
from megaplato.data.comparisons.index import PairIndex
from megaplato.data.sample_set import SampleSet
from megaplato.model.backbone import Backbone
from megaplato.objectives.generation import Generation
from megaplato.objectives.metric_sums import Sums
from megaplato.objectives.objective import MicroBatch, PassOutput
from megaplato.objectives.prediction import reply_log_probabilities
from megaplato.objectives.preference import PAIR_SUMS, add_pair_sums, mixture_of, pair_metrics, referenced_batch


class Dpo(Generation):
    comparisons = PairIndex
    needs_reference = True
    needs_starting_model = True

    def batch(self, chosen: SampleSet) -> Batch:
        found = mixture_of(chosen).comparisons(chosen.keys)
        return referenced_batch(chosen, found.samples, found.places, pairs=found.pairs)

    def counts(self, batch: Batch) -> tuple[int, int]:
        winners = batch.extras["pairs"][:, 0]
        return int(batch.targets.offsets.diff()[winners].sum()), len(winners)

    def finish(self, model: Backbone, micro: MicroBatch, number: int, states: Tensor) -> PassOutput:
        batch, metric_sums, settings = micro.batch, micro.metric_sums, self.spec.objective
        pairs, lengths = batch.extras["pairs"], batch.targets.offsets.diff()
        scores = reply_log_probabilities(model, batch, states, self.backends.bow)
        rewards = settings.beta * (scores - batch.extras["reference"])
        chosen, rejected = (rewards.index_select(0, side) for side in pairs.T)
        preference = -logsigmoid(chosen - rejected).sum()
        nll = -scores.index_select(0, pairs[:, 0]).sum()

        add_pair_sums(metric_sums, chosen - rejected, lengths[pairs])
        metric_sums.add("preference", preference)
        metric_sums.add("chosen_reward", chosen.sum())
        metric_sums.add("nll", nll)
        metric_sums.add("targets", lengths[pairs[:, 0]].sum())
        return PassOutput(loss=(preference * micro.per_sample + settings.nll_weight * nll * micro.per_target).float())

    @property
    def sums(self) -> list[str]:
        return [*PAIR_SUMS, "preference", "chosen_reward"]

    def metrics(self, sums: Sums) -> dict[str, float]:
        preference, reward = sums["preference"] / sums["pairs"], sums["chosen_reward"] / sums["pairs"]
        loss = preference + self.spec.objective.nll_weight * sums["nll"] / sums["targets"]
        return {"loss": loss, "preference_loss": preference, **pair_metrics(sums), "chosen_reward": reward}
