"""The first PLATO: latent.py's two passes, and response selection in the same model.

Recognition also reads a negative for each sample, and [M]'s hidden state tells the two apart. The loss is NLL + BOW +
selection, each a mean over samples. The heads are single matrices, and none is tied to an embedding.
"""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from megaplato.data.batch import Batch
from megaplato.data.sample import Sample
from megaplato.data.sample_set import SampleSet
from megaplato.data.trees import Indices
from megaplato.model.backbone import Backbone
from megaplato.objectives.latent import GENERATION, Latent, latent_batch
from megaplato.objectives.metric_sums import Sums
from megaplato.objectives.objective import MicroBatch, PassOutput, Scores
from megaplato.parallel.layers import Codebook, Embedding, Linear, VocabParallelEmbedding


class Plato(Latent):
    pairs_per_sample = 2
    needs_starting_model = False
    ranks_replies = True
    decoding: ClassVar[Mapping[str, Any]] = {
        "strategy": "beam",
        "beams": 5,
        "max_tokens": 30,
        "length_penalty": 0.0,
        "repetition_penalty": False,
    }
    keeps_best_beam_only = True

    def add_layers(self, model: Backbone) -> None:
        hidden = self.spec.hidden
        if model.has_inputs:
            model.latents = Codebook(self.latents, hidden)
            model.mask = Embedding(1, hidden)
        if model.has_heads:
            model.acts = Codebook(self.latents, hidden)
            model.bow_table = VocabParallelEmbedding(self.spec.vocab_size, hidden, model.tp)
            model.selection = Linear(hidden, 1)

    def mask_vectors(self, model: Backbone, mask_ids: Tensor) -> Tensor:
        return model.mask(torch.zeros_like(mask_ids))

    def posterior_logits(self, model: Backbone, states: Tensor) -> Tensor:
        return model.acts(states, score=True).float()

    def bow_logits(self, model: Backbone, states: Tensor) -> Tensor:
        return model.bow_table(states)

    def selection_logits(self, model: Backbone, states: Tensor) -> Tensor:
        return model.selection(states)[:, 0].float()

    def token_counts(self, chosen: SampleSet) -> Indices:
        return (chosen.lengths + 2) + (
            chosen.negative_lengths() + 2
        )  # recognition reads the last token, and has a slot

    def batch(self, chosen: SampleSet) -> Batch:
        samples = chosen.samples()
        uniform = self.noise(chosen) if chosen.split == "train" else None  # validation takes the likeliest z
        return latent_batch(samples, samples + chosen.negatives(), uniform, chosen.corpus.tokenizer.mask)

    def finish(self, model: Backbone, micro: MicroBatch, number: int, states: Tensor) -> PassOutput:
        if number == GENERATION:
            return PassOutput(loss=self.generation_losses(model, micro, states) * micro.per_sample)
        logits = self.selection_logits(model, states)
        labels = micro.batch.extras["labels"]
        selection = binary_cross_entropy_with_logits(logits, labels.float(), reduction="sum")
        micro.metric_sums.add("selection", selection)
        micro.metric_sums.add("correct", ((logits > 0) == labels).sum())
        return PassOutput(carried=self.recognise(model, micro, states), loss=selection * micro.per_sample)

    @property
    def sums(self) -> list[str]:
        return [*super().sums, "selection", "correct"]

    def metrics(self, sums: Sums) -> dict[str, float]:
        samples = sums["samples"]
        return super().metrics(sums) | {
            "loss": (sums["nll"] + sums["bow"] + sums["selection"]) / samples,
            "selection_loss": sums["selection"] / samples,
            "selection_accuracy": sums["correct"] / (2 * samples),
        }

    def watched_loss(self, sums: Sums) -> float:
        """Returns the loss per token, since the loss per sample varies with the length of the replies."""
        return (sums["nll"] + sums["bow"] + sums["selection"]) / sums["targets"]

    def score(self, model: Backbone, samples: Sequence[Sample], mask: int) -> list[Scores]:
        batch = latent_batch(samples, samples, None, mask).to(model.device)
        recognised = self.states(model, batch)
        scored = self.scores_under_likeliest_z(model, batch, recognised)
        coherences = self.selection_logits(model, recognised).sigmoid().tolist()
        return [scores | {"coherence": coherence} for scores, coherence in zip(scored, coherences, strict=True)]

    def coherences(self, model: Backbone, samples: Sequence[Sample], mask: int) -> list[float]:
        """Runs only the recognition pass, which is all that the selection head needs."""
        batch = latent_batch([], samples, None, mask).to(model.device)
        return self.selection_logits(model, self.states(model, batch)).sigmoid().tolist()
