"""Sends a model's attention, convolutions and delta rule to the mixer of the current pass.

transformers has a registry for attention. The other two are functions in each model's source file, which are replaced
for the whole process. Outside `use_mixer` they behave as before.
"""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial, update_wrapper
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from megaplato.model.mixer import Mixer
from megaplato_kernels.attention.scoring import ScoringOptions

_ATTENTION = "megaplato"
_FUNCTIONS = "causal_conv1d_fn", "torch_chunk_gated_delta_rule"


class _PassInputs(NamedTuple):
    mixer: Mixer
    sites: Iterator[int]


_CURRENT: ContextVar[_PassInputs | None] = ContextVar("pass", default=None)


@contextmanager
def use_mixer(mixer: Mixer | None) -> Iterator[None]:
    token = _CURRENT.set(_PassInputs(mixer, count()) if mixer else None)
    try:
        yield
    finally:
        _CURRENT.reset(token)


def current_mixer() -> Mixer | None:
    current = _CURRENT.get()
    return current.mixer if current else None


def patch_model(network: Any) -> None:
    from transformers import AttentionInterface

    AttentionInterface.register(_ATTENTION, _attention)
    network.set_attn_implementation(_ATTENTION)
    source = sys.modules[type(network).__module__]
    replacements: list[Callable[..., Any]] = [_convolution, _delta_rule]
    for name, ours in zip(_FUNCTIONS, replacements, strict=True):
        theirs = getattr(source, name, None)
        if theirs and getattr(theirs, "func", None) is not _ours_or_theirs:
            setattr(source, name, update_wrapper(partial(_ours_or_theirs, ours, theirs), theirs))


@contextmanager
def plain_functions(network: Any) -> Iterator[None]:
    """Has the model use its own PyTorch code, and no kernels that are installed: those are not exact in float32."""
    source = vars(sys.modules[type(network).__module__])
    before = {name: source[name] for name in _FUNCTIONS if name in source}
    source.update({name: inspect.unwrap(function) for name, function in before.items()})
    try:
        yield
    finally:
        source.update(before)


def _ours_or_theirs(ours: Callable[..., Any], theirs: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    current = _CURRENT.get()
    return ours(current, *arguments, **keywords) if current else theirs(*arguments, **keywords)


def _attention(
    _module: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: Tensor | None, **settings: Any
) -> tuple[Tensor, None]:
    """Calls the mixer's attention. q, k and v are [1, heads, tokens, size], and the result [1, tokens, heads, size]."""
    current = _CURRENT.get()
    if current is None or attention_mask is not None:
        raise NotImplementedError("the model makes a mask of its own")
    q, k, v = (each.squeeze(0).transpose(0, 1) for each in (q, k, v))
    scoring = ScoringOptions(*map(settings.get, ("scaling", "sliding_window", "softcap", "s_aux")))
    size = v.size(2)
    if size < k.size(2):  # as in latent attention
        v = F.pad(v, (0, k.size(2) - size))
    out = current.mixer.attend(next(current.sites), q.to(v.dtype), k.to(v.dtype), v, scoring)
    return (out[..., :size] if size < k.size(2) else out).unsqueeze(0), None


def _convolution(
    current: _PassInputs, x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None, **_: Any
) -> Tensor:
    """Calls the mixer's convolution. x is [1, channels, tokens]."""
    from transformers.activations import ACT2FN

    out = current.mixer.convolve(next(current.sites), x.squeeze(0).T, weight)
    if bias is not None:
        out = out + bias
    return (ACT2FN[activation](out) if activation else out).T.unsqueeze(0)


def _delta_rule(
    current: _PassInputs, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, **settings: Any
) -> tuple[Tensor, None]:
    """Calls the mixer's delta rule.

    q, k and v are [1, tokens, heads, size]. One head of q and k may serve several of v.
    """
    q, k, v, g, beta = (each.squeeze(0) for each in (q, k, v, g, beta))
    q, k = q.float(), k.float()
    if settings.get("use_qk_l2norm_in_kernel"):
        q, k = (each * torch.rsqrt(each.square().sum(2, keepdim=True) + 1e-6) for each in (q, k))
    q, k = (each.repeat_interleave(v.size(1) // each.size(1), 1) for each in (q * q.size(2) ** -0.5, k))
    return current.mixer.recur(next(current.sites), q, k, v, g, beta).unsqueeze(0), None
