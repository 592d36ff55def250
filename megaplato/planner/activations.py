"""Counts the activations that a wrapped model saves for the backward pass, for each token.

These vary widely between families and releases of transformers. So the real model is run once on the meta device,
where tensors have shapes and no values, and what autograd saves is added up.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from megaplato.errors import UserError
from megaplato.model.dropout import NO_DROPOUT
from megaplato.model.mixer import PackedMixer
from megaplato.model.spec import ModelSpec, WrappedConfig
from megaplato.model.wrapped.equivalence import probing
from megaplato.model.wrapped.frozen import store_unsharded
from megaplato.model.wrapped.network import WrappedTransformer
from megaplato_kernels.attention.packing import Packing
from megaplato_kernels.attention.scoring import PLAIN, ScoringOptions

_TRACED_TOKENS = 256
_META = torch.device("meta")


class SavedActivations(NamedTuple):
    """The activations that a layer saves for one token.

    `bytes` excludes our attention, whose share depends on its backend. The other fields give the sizes to compute that.
    """

    bytes: float
    attended: int = 0  # the elements of q, k, v and attention's output
    heads: int = 0


# A cache, keyed by all that a count depends on. A plan asks for each count thousands of times.
_COUNTS: dict[tuple[object, ...], list[SavedActivations]] = {}


def saved_by_layers(spec: ModelSpec, dtype: torch.dtype, takes_trees: bool, length: int) -> list[SavedActivations]:
    """Returns the saved activations of each layer, and last of the rest of the model, in a sequence of `length`."""
    assert spec.wrapped
    config = spec.wrapped.config

    def counted(tokens: int) -> list[SavedActivations]:
        if (key := (config, spec.lora.rank, takes_trees, dtype, tokens)) not in _COUNTS:
            _COUNTS[key] = _counted(replace(spec, wrapped=WrappedConfig(config, takes_trees)), dtype, tokens)
        return _COUNTS[key]

    if takes_trees:
        return counted(_TRACED_TOKENS)
    # transformers' eager attention saves its attention weights, which grow with the sequence length.
    pairs = zip(counted(_TRACED_TOKENS), counted(2 * _TRACED_TOKENS), strict=True)
    return [
        SavedActivations(short.bytes + max(0, long.bytes - short.bytes) * (length / _TRACED_TOKENS - 1))
        for short, long in pairs
    ]


def _counted(spec: ModelSpec, dtype: torch.dtype, tokens: int) -> list[SavedActivations]:
    # On the meta device, experts are multiplied only in bf16.
    traced = torch.bfloat16 if spec.structure.experts else dtype
    try:
        with probing():
            found = _traced(spec, traced, tokens)
        return [each._replace(bytes=each.bytes * dtype.itemsize / traced.itemsize) for each in found]
    except UserError:
        raise
    except Exception:  # the model reads a tensor's values, or fails on a tree
        return _from_structure(spec, dtype, tokens)


class _ActivationCounter:
    """Adds the bytes of each saved tensor to the layer that is running. A storage counts once, and weights do not."""

    def __init__(self, layers: int, weights: Iterable[Tensor], tokens: int) -> None:
        self.saved, self.layer, self._tokens = [SavedActivations(0)] * (layers + 1), -1, tokens
        self._seen = {id(storage): storage for storage in map(Tensor.untyped_storage, weights)}

    def enter(self, layer: int, *_: Any) -> None:
        self.layer = layer

    def add(self, more: SavedActivations) -> None:
        old = self.saved[self.layer]
        self.saved[self.layer] = SavedActivations(
            old.bytes + more.bytes, old.attended + more.attended, old.heads + more.heads
        )

    def save(self, tensor: Tensor) -> None:
        if id(storage := tensor.untyped_storage()) not in self._seen:
            self._seen[id(storage)] = storage
            self.add(SavedActivations(storage.nbytes() / self._tokens))


@dataclass(frozen=True, kw_only=True)
class _ActivationMixer(PackedMixer):
    counter: _ActivationCounter

    def attend(self, site: int, q: Tensor, k: Tensor, v: Tensor, scoring: ScoringOptions = PLAIN) -> Tensor:
        self.counter.add(SavedActivations(0, 2 * (q[0].numel() + k[0].numel()), q.size(1)))
        return q.contiguous() + k.sum() + v.sum()  # which depends on all three, and saves none


def _traced(spec: ModelSpec, dtype: torch.dtype, tokens: int) -> list[SavedActivations]:
    with _META:
        model = WrappedTransformer(spec)
    model.allocate(lambda _, empty: nn.Parameter(torch.empty(empty.shape, dtype=dtype, device=_META)))
    base = {name: torch.empty(shape, dtype=dtype, device=_META) for name, shape in model.structure.shapes.items()}
    model.freeze(model.frozen, lambda name: store_unsharded(base[name]), dtype, _META)
    counter = _ActivationCounter(spec.layers, [*model.parameters(), *base.values()], tokens)
    for index in range(spec.layers):
        model.block(index).register_forward_pre_hook(partial(counter.enter, index))
        model.block(index).register_forward_hook(partial(counter.enter, -1))

    token_ids, packing = torch.zeros(tokens, dtype=torch.long, device=_META), Packing.of([tokens], [0])
    with torch.autograd.graph.saved_tensors_hooks(counter.save, lambda _: token_ids):
        if model.takes_trees:
            mixer = _ActivationMixer(packing, packing, "batched", counter=counter)
            model.transform(token_ids, token_ids, range(spec.layers), mixer, token_ids, NO_DROPOUT)
        else:  # With no cache, transformers would read the positions to look for packed samples.
            model.network(input_ids=token_ids[None], use_cache=True)
    return counter.saved


def _from_structure(spec: ModelSpec, dtype: torch.dtype, tokens: int) -> list[SavedActivations]:
    """Estimates the activations of a model that cannot run on the meta device.

    It counts the input and the output of every matmul, in float32, and the attention weights.
    """
    assert spec.wrapped
    structure = spec.structure
    sides = sum(each.inputs + each.outputs for each in structure.linears.values())
    sides += 2 * structure.expert_cost // spec.hidden  # for the experts that a token is routed to
    layer = SavedActivations(4 * sides / spec.layers, 2 * (spec.query_width + spec.key_width), spec.heads)
    if not spec.wrapped.takes_trees:
        layer = SavedActivations(layer.bytes + (4 + dtype.itemsize) * spec.heads * tokens)
    return [*[layer] * spec.layers, SavedActivations(4 * spec.hidden)]
