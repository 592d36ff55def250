"""The latent models. Lap 0 reads a reply and draws its latent act z; lap 1 writes the reply from z."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from megaplato.data.batch import Batch, Pass, latent_batch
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

_TEMPERATURE = 0.67
_IN_USE = 0.1  # of an even share of the samples


def choose_z(logits: Tensor, uniform: Tensor | None) -> Tensor:
    """Soft Gumbel-softmax weights or, with no noise, the likeliest value alone."""
    if uniform is None:
        return torch.zeros_like(logits).scatter_(1, logits.argmax(1, keepdim=True), 1.0)
    gumbel = -(1e-10 - (uniform + 1e-10).log()).log()
    return ((logits + gumbel) / _TEMPERATURE).softmax(1)


def latents_in_use(counts: Sequence[float], latents: int) -> int:
    """From how often each value was the likeliest."""
    return sum(count >= _IN_USE * sum(counts) / latents for count in counts)


class Latent(Objective):
    """PLATO-2 stage 2.1: NLL + BOW, each a mean over tokens."""

    @property
    def sums(self) -> list[str]:
        return ["nll", "targets", "bow", "entropy", "samples", *(f"z{z}" for z in range(self.spec.objective.latents))]

    def mask_vectors(self, model: Transformer, mask_ids: Tensor) -> Tensor:
        return model.tokens(mask_ids)

    def posterior_logits(self, model: Transformer, states: Tensor) -> Tensor:
        return model.posterior(states, model.latents).float()

    def bow_logits(self, model: Transformer, states: Tensor) -> Tensor:
        return model.bow(states, model.tokens)

    def slots(self, model: Transformer, part: Pass, lap: int, z: Tensor | None) -> tuple[Tensor, Tensor]:
        rows = part.read_rows[part.summaries]
        return rows, model.latents(z) if lap else self.mask_vectors(model, part.ids[0, rows])

    def finish(self, model: Transformer, micro: MicroBatch, lap: int, states: Tensor) -> Outcome:
        if lap == 0:
            return self._recognise(model, micro, states), None
        return None, self._summed_losses(model, micro, states) * micro.per_target

    def _recognise(self, model: Transformer, micro: MicroBatch, states: Tensor) -> Tensor:
        logits = self.posterior_logits(model, states[: len(micro.batch.targets)])
        micro.tally.add("entropy", torch.special.entr(logits.detach().softmax(1)).sum())
        micro.tally.add("samples", len(logits))
        micro.tally.add("z0", choose_z(logits, None).sum(0))
        return (choose_z(logits, micro.batch.uniform) if micro.batch.z is None else micro.batch.z).to(states.dtype)

    def _summed_losses(self, model: Transformer, micro: MicroBatch, states: Tensor) -> Tensor:
        logits = self.bow_logits(model, states.index_select(0, micro.batch.passes[1].summaries))
        bow = -model.tokens.bag_log_probabilities(logits, micro.batch.targets, self.backends.bow).sum()
        micro.tally.add("bow", bow)
        return tallied_nll(model, micro, states) + bow

    def metrics(self, sums: Sums) -> dict[str, float]:
        nll, bow, latents = sums["nll"] / sums["targets"], sums["bow"] / sums["targets"], self.spec.objective.latents
        return {
            "loss": nll + bow,
            "nll_loss": nll,
            "bow_loss": bow,
            "posterior_perplexity": perplexity(nll),  # optimistic: z has read the reply
            "posterior_entropy": sums["entropy"] / sums["samples"],
            "latents_in_use": latents_in_use([sums[f"z{z}"] for z in range(latents)], latents),
        }

    def score(self, model: Transformer, samples: Sequence[Sample], mask: int) -> list[dict[str, Any]]:
        batch = latent_batch(samples, [sample.without_last() for sample in samples], None, mask).to(model.device)
        return self._scores(model, batch, self.states(model, batch))

    def marginal_log_probabilities(self, model: Transformer, samples: Sequence[Sample], mask: int) -> list[float]:
        """Of each whole reply, when every z is as likely as the others."""
        batch, weight = latent_batch(samples, [], None, mask).to(model.device), model.latents.weight
        sums = []
        for z in torch.eye(len(weight), dtype=weight.dtype, device=weight.device):
            found = target_log_probabilities(model, batch, self.states(model, batch, 1, z.expand(len(samples), -1)))
            sums.append([*map(math.fsum, by_sample(batch, found))])
        return (torch.tensor(sums, dtype=torch.float64).logsumexp(0) - math.log(len(weight))).tolist()

    def _scores(self, model: Transformer, batch: Batch, recognised: Tensor) -> list[dict[str, Any]]:
        logits = self.posterior_logits(model, recognised)
        z = choose_z(logits, None)
        found = target_log_probabilities(model, batch, self.states(model, batch, 1, z))
        rows = zip(by_sample(batch, found), logits.softmax(1).tolist(), strict=True)
        return [{"token_logprobs": values, "posterior": posterior} for values, posterior in rows]


class Plato(Latent):
    """The first PLATO: NLL + BOW + response selection, each a mean over samples. Its heads are single matrices."""

    @property
    def sums(self) -> list[str]:
        return [*super().sums, "selection", "correct"]

    def mask_vectors(self, model: Transformer, mask_ids: Tensor) -> Tensor:
        return model.mask(torch.zeros_like(mask_ids))

    def posterior_logits(self, model: Transformer, states: Tensor) -> Tensor:
        return model.acts(states, score=True).float()

    def bow_logits(self, model: Transformer, states: Tensor) -> Tensor:
        return model.bow_table(states)

    def finish(self, model: Transformer, micro: MicroBatch, lap: int, states: Tensor) -> Outcome:
        if lap == 1:
            return None, self._summed_losses(model, micro, states) * micro.per_sample
        logits, labels = model.selection(states)[:, 0].float(), micro.batch.labels
        assert labels is not None
        selection = F.binary_cross_entropy_with_logits(logits, labels.float(), reduction="sum")
        micro.tally.add("selection", selection)
        micro.tally.add("correct", ((logits > 0) == labels).sum())
        return self._recognise(model, micro, states), selection * micro.per_sample

    def metrics(self, sums: Sums) -> dict[str, float]:
        samples = sums["samples"]
        return super().metrics(sums) | {
            "loss": (sums["nll"] + sums["bow"] + sums["selection"]) / samples,
            "selection_loss": sums["selection"] / samples,
            "selection_accuracy": sums["correct"] / (2 * samples),
        }

    def score(self, model: Transformer, samples: Sequence[Sample], mask: int) -> list[dict[str, Any]]:
        batch = latent_batch(samples, samples, None, mask).to(model.device)
        recognised = self.states(model, batch)
        rows = zip(self._scores(model, batch, recognised), model.selection(recognised).float().sigmoid(), strict=True)
        return [scores | {"coherence": float(coherence)} for scores, coherence in rows]

    def coherences(self, model: Transformer, samples: Sequence[Sample], mask: int) -> list[float]:
        """The first lap is enough."""
        batch = latent_batch([], samples, None, mask).to(model.device)
        return model.selection(self.states(model, batch))[:, 0].float().sigmoid().tolist()


def collapse(metrics: dict[str, float], latents: int) -> str | None:
    """How z fails to tell replies apart, if it does, and what may help."""
    if metrics["posterior_entropy"] > 0.98 * math.log(latents):
        return (
            f"the model finds all {latents} values of z about equally likely, whatever the reply. Every run starts so; "
            "if it lasts, train for longer or raise train.lr"
        )
    if metrics["latents_in_use"] <= 1:
        return "the model gives nearly every reply the same z. Lower train.lr, or start from a better-trained model"
    return None
