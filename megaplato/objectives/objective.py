"""The contract between an objective and the rest of megaplato.

An objective owns all that differs between kinds of model. In a training step it is called in this order:

    token_counts   lengths only             ->  how many tokens each sample needs, to fill the micro-batches
    batch          some samples             ->  a Batch, on the CPU
    slots          a pass's input           ->  the tokens that it embeds itself, on the first pipeline stage
    finish         a pass's hidden states   ->  a loss, and metric sums, on the last pipeline stage
    metrics        the step's sums          ->  the numbers to log

It needs no code for parallelism, as long as it keeps these rules:

- Make weights only from the layers of parallel/layers.py, and use them only by calling those layers. That is when
  ZeRO-3 gathers them.
- Call the same layers for every micro-batch, also for one with no samples, whose hidden states are empty. Then all
  replicas make the same collectives.
- In `slots` and `finish`, use no `.item()` and no `if` on a tensor. Each makes the host wait for the GPU.
- Sum a loss over the micro-batch, and multiply it by `micro.per_target` or `micro.per_sample`. Take no mean.
- Take anything random from `SampleSet.random_generators`, in `batch`.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from megaplato.data.batch import Batch, Pass
from megaplato.data.comparisons.index import ComparisonIndex
from megaplato.data.loader import Batcher
from megaplato.data.sample import Sample
from megaplato.data.sample_set import SampleSet
from megaplato.data.trees import Indices
from megaplato.model.backbone import Backbone, InjectedEmbeddings
from megaplato.model.cost import TRAINING_FLOPS_PER_MULTIPLY_ADD, head_cost, pass_cost
from megaplato.model.dropout import NO_DROPOUT, Dropout
from megaplato.model.mixer import PackedMixer
from megaplato.model.spec import ModelSpec
from megaplato.model.transformer import Transformer
from megaplato.model.weights import Shapes
from megaplato.model.wrapped.network import WrappedTransformer
from megaplato.objectives.metric_sums import MetricSums, Sums
from megaplato.parallel.tensor import UNSPLIT, TensorGroup
from megaplato_kernels.backends import Backend

Scores = dict[str, Any]  # what `megaplato score` prints for one reply


class MicroBatch(NamedTuple):
    """Holds a batch on its device, with the step's dropout, loss weights and metric sums."""

    batch: Batch
    dropout: Dropout
    per_target: Tensor  # turns a sum over this batch into its part of the mean over the whole step's target tokens
    per_sample: Tensor  # the same for a mean over the step's samples, as `Objective.counts` counts them
    metric_sums: MetricSums
    previewed: Sums | None = None  # the whole step's sums from the objective's `preview`. None within that preview
    # If set, it is called with the batch and the last pass's final hidden states, in place of `finish`.
    observe: Callable[[Batch, Tensor], None] | None = None


class PassOutput(NamedTuple):
    """Holds what one pipeline stage's part of a pass returns."""

    carried: Tensor | None = None  # the input of the next pipeline stage, or of the next pass
    loss: Tensor | None = None  # a scalar


class Backends(NamedTuple):
    """Says which kernels run. None is the device's fastest, except that a GPU's pointwise kernels must be asked for."""

    attention: Backend | None = None
    bow: Backend | None = None
    pointwise: Backend | None = None


