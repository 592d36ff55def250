"""The layers that read final states."""

from torch import Tensor, nn
from torch.nn import functional as F

from megaplato.model.spec import ModelSpec
from megaplato.parallel.layers import Codebook, Layer, Linear, Norm, VocabTable
from megaplato.parallel.tensor import TensorGroup


class LanguageHead(Layer):
    """Logits over the token table: PLATO-2's head for the next token, and for the bag of words."""

    def __init__(self, spec: ModelSpec, tp: TensorGroup) -> None:
        super().__init__(tp)
        self.transform = Linear(spec.hidden, spec.hidden)
        self.norm = Norm(spec.hidden, spec.traits.eps)
        self.bias = self.parameter("bias", (spec.vocab_size,), 0)

    def forward(self, x: Tensor, tokens: VocabTable) -> Tensor:
        return tokens(self.norm(F.gelu(self.transform(x))), self.bias)


class PosteriorHead(Layer):
    """Stage 2.1's logits over z. It scores against the same table that z is read from."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.transform = Linear(spec.hidden, spec.hidden)
        self.bias = self.parameter("bias", (spec.objective.latents,))

    def forward(self, x: Tensor, latents: Codebook) -> Tensor:
        return latents(self.transform(x).tanh(), self.bias, score=True)


class CoherenceHead(nn.Module):
    """Stage 2.2's two logits: for a false pair, and for a true one."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.pooler = Linear(spec.hidden, spec.hidden)
        self.classes = Linear(spec.hidden, 2)

    def forward(self, x: Tensor) -> Tensor:
        return self.classes(self.pooler(x).tanh())
