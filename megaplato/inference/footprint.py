"""How many numbers a model's cache takes. The batches of prompts are sized by these.

No config says it in the same words for every family, so a wrapped model is fed a token to find out.
"""

from copy import deepcopy
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from megaplato.model.backbone import Backbone
from megaplato.model.dropout import NO_DROPOUT
from megaplato.model.wrapped.quantising import BYTES
from megaplato_kernels.attention.scoring import PLAIN, Scoring


class Footprint(NamedTuple):
    weights: int  # the model's numbers. A quantised one counts as its share of a half-precision one
    token: int  # the numbers that each token adds to the cache, and at least 1
    states: int = 0  # those that each candidate has, however long it is
    shares_prefix: bool = True  # whether a prompt's candidates have one copy of it

    def tokens_of_candidate(self, prefix: int, written: int) -> int:
        """Returns the room, in tokens, that a candidate takes beside its prompt's prefix."""
        return written + self.states // self.token + (0 if self.shares_prefix else prefix)


_FOUND: WeakKeyDictionary[Backbone, Footprint] = WeakKeyDictionary()


def footprint_of(model: Backbone) -> Footprint:
    """Only the first call may run the model."""
    if model not in _FOUND:
        _FOUND[model] = _measured(model)
    return _FOUND[model]


@torch.inference_mode()
def _measured(model: Backbone) -> Footprint:
    spec = model.spec
    if not spec.wrapped:
        return Footprint(sum(each.numel() for each in model.parameters()), 2 * spec.layers * spec.key_width)
    share = BYTES.get(spec.lora.base or "", 2) / 2
    weights = int(share * sum(spec.anatomy.sizes.values()))
    token = torch.zeros(1, dtype=torch.long, device=model.device)
    if spec.wrapped.takes_trees:
        mixer = _CountingMixer()
        model.transform(token, token, range(spec.layers), mixer, token, NO_DROPOUT)
        return Footprint(weights, max(1, mixer.token), mixer.states)
    _, past = model.continue_path(token, None)
    after_one = _numbers_in(past)
    growth = _numbers_in(model.continue_path(token, past)[1]) - after_one
    return Footprint(weights, max(1, growth), after_one - growth, shares_prefix=False)


class _CountingMixer:
    """It counts what a cache would keep of a single row, and mixes nothing."""

    token = states = 0

    def attend(self, site: int, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring = PLAIN) -> Tensor:
        self.token += k.numel() + v.numel()
        return v.new_zeros(*q.shape[:2], v.size(2))

    def convolve(self, site: int, x: Tensor, weight: Tensor) -> Tensor:
        self.states += weight[:, 1:].numel()
        return x

    def recur(self, site: int, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
        self.states += k.numel() * v.size(2) * 4 // v.itemsize  # it is float32 even beside half precision
        return v


def _numbers_in(past: Any) -> int:
    """Each model has its own kind of cache. A deep copy finds the tensors in any."""
    copies: dict[int, Any] = {}
    deepcopy(past, copies)
    return sum(each.numel() for each in copies.values() if isinstance(each, Tensor))
