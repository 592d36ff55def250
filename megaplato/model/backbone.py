"""The contract of a network, which transformer.py keeps with our own layers, and wrapped/ with those of transformers.

Samples lie end to end, so a row is a token and there is no batch axis:

    embed               ids [5, rows]          ->  the input of the first layer
    transform           that, or a stage's     ->  states [rows, hidden], or the read rows' after the last layer
    logits              the states of n rows   ->  [n, this rank's part of the vocabulary]
    log_probabilities   the same, and targets  ->  [n], or their sum

cost.py says what those cost.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from megaplato.model.dropout import Dropout
from megaplato.model.mixer import Mixer
from megaplato.model.spec import ModelSpec
from megaplato.parallel.layers import Contents, Targets
from megaplato.parallel.tensor import TensorGroup


class Slots(NamedTuple):
    """Rows whose embedding comes from the objective, such as z's, and not from the tables."""

    rows: Tensor  # [slots]
    vectors: Tensor  # [slots, hidden]


class Backbone(nn.Module, ABC):
    """It is whole, or one rank's part. Its parameters are the weights that are trained."""

    def __init__(self, spec: ModelSpec, tp: TensorGroup, *, has_inputs: bool, has_heads: bool) -> None:
        super().__init__()
        self.spec = spec
        self.tp = tp
        self.has_inputs = has_inputs  # the embedding tables
        self.has_heads = has_heads
        self.tied: list[str] = []  # the parameters that both ends of a pipeline hold, and must keep equal
        # By parameter, exceptions to the rule that matrices get weight decay and vectors none.
        self.decays: dict[str, bool] = {}

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            """The layers that an objective has added."""

    @abstractmethod
    def embed(self, ids: Tensor, dropout: Dropout, slots: Slots | None = None) -> Tensor: ...

    @abstractmethod
    def transform(
        self, x: Tensor, positions: Tensor, layers: range, mixer: Mixer, read_rows: Tensor, dropout: Dropout
    ) -> Tensor: ...

    @abstractmethod
    def logits(self, states: Tensor) -> Tensor: ...

    @abstractmethod
    def log_probabilities(self, states: Tensor, targets: Targets) -> Tensor:
        """Of each state's target, or their sum, in float32."""

    @abstractmethod
    def contents(self) -> Contents:
        """The tensors in each parameter, under the names by which they are stored."""

    @abstractmethod
    def block(self, index: int) -> nn.Module:
        """One layer, whose weights ZeRO gathers together."""

    @abstractmethod
    def recompute(self, layers: Iterable[int]) -> None:
        """Has these layers keep only their input, and run again in the backward pass."""

    @property
    @abstractmethod
    def device(self) -> torch.device:
        """Where the tables and heads are."""

    def allocate(self, parameter_for: Callable[[str, nn.Parameter], nn.Parameter]) -> None:
        """Replaces each parameter of a network that was built on the meta device. Tied ones stay tied."""
        new = {old: parameter_for(name, old) for name, old in self.named_parameters()}
        for module in self.modules():
            for name, old in list(module.named_parameters(recurse=False)):
                setattr(module, name, new[old])
