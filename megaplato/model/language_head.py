from torch import Tensor
from torch.nn import functional as F

from megaplato.model.spec import ModelSpec
from megaplato.parallel.layers import Layer, LayerNorm, Linear, Targets, VocabParallelEmbedding
from megaplato.parallel.tensor import TensorGroup


class LanguageHead(Layer):
    """Maps hidden states to logits over this rank's part of the vocabulary, as BERT's and PLATO-2's heads do."""

    def __init__(self, spec: ModelSpec, tp: TensorGroup) -> None:
        super().__init__(tp)
        self.transform = Linear(spec.hidden, spec.hidden)
        self.norm = LayerNorm(spec.hidden, spec.traits.eps)
        self.bias = self.parameter("bias", (spec.vocab_size,), split=True)

    def forward(self, x: Tensor, embedding: VocabParallelEmbedding, targets: Targets | None = None) -> Tensor:
        return embedding(self.norm(F.gelu(self.transform(x))), self.bias, targets)
