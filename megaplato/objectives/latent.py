"""PLATO-2 stage 2.1. A context has many good replies, so a discrete latent z, of K values, says which kind to write.

A batch goes through the layers twice, and each sample has a slot in both passes:

    recognition   context [M] reply, with full attention   ->  a posterior over z, [samples, K], from [M]'s output
    generation    context  z  reply, with a causal reply   ->  the reply's NLL; and its bag of words, from z's output

Between them z is drawn by Gumbel-softmax, so that gradients reach the first pass. The loss is NLL + BOW, each a mean
over tokens. The bag-of-words loss makes z carry information that the reply's own tokens would otherwise give away.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from megaplato.data.batch import Batch, Pass, long_tensor
from megaplato.data.sample import Sample
from megaplato.data.sample_set import SampleSet
from megaplato.model.backbone import Backbone, InjectedEmbeddings
from megaplato.model.language_head import LanguageHead
from megaplato.objectives.metric_sums import Sums
from megaplato.objectives.objective import MicroBatch, Objective, PassOutput, Scores, perplexity
from megaplato.objectives.prediction import (
    by_sample,
    response_targets,
    summed_nll,
    target_log_probabilities,
    writing_pass,
)
from megaplato.parallel.layers import Codebook, Layer, Linear

RECOGNITION, GENERATION = range(2)  # the passes

_TEMPERATURE = 0.67
_IN_USE = 0.1  # a value of z is in use if it is the likeliest for this much of an even share of the samples


class PosteriorHead(Layer):
    """Maps [M]'s hidden states, [samples, hidden], to logits over z. Its output weights are tied to z's embedding."""

    def __init__(self, hidden: int, latents: int) -> None:
        super().__init__()
        self.transform = Linear(hidden, hidden)
        self.bias = self.parameter("bias", (latents,))

    def forward(self, x: Tensor, latents: Codebook) -> Tensor:
        return latents(self.transform(x).tanh(), self.bias, score=True)


def latent_batch(samples: Sequence[Sample], pairs: Sequence[Sample], uniform: np.ndarray | None, mask: int) -> Batch:
    """Returns the batch whose generation pass predicts `samples`, and whose recognition pass reads `pairs`.

    `pairs` is the samples as recognition should see them, and then any negatives. `uniform` is Gumbel-softmax's noise,
    [samples, K]. With none, z is the posterior's likeliest value.
    """
    slotted = [pair.with_slot(mask) for pair in pairs]
    recognition = Pass.of(slotted, [[pair.prefix - 1] for pair in slotted], full=True, summarised=True)
    extras = {"labels": long_tensor([number < len(samples) for number in range(len(pairs))])}
    if uniform is not None:
        extras["uniform"] = torch.from_numpy(uniform)
    return Batch((recognition, writing_pass(samples, slot=mask)), response_targets(samples), extras)


def choose_z(logits: Tensor, uniform: Tensor | None) -> Tensor:
    """Returns weights over the values of z: soft ones by Gumbel-softmax or, with no noise, one-hot on the likeliest."""
    if uniform is None:
        return torch.zeros_like(logits).scatter_(1, logits.argmax(1, keepdim=True), 1.0)
    gumbel = -(1e-10 - (uniform + 1e-10).log()).log()
    return ((logits + gumbel) / _TEMPERATURE).softmax(1)


class Latent(Objective):
    passes = 2
    slots_per_pair = 1
    needs_starting_model = True
    writes_replies = True

    @property
    def latents(self) -> int:
        return self.spec.objective.latents

    def add_layers(self, model: Backbone) -> None:
        if model.has_inputs or model.has_heads:
            model.latents = Codebook(self.latents, self.spec.hidden)
            model.tied.append("latents.weight")
        if model.has_heads:
            model.posterior = PosteriorHead(self.spec.hidden, self.latents)
            model.bow = LanguageHead(self.spec, model.tp)
            model.decays["posterior.bias"] = True  # Knover tells a bias by its name, and misses this one

    def mask_vectors(self, model: Backbone, mask_ids: Tensor) -> Tensor:
        return model.tokens(mask_ids)

    def posterior_logits(self, model: Backbone, states: Tensor) -> Tensor:
        return model.posterior(states, model.latents).float()

    def bow_logits(self, model: Backbone, states: Tensor) -> Tensor:
        return model.bow(states, model.output_embedding)

    def batch(self, chosen: SampleSet) -> Batch:
        samples = chosen.samples()
        pairs = [sample.without_last() for sample in samples]  # as in Knover, recognition does not see the last token
        return latent_batch(samples, pairs, self.noise(chosen), chosen.corpus.tokenizer.mask)

    def noise(self, chosen: SampleSet) -> np.ndarray:
        rows = [generator.random(self.latents, np.float32) for generator in chosen.random_generators()]
        return np.array(rows, np.float32).reshape(len(chosen), self.latents)

    def slots(self, model: Backbone, inputs: Pass, number: int, carried: Tensor | None) -> InjectedEmbeddings:
        rows = inputs.output_tokens[inputs.summaries]
        if number == RECOGNITION:
            return InjectedEmbeddings(rows, self.mask_vectors(model, inputs.ids[0, rows]))
        return InjectedEmbeddings(rows, model.latents(carried))

    def finish(self, model: Backbone, micro: MicroBatch, number: int, states: Tensor) -> PassOutput:
        if number == RECOGNITION:
            return PassOutput(carried=self.recognise(model, micro, states))
        return PassOutput(loss=self.generation_losses(model, micro, states) * micro.per_target)

    def recognise(self, model: Backbone, micro: MicroBatch, states: Tensor) -> Tensor:
        """Returns the weights over z of each true sample, [samples, K]."""
        extras = micro.batch.extras
        logits = self.posterior_logits(model, states[: len(micro.batch.targets)])
        micro.metric_sums.add("entropy", torch.special.entr(logits.detach().softmax(1)).sum())
        micro.metric_sums.add("samples", len(logits))
        micro.metric_sums.add("z0", choose_z(logits, None).sum(0))  # K counts, for z0 and the sums after it
        z = extras["z"] if "z" in extras else choose_z(logits, extras.get("uniform"))
        return z.to(states.dtype)

    def generation_losses(self, model: Backbone, micro: MicroBatch, states: Tensor) -> Tensor:
        """Returns NLL + BOW, summed over the batch."""
        logits = self.bow_logits(model, states.index_select(0, micro.batch.passes[GENERATION].summaries))
        bow = -model.output_embedding.bag_log_probabilities(logits, micro.batch.targets, self.backends.bow).sum()
        micro.metric_sums.add("bow", bow)
        return summed_nll(model, micro, states, self.backends.bow) + bow

    @property
    def sums(self) -> list[str]:
        """z0, z1 and so on count how often each value is the likeliest."""
        return ["nll", "targets", "bow", "entropy", "samples", *(f"z{z}" for z in range(self.latents))]

    def metrics(self, sums: Sums) -> dict[str, float]:
        nll = sums["nll"] / sums["targets"]
        bow = sums["bow"] / sums["targets"]
        return {
            "loss": nll + bow,
            "nll_loss": nll,
            "bow_loss": bow,
            "posterior_perplexity": perplexity(nll),  # optimistic: z has read the reply
            "posterior_entropy": sums["entropy"] / sums["samples"],
            "latents_in_use": self._latents_in_use(sums),
        }

    def _latents_in_use(self, sums: Sums) -> int:
        counts = [sums[f"z{z}"] for z in range(self.latents)]
        return sum(count >= _IN_USE * sum(counts) / self.latents for count in counts)

    def warning(self, metrics: Mapping[str, float]) -> str | None:
        """Returns a warning if z has collapsed, either to a flat posterior or to one value.

        A nearly flat posterior also has one likeliest value, by a hair, so the entropy tells them apart. Between the
        two, no advice on the learning rate would be sound.
        """
        flatness = metrics["posterior_entropy"] / math.log(self.latents)
        uses_one_value = metrics["latents_in_use"] <= 1
        if flatness > 0.98 or (uses_one_value and flatness > 0.9):
            symptom = (
                f"the model finds all {self.latents} values of z about equally likely, whatever the reply. Every run "
                "starts so; if it lasts, train for longer or raise train.lr"
            )
        elif uses_one_value and flatness > 0.5:
            symptom = "the model leans to the same z for nearly every reply, but is not yet sure of it"
        elif uses_one_value:
            symptom = "the model gives nearly every reply the same z. Lower train.lr, or start from a better model"
        else:
            return None
        return f"The latent has collapsed, so replies will not vary with z: {symptom}."

    def head_tokens(self, batch: Batch) -> int:
        return len(batch.targets.ids) + len(batch.targets)  # and each sample's bag of words

    def score(self, model: Backbone, samples: Sequence[Sample], mask: int) -> list[Scores]:
        batch = latent_batch(samples, [sample.without_last() for sample in samples], None, mask).to(model.device)
        return self.scores_under_likeliest_z(model, batch, self.states(model, batch))

    def scores_under_likeliest_z(self, model: Backbone, batch: Batch, recognised: Tensor) -> list[Scores]:
        logits = self.posterior_logits(model, recognised)
        found = target_log_probabilities(model, batch, self.states(model, batch, GENERATION, choose_z(logits, None)))
        rows = zip(by_sample(batch, found), logits.softmax(1).tolist(), strict=True)
        return [{"token_logprobs": values, "posterior": posterior} for values, posterior in rows]

    def likelihood_sums(self, model: Backbone, samples: Sequence[Sample], mask: int) -> Sums:
        scored = self.score(model, samples, mask)
        found = [value for scores in scored for value in scores["token_logprobs"]]
        likeliest = Counter(int(np.argmax(scores["posterior"])) for scores in scored)
        return {
            "targets": len(found),
            "nll": -sum(self.reply_log_probabilities(model, samples, mask)),
            "posterior_nll": -sum(found),
            **{f"z{z}": likeliest[z] for z in range(self.latents)},
        }

    def reply_log_probabilities(self, model: Backbone, samples: Sequence[Sample], mask: int) -> list[float]:
        """Returns the log-probability of each whole reply, marginalised over a uniform prior on z."""
        batch = latent_batch(samples, [], None, mask).to(model.device)
        given_each_z = []
        for z in torch.eye(self.latents, dtype=model.latents.weight.dtype, device=model.device):
            states = self.states(model, batch, GENERATION, z.expand(len(samples), -1))
            replies = by_sample(batch, target_log_probabilities(model, batch, states))
            given_each_z.append([math.fsum(reply) for reply in replies])
        return (torch.tensor(given_each_z, dtype=torch.float64).logsumexp(0) - math.log(self.latents)).tolist()

    def likelihood_metrics(self, sums: Sums) -> dict[str, float]:
        return super().likelihood_metrics(sums) | {
            "posterior_perplexity": perplexity(sums["posterior_nll"] / sums["targets"]),
            "latents_in_use": self._latents_in_use(sums),
        }

    def writing_batch(self, samples: Sequence[Sample], z: Sequence[int | None], mask: int) -> Batch:
        batch = latent_batch(samples, [sample.without_last() for sample in samples], None, mask)
        return replace(batch, extras={**batch.extras, "z": torch.eye(self.latents)[long_tensor(z)]})

    def latent_vectors(self, model: Backbone, z: Sequence[int | None]) -> Tensor:
        return model.latents.weight[long_tensor(z).to(model.device)]
