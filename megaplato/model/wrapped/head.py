"""A wrapped model's output layer with our loss, which never holds all the logits."""

from typing import Any

import torch
from torch import Tensor, nn

from megaplato.model.wrapped.frozen import TensorGetter
from megaplato.parallel.layers import Targets
from megaplato_kernels.likelihood import VocabularyShard, log_likelihood, target_log_probabilities
from megaplato_kernels.skinny import skinny_linear

_CAST_AT_ONCE = 4096  # rows of a weight that has a lower precision than the hidden states


class WrappedHead(nn.Module):
    """Computes logits or log-probabilities, with the tensors of the model's own output layer.

    Some models scale or cap the logits after that layer. The equivalence check finds any model that does so under a
    config key that is not read here.
    """

    def __init__(self, network: Any) -> None:
        super().__init__()
        self._own = (network.get_output_embeddings(),)  # in a tuple, so that it is not a child of two modules
        self._frozen: TensorGetter | None = None
        self.weight, self.bias = self._own[0].weight, self._own[0].bias

        def setting(key: str) -> Any:
            return getattr(network.config, key, None)

        self._factor = (setting("logit_scale") or 1) / (setting("logits_scaling") or 1)
        self._cap = setting("final_logit_softcapping")

    def freeze(self, getter: TensorGetter) -> None:
        self._frozen = getter
        self.weight = self.bias = None

    def forward(self, hidden_states: Tensor, targets: Targets | None = None) -> Tensor:
        """Returns the logits or, with `targets`, their log-probabilities."""
        weight, bias = (self._frozen(), self._own[0].bias) if self._frozen else (self.weight, self.bias)
        if self._factor != 1:
            hidden_states = hidden_states * self._factor
        if targets:
            score = log_likelihood if targets.summed else target_log_probabilities
            vocabulary = VocabularyShard(range(len(weight)), lambda lse, logits: (lse, logits))
            return score(hidden_states, weight, bias, targets.ids, vocabulary, targets.backend, self._cap)
        parts = [weight] if weight.dtype == hidden_states.dtype else weight.split(_CAST_AT_ONCE)
        logits = torch.cat(
            [skinny_linear(hidden_states, part.to(hidden_states.dtype), None) for part in parts], 1
        ).float()
        if bias is not None:
            logits = logits + bias
        return (logits / self._cap).tanh() * self._cap if self._cap else logits
