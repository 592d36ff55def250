"""PLATO-2 stage 2.2, the evaluator: it tells true replies from negatives, and fills in masked tokens, as BERT does.

A batch is the true (context, reply) pairs and then as many negatives, under full attention. Each pair's first token is
its summary.
"""

from collections.abc import Sequence

import numpy as np
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from megaplato.data.batch import Batch, Pass, long_tensor
from megaplato.data.sample import Sample
from megaplato.data.sample_set import SampleSet
from megaplato.data.trees import Indices
from megaplato.model.backbone import Backbone
from megaplato.objectives.metric_sums import Sums
from megaplato.objectives.objective import MicroBatch, Objective, PassOutput, Scores
from megaplato.objectives.prediction import summed_nll
from megaplato.parallel.layers import Linear
from megaplato.text.tokenizers import Tokenizer
from megaplato_kernels.bow.bags import Bags

Corruption = dict[int, int]  # for each place whose token is to be predicted, the token that is shown there


class CoherenceHead(nn.Module):
    """Maps summaries, [pairs, hidden], to two logits each: for a negative, and for a true pair."""

    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.pooler = Linear(hidden, hidden)
        self.classes = Linear(hidden, 2)

    def forward(self, x: Tensor) -> Tensor:
        return self.classes(self.pooler(x).tanh())


def coherence_batch(pairs: Sequence[Sample], labels: Sequence[int], corruptions: Sequence[Corruption]) -> Batch:
    """Returns the batch of these pairs with their masked tokens. A label is 1 for a true pair, and 0 for a negative."""
    shown, targets = [], []
    for pair, corruption in zip(pairs, corruptions, strict=True):
        shown.append(pair._replace(tokens=[corruption.get(at, token) for at, token in enumerate(pair.tokens)]))
        targets.append([pair.tokens[at] for at in corruption])
    inputs = Pass.of(shown, [[0, *corruption] for corruption in corruptions], full=True, summarised=True)
    return Batch((inputs,), Bags.of(targets), {"labels": long_tensor(labels)})


class Coherence(Objective):
    pairs_per_sample = 2
    needs_starting_model = True
    ranks_replies = True

    def add_layers(self, model: Backbone) -> None:
        if model.has_heads:
            model.coherence = CoherenceHead(self.spec.hidden)

    def token_counts(self, chosen: SampleSet) -> Indices:
        return (chosen.lengths + 1) + (chosen.negative_lengths() + 1)  # the last token is an input too

    def batch(self, chosen: SampleSet) -> Batch:
        pairs = chosen.samples() + chosen.negatives()
        generators = chosen.random_generators() * 2  # a negative goes on with its true pair's generator
        corruptions = [
            self._corruption(pair, generator, chosen.corpus.tokenizer)
            for pair, generator in zip(pairs, generators, strict=True)
        ]
        return coherence_batch(pairs, [1] * len(chosen) + [0] * len(chosen), corruptions)

    def _corruption(self, pair: Sample, generator: np.random.Generator, tokenizer: Tokenizer) -> Corruption:
        """Chooses 15% of the tokens, but no delimiter. Of those, 80% become [MASK], 10% any token, and 10% stay."""
        tokens = np.array(pair.tokens)
        opening, closing = self.spec.style.delimiters(tokenizer)
        places = np.flatnonzero((generator.random(len(tokens)) < 0.15) & (tokens != opening) & (tokens != closing))
        fate = generator.random(len(places))
        any_token = generator.integers(3, tokenizer.size, len(places))
        shown = np.where(fate < 0.8, tokenizer.mask, np.where(fate < 0.9, any_token, tokens[places]))
        return dict(zip(places.tolist(), shown.tolist(), strict=True))

    def class_logits(self, model: Backbone, batch: Batch, states: Tensor) -> Tensor:
        return model.coherence(states.index_select(0, batch.passes[0].summaries)).float()

    def finish(self, model: Backbone, micro: MicroBatch, number: int, states: Tensor) -> PassOutput:
        logits = self.class_logits(model, micro.batch, states)
        labels = micro.batch.extras["labels"]
        coherence = cross_entropy(logits, labels, reduction="sum")
        micro.metric_sums.add("coherence", coherence)
        micro.metric_sums.add("correct", (logits.argmax(1) == labels).sum())
        micro.metric_sums.add("pairs", len(labels))
        nll = summed_nll(model, micro, states, self.backends.bow)
        return PassOutput(loss=coherence * micro.per_sample + nll * micro.per_target)

    @property
    def sums(self) -> list[str]:
        return ["nll", "targets", "coherence", "correct", "pairs"]

    def metrics(self, sums: Sums) -> dict[str, float]:
        coherence = sums["coherence"] / sums["pairs"]
        mlm = sums["nll"] / max(1, sums["targets"])
        accuracy = sums["correct"] / sums["pairs"]
        return {"loss": coherence + mlm, "coherence_loss": coherence, "mlm_loss": mlm, "coherence_accuracy": accuracy}

    def score(self, model: Backbone, samples: Sequence[Sample], mask: int) -> list[Scores]:
        batch = coherence_batch(samples, [1] * len(samples), [{}] * len(samples)).to(model.device)
        logits = self.class_logits(model, batch, self.states(model, batch))
        return [{"coherence": value} for value in logits.softmax(1)[:, 1].tolist()]
