"""The interface of a network. transformer.py implements it with our own layers, and wrapped/ with transformers'.

Samples are packed, so tensors have a token axis and no batch axis. The *output tokens* are those whose final hidden
state a head needs.

    embed               ids [5, tokens]              ->  the input of the first layer
    transform           that, or a stage's output    ->  [tokens, hidden], or [output tokens, hidden] at the end
    logits              n hidden states              ->  [n, this rank's part of the vocabulary]
    log_probabilities   the same, and their targets  ->  [n], or their sum

cost.py counts their multiply-adds.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from megaplato.model.dropout import Dropout
from megaplato.model.mixer import Mixer
from megaplato.model.spec import ModelSpec
from megaplato.parallel.layers import Placements, Targets
from megaplato.parallel.tensor import TensorGroup


class InjectedEmbeddings(NamedTuple):
    """Holds input embeddings that the objective supplies, such as z's, and the indices of the tokens that get them."""

    indices: Tensor  # [count]
    vectors: Tensor  # [count, hidden]


class Backbone(nn.Module, ABC):
    """Represents a whole network, or one rank's part of it. Its parameters are the weights that are trained."""

    def __init__(self, spec: ModelSpec, tp: TensorGroup, *, has_inputs: bool, has_heads: bool) -> None:
        super().__init__()
        self.spec = spec
        self.tp = tp
        self.has_inputs = has_inputs  # whether this part has the input embeddings
        self.has_heads = has_heads
        self.tied: list[str] = []  # the parameters that both ends of a pipeline hold, and must keep equal
        # By parameter, exceptions to the rule that matrices get weight decay and vectors none.
        self.decays: dict[str, bool] = {}

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            """Tells type checkers of the layers that an objective has added."""

    @abstractmethod
    def embed(self, ids: Tensor, dropout: Dropout, injected: InjectedEmbeddings | None = None) -> Tensor: ...

    @abstractmethod
    def transform(
        self, x: Tensor, positions: Tensor, layers: range, mixer: Mixer, output_indices: Tensor, dropout: Dropout
    ) -> Tensor: ...

    @abstractmethod
    def logits(self, hidden_states: Tensor) -> Tensor: ...

    @abstractmethod
    def log_probabilities(self, hidden_states: Tensor, targets: Targets) -> Tensor:
        """Returns the log-probability of each token's target, or their sum, in float32."""

    @abstractmethod
    def placements(self) -> Placements:
        """Returns the placement of each tensor in each parameter, by the name under which the tensor is stored."""

    @abstractmethod
    def block(self, index: int) -> nn.Module:
        """Returns one layer, whose weights ZeRO gathers together."""

    @abstractmethod
    def recompute(self, layers: Iterable[int]) -> None:
        """Applies activation checkpointing to these layers: they save only their input, and rerun in backward."""

    @property
    @abstractmethod
    def device(self) -> torch.device:
        """Returns the device of the embeddings and heads."""

    def allocate(self, parameter_for: Callable[[str, nn.Parameter], nn.Parameter]) -> None:
        """Replaces each parameter of a network that was built on the meta device. Tied ones stay tied."""
        new = {old: parameter_for(name, old) for name, old in self.named_parameters()}
        for module in self.modules():
            for name, old in list(module.named_parameters(recurse=False)):
                setattr(module, name, new[old])