@dataclass(frozen=True)
class Objective(ABC):
    """Defines a kind of model's heads, batches, loss and metrics. All but the abstract methods have defaults."""

    spec: ModelSpec
    backends: Backends

    # How often a batch goes through the layers. `Batch.passes` has that many inputs.
    passes: ClassVar[int] = 1
    # The sequences that a sample has in the first pass: 2 if it brings a negative. Later passes have 1.
    pairs_per_sample: ClassVar[int] = 1
    # The slots that are added to each sequence. With `pairs_per_sample`, it bounds what `token_counts` may return.
    slots_per_pair: ClassVar[int] = 0
    # Whether `batch` can train on `SampleSet.excerpts`, which a style that trains on trees needs.
    takes_threads: ClassVar[bool] = False
    # Whether it can train a model that transformers builds, as under LoRA.
    takes_wrapped: ClassVar[bool] = True
    # If it learns from preferences, the index whose excerpts are its samples.
    comparisons: ClassVar[type[ComparisonIndex] | None] = None
    # Whether its batches need the starting model's scores. Those of `preference.referenced_batch` have them.
    needs_reference: ClassVar[bool] = False
    # Whether a run that starts from fresh weights deserves a warning.
    needs_starting_model: ClassVar[bool] = False
    # Whether the model can chat. If so, it needs `writing_batch`, and `score` must give "token_logprobs".
    writes_replies: ClassVar[bool] = False
    # Whether the model can rank replies. If so, `score` must give "coherence".
    ranks_replies: ClassVar[bool] = False
    # The fields of inference/options.py's DecodingOptions that have other defaults for this model.
    decoding: ClassVar[Mapping[str, Any]] = {}
    # Whether a beam search gives one candidate for each z, and not all of its beams.
    keeps_best_beam_only: ClassVar[bool] = False

    # The network

    def add_layers(self, model: Backbone) -> None:  # noqa: B027  (most objectives add some, but not all)
        """Sets its own layers as attributes of `model`, whose names they are stored under.

        `model` may be one stage of a pipeline. Add embeddings only if `model.has_inputs`, and heads only if
        `model.has_heads`. A layer that both need goes on both, and its parameters' names into `model.tied`.
        """

    @property
    def latents(self) -> int:
        """How many values z has, or 0 if there is no z. A pass carries [samples, latents] to the next."""
        return 0

    # Training

    @abstractmethod
    def batch(self, chosen: SampleSet) -> Batch:
        """Builds one micro-batch, in the loader's thread. `chosen` may be empty."""

    def token_counts(self, chosen: SampleSet) -> Indices:
        """Returns how many tokens each sample will take in the widest pass of `batch`. It must not read their ids."""
        return chosen.lengths + self.slots_per_pair

    @property
    def preview(self) -> Batcher | None:
        """The builder of extra batches of a step's samples, if the loss needs a sum over the whole step first.

        They go through `finish` before the others, with no gradient, and their metric sums become `micro.previewed`.
        """
        return None

    def counts(self, batch: Batch) -> tuple[int, int]:
        """Returns a batch's part of the counts that `micro.per_target` and `micro.per_sample` divide by."""
        return len(batch.targets.ids), len(batch.targets)

    def slots(self, model: Backbone, inputs: Pass, number: int, carried: Tensor | None) -> InjectedEmbeddings | None:
        """Returns the tokens of pass `number` that it embeds itself, if any. `carried` comes from the pass before."""
        return None

    @abstractmethod
    def finish(self, model: Backbone, micro: MicroBatch, number: int, states: Tensor) -> PassOutput:
        """Applies the heads to the final hidden `states` of pass `number`, and adds to `micro.metric_sums`.

        `states` is [output tokens, hidden]. The last pass returns a loss, and carries nothing. An earlier one carries
        something to the next pass's `slots`, and may have a loss too. The losses of all passes are added. Compute them
        in float32, whatever the dtype of `states`.
        """

    @property
    @abstractmethod
    def sums(self) -> list[str]:
        """The names of the metric sums that `finish` adds to."""

    @abstractmethod
    def metrics(self, sums: Sums) -> dict[str, float]:
        """Returns the numbers to log from a step's or a validation's sums. The best checkpoint has the least "loss"."""

    def watched_loss(self, sums: Sums) -> float:
        """Returns the loss in which a spike is looked for. The less it varies between steps, the sooner one shows."""
        return self.metrics(sums)["loss"]

    def warning(self, metrics: Mapping[str, float]) -> str | None:
        """Returns what the user should be told about a validation's `metrics`, if anything."""
        return None

    def head_tokens(self, batch: Batch) -> int:
        """Returns for how many tokens the loss needs logits over the vocabulary, for MFU."""
        return len(batch.targets.ids)

    # Inference, on a whole model with no gradients. `mask` is the id of the tokenizer's [MASK].

    @abstractmethod
    def score(self, model: Backbone, samples: Sequence[Sample], mask: int) -> list[Scores]:
        """Returns the model's scores of each sample's reply, as numbers or lists of numbers."""

    def coherences(self, model: Backbone, samples: Sequence[Sample], mask: int) -> list[float]:
        """Returns the probability that each sample's reply is the true one. It is needed if it `ranks_replies`."""
        return [scores["coherence"] for scores in self.score(model, samples, mask)]

    def reply_log_probabilities(self, model: Backbone, samples: Sequence[Sample], mask: int) -> list[float]:
        """Returns the log-probability of each sample's whole reply. It is needed if it `writes_replies`."""
        return [math.fsum(scores["token_logprobs"]) for scores in self.score(model, samples, mask)]

    def likelihood_sums(self, model: Backbone, samples: Sequence[Sample], mask: int) -> Sums:
        """Returns the sums that `evaluate` adds up for `likelihood_metrics`. It is needed if it `writes_replies`."""
        found = [value for scores in self.score(model, samples, mask) for value in scores["token_logprobs"]]
        return {"targets": len(found), "nll": -sum(found)}

    def likelihood_metrics(self, sums: Sums) -> dict[str, float]:
        return {"tokens": int(sums["targets"]), "perplexity": perplexity(sums["nll"] / sums["targets"])}

    def writing_batch(self, samples: Sequence[Sample], z: Sequence[int | None], mask: int) -> Batch:
        """Returns a batch that predicts each reply from its `z`, for sample replies if it `writes_replies`."""
        raise NotImplementedError

    def latent_vectors(self, model: Backbone, z: Sequence[int | None]) -> Tensor:
        """Returns the embedding of each value of z, [len(z), hidden]. It is needed if it has `latents`."""
        raise NotImplementedError

    # What megaplato does with the above. No objective needs to override these.

    def network(self, layers: Collection[int] | None = None, tp: TensorGroup = UNSPLIT) -> Backbone:
        """Returns the backbone with this objective's layers, whole or one rank's part, with uninitialised weights."""
        spec = self.spec
        model = WrappedTransformer(spec) if spec.wrapped else Transformer(spec, layers, tp, self.backends.pointwise)
        own = {name for name, _ in model.named_parameters()}
        self.add_layers(model)
        if foreign := dict(model.named_parameters()).keys() - own - model.placements().keys():
            raise TypeError(f"{min(foreign)} must come from a layer of parallel/layers.py, which can be sharded.")
        return model

    def parameter_shapes(self) -> Shapes:
        with torch.device("meta"):
            parameters = self.network().placements().values()
        return {name: placement.full_shape for tensors in parameters for name, placement in tensors.items()}

    def parameter_count(self) -> int:
        return sum(map(math.prod, self.parameter_shapes().values()))

    def training_flops(self, batch: Batch) -> float:
        """Returns the matmul FLOPs of a batch's training, for MFU. Activation checkpointing is not counted."""
        layers = sum(pass_cost(self.spec, inputs) for inputs in batch.passes)
        return TRAINING_FLOPS_PER_MULTIPLY_ADD * (layers + head_cost(self.spec, self.head_tokens(batch)))

    def run_stage(self, model: Backbone, micro: MicroBatch, number: int, layers: range, x: Tensor | None) -> PassOutput:
        """Runs one pipeline stage's part of pass `number`. `x` is what the stage or the pass before it carried."""
        states = self._forward(model, micro.batch.passes[number], number, layers, x, micro.dropout.at(number))
        if layers.stop < self.spec.layers:
            return PassOutput(carried=states)
        if micro.observe and number == self.passes - 1:
            micro.observe(micro.batch, states)
            return PassOutput(loss=states.new_zeros((), dtype=torch.float32))
        return self.finish(model, micro, number, states)

    def states(self, model: Backbone, batch: Batch, number: int = 0, carried: Tensor | None = None) -> Tensor:
        """Returns a whole model's final hidden states in pass `number`, without dropout.

        The batch must be on the model's device.
        """
        return self._forward(model, batch.passes[number], number, range(self.spec.layers), carried, NO_DROPOUT)

    def _forward(self, model: Backbone, inputs: Pass, number: int, layers: range, x: Any, dropout: Dropout) -> Tensor:
        mixer = PackedMixer(inputs.packing, inputs.output_packing, self.backends.attention, dropout, model.tp.rank)
        if layers.start == 0:
            x = model.embed(inputs.ids, dropout, self.slots(model, inputs, number, x))
        return model.transform(x, inputs.positions, layers, mixer, inputs.output_tokens, dropout)


def perplexity(nll: float) -> float:
    return math.inf if nll > 700 else math.exp(nll)
