"""Measures the size of a model's cache, in tensor elements. Batches of prompts are sized from this.

Model families have no common config keys for it, so a wrapped model is run on one token to find out.
"""

from copy import deepcopy
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from megaplato.model.backbone import Backbone
from megaplato.model.dropout import NO_DROPOUT
from megaplato.model.wrapped.quantising import BYTES_PER_ELEMENT
from megaplato_kernels.attention.scoring import PLAIN, ScoringOptions


class CacheFootprint(NamedTuple):
    """The sizes of a model's weights and of its cache, in tensor elements."""

    weights: int  # a quantised weight counts as its fraction of a half-precision one
    per_token: int  # what each token adds to the cache. At least 1
    states: int = 0  # the recurrent states of one candidate, whatever its length
    shares_prefix: bool = True  # whether a prompt's candidates share one copy of its prefix

    def tokens_of_candidate(self, prefix: int, generated: int) -> int:
        """Returns the cache space, in tokens, that one candidate takes in addition to its prompt's prefix."""
        return generated + self.states // self.per_token + (0 if self.shares_prefix else prefix)


_FOOTPRINTS: WeakKeyDictionary[Backbone, CacheFootprint] = WeakKeyDictionary()


def footprint_of(model: Backbone) -> CacheFootprint:
    """Returns the model's footprint. The first call may run the model, and the result is cached."""
    if model not in _FOOTPRINTS:
        _FOOTPRINTS[model] = _measured(model)
    return _FOOTPRINTS[model]


@torch.inference_mode()
def _measured(model: Backbone) -> CacheFootprint:
    spec = model.spec
    if not spec.wrapped:
        return CacheFootprint(sum(each.numel() for each in model.parameters()), 2 * spec.layers * spec.key_width)
    share = BYTES_PER_ELEMENT.get(spec.lora.base or "", 2) / 2
    weights = int(share * sum(spec.structure.sizes.values()))
    token = torch.zeros(1, dtype=torch.long, device=model.device)
    if spec.wrapped.takes_trees:
        mixer = _CacheSizeMixer()
        model.transform(token, token, range(spec.layers), mixer, token, NO_DROPOUT)
        return CacheFootprint(weights, max(1, mixer.per_token), mixer.states)
    _, past = model.continue_path(token, None)
    after_one = _element_count(past)
    growth = _element_count(model.continue_path(token, past)[1]) - after_one
    return CacheFootprint(weights, max(1, growth), after_one - growth, shares_prefix=False)


class _CacheSizeMixer:
    """A mixer that only counts the elements that a cache would store for a single token."""

    per_token = states = 0

    def attend(self, site: int, q: Tensor, k: Tensor, v: Tensor, scoring: ScoringOptions = PLAIN) -> Tensor:
        self.per_token += k.numel() + v.numel()
        return v.new_zeros(*q.shape[:2], v.size(2))

    def convolve(self, site: int, x: Tensor, weight: Tensor) -> Tensor:
        self.states += weight[:, 1:].numel()
        return x

    def recur(self, site: int, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
        self.states += k.numel() * v.size(2) * 4 // v.itemsize  # the state is float32 in any precision
        return v


def _element_count(past: Any) -> int:
    """Counts the tensor elements in a transformers cache. Its class varies, but a deep copy visits every tensor."""
    copies: dict[int, Any] = {}
    deepcopy(past, copies)
    return sum(each.numel() for each in copies.values() if isinstance(each, Tensor))
