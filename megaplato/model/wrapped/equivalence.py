"""The equivalence check: a model takes trees if a small forest gives the same logits as its paths run alone.

Both sides have the model's real weights, read a tensor at a time, and compute in float32. One is the untouched model,
head included. Windows and the like are shrunk, since a model may apply them by a mask, which trees would lose, and
short paths would not show that.
"""

import json
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from megaplato.config import LoraConfig
from megaplato.errors import UserError
from megaplato.model.dropout import NO_DROPOUT
from megaplato.model.mixer import PackedMixer
from megaplato.model.spec import ModelSpec, WrappedConfig
from megaplato.model.weights import Weights
from megaplato.model.wrapped.frozen import TensorGetter
from megaplato.model.wrapped.meta_model import load_hf_config
from megaplato.model.wrapped.network import WrappedTransformer
from megaplato.model.wrapped.patching import plain_functions
from megaplato.model.wrapped.paths import paths_of
from megaplato.model.wrapped.structure import structure_of
from megaplato_kernels.attention.packing import Packing
from megaplato_kernels.attention.scoring import PLAIN, ScoringOptions

log = logging.getLogger(__name__)

# For each run of tokens, depth first: its length, and the index after its subtree. Every path has 12 tokens.
_RUNS = (12, 12), (5, 35), (7, 24), (3, 35), (4, 31), (4, 35)
_WINDOW_KEYS = re.compile(r"sliding_window|window_size|attention_chunk_size|floor_scale|index\w*(top_?k|budget)")
_WINDOW = 4
_TOKENS = 512  # only this many rows of each embedding are read, so that the check needs little memory
_TOLERANCE = 2e-4  # the error allowed in a logit, relative to the largest
# The fraction of fp16's range that the hidden states may use here, since other tokens may use more. Gemma 3's go far
# beyond all of it.
_FP16_SHARE = 0.5


class _CheckedTrees(NamedTuple):
    tokens: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    paths: Tensor  # [leaves, length]: the token indices of each


class AttentionKind(NamedTuple):
    heads: int
    kv_heads: int
    size: int
    scoring: ScoringOptions  # its sinks, if it has any, are a placeholder


class EquivalenceResult(NamedTuple):
    spec: ModelSpec  # with the verdict
    attentions: tuple[AttentionKind, ...]  # the kinds that the model asks of our kernels


@dataclass(frozen=True)
class _RecordingMixer(PackedMixer):
    kinds: dict[str, AttentionKind] = field(default_factory=dict)

    def attend(self, site: int, q: Tensor, k: Tensor, v: Tensor, scoring: ScoringOptions = PLAIN) -> Tensor:
        sinks = None if scoring.sinks is None else torch.zeros(1)
        kind = AttentionKind(q.size(1), k.size(1), q.size(2), scoring._replace(sinks=sinks))
        self.kinds[repr(kind)] = kind
        return super().attend(site, q, k, v, scoring)


def is_checked(spec: ModelSpec) -> bool:
    """Returns whether the model needs no check. A verdict holds only for the transformers release that it came from."""
    if spec.wrapped is None:
        return True
    from transformers import __version__

    return spec.wrapped.tried_with == __version__


@contextmanager
def probing() -> Iterator[None]:
    """Sets up a pass that examines a model: gradients are on, and transformers' advice on kernels is silenced."""
    from transformers import logging as their_logging

    verbosity = their_logging.get_verbosity()
    their_logging.set_verbosity_error()
    try:
        with torch.inference_mode(False), torch.enable_grad():
            yield
    finally:
        their_logging.set_verbosity(verbosity)


def check_equivalence(spec: ModelSpec, weights: Weights, device: torch.device) -> EquivalenceResult:
    """Runs the equivalence check, and warns if the model takes no trees.

    `weights` are the model's own, or its base's.
    """
    from transformers import __version__

    assert spec.wrapped
    packing = Packing.of_trees(np.repeat([end for _, end in _RUNS], [length for length, _ in _RUNS]))
    mixer = _RecordingMixer(packing, packing, "cpu" if device.type == "cpu" else "batched")
    with probing():
        forest = _forest(packing, spec.vocab_size, device)
        expected, largest_state = _paths_alone(spec, weights, forest)
        fault = _fault(spec, weights, forest, mixer, expected)
    if fault:
        log.warning(
            "This model cannot share the tokens of a tree, since %s. So each path runs alone, through transformers' "
            "untouched model. That is as exact, and slower.",
            fault,
        )
    fits_fp16 = largest_state < _FP16_SHARE * torch.finfo(torch.float16).max
    verdict = WrappedConfig(spec.wrapped.config, takes_trees=not fault, fits_fp16=fits_fp16, tried_with=__version__)
    return EquivalenceResult(replace(spec, wrapped=verdict), () if fault else tuple(mixer.kinds.values()))


def _forest(packing: Packing, vocab_size: int, device: torch.device) -> _CheckedTrees:
    paths = torch.from_numpy(np.stack([*paths_of(packing)]))
    tokens = torch.randint(min(_TOKENS, vocab_size), packing.end.shape, generator=torch.Generator().manual_seed(0))
    positions = torch.zeros_like(tokens).index_put_((paths,), torch.arange(paths.size(1)))
    return _CheckedTrees(tokens.to(device), positions.to(device), paths.to(device))


def _paths_alone(spec: ModelSpec, weights: Weights, forest: _CheckedTrees) -> tuple[Tensor, float]:
    """Returns the untouched model's logits, [leaves, length, tokens], and the largest magnitude of a hidden state."""
    untouched = _model(spec, weights, forest.tokens.device, takes_trees=False).network
    try:
        with torch.no_grad(), plain_functions(untouched):
            outputs = untouched(input_ids=forest.tokens[forest.paths], use_cache=False, output_hidden_states=True)
    except (AssertionError, AttributeError, IndexError, RuntimeError, TypeError, ValueError) as error:
        raise UserError(f"transformers cannot run this model on tokens alone ({_describe(error)}).") from None
    _check_causal(outputs.logits, forest.paths)
    return outputs.logits, max((float(each.abs().max()) for each in outputs.hidden_states or ()), default=0.0)


def _fault(
    spec: ModelSpec, weights: Weights, forest: _CheckedTrees, mixer: PackedMixer, expected: Tensor
) -> str | None:
    """Returns why the forest in one pass does not give the `expected` logits, if it does not."""
    tokens, positions, paths = forest
    device, num_tokens = tokens.device, len(tokens)
    try:
        model = _model(spec, weights, device, takes_trees=True)
        embeddings: list[Tensor] = []
        model.network.get_input_embeddings().register_forward_hook(partial(_note_output, embeddings))
        hidden_states = model.transform(
            tokens, positions, range(0), mixer, torch.arange(num_tokens, device=device), NO_DROPOUT
        )
        logits = model.logits(hidden_states)
        # A state that leaks between branches may be too faint to show in the logits. A gradient shows any.
        (influence,) = torch.autograd.grad(logits[-1].square().sum(), embeddings[0])
    except UserError:
        raise
    except Exception as error:  # whatever the model makes of a mixer that it was not written for
        return f"it fails on one ({_describe(error)})"
    if influence.squeeze(0).index_fill(0, paths[-1], 0).any():
        return "its tokens attend to those of other branches"
    difference = float((logits.detach()[paths] - expected).abs().max() / expected.abs().max())
    return None if difference < _TOLERANCE else f"its logits on one differ from its paths' by {difference:.1e}"


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


def _note_output(outputs: list[Tensor], _module: object, _inputs: object, output: Tensor) -> Tensor:
    outputs.append(output.requires_grad_())
    return output.clone()  # which the model may change in place


def _check_causal(logits: Tensor, paths: Tensor) -> None:
    """Raises unless the logits are finite and causal: the last two paths must agree on their shared prefix."""
    if not logits.isfinite().all():
        raise UserError("This model's logits are not finite, even in float32. Are its weights damaged?")
    shared = paths[-1] == paths[-2]
    if (logits[-1, shared] - logits[-2, shared]).abs().max() > 10 * _TOLERANCE * logits.abs().max():
        raise UserError(
            "This model's tokens attend to those after them, so it cannot be trained to generate. Choose a causal one."
        )


def _model(spec: ModelSpec, weights: Weights, device: torch.device, *, takes_trees: bool) -> WrappedTransformer:
    assert spec.wrapped
    windows = {
        key: min(value, _WINDOW)
        for key, value in vars(load_hf_config(spec.wrapped.config)).items()
        if _WINDOW_KEYS.fullmatch(key) and type(value) is int
    }
    config = json.dumps(json.loads(spec.wrapped.config) | windows)
    if structure_of(config).shapes != spec.structure.shapes:
        config = spec.wrapped.config
    model = WrappedTransformer(replace(spec, wrapped=WrappedConfig(config, takes_trees), lora=LoraConfig(rank=0)))

    def from_disk(name: str) -> TensorGetter:
        is_embedding = model.structure.shapes[name][:1] == (spec.vocab_size,) and not name.startswith(
            model.structure.layers
        )
        if is_embedding:
            first_rows = weights(name)[:_TOKENS].to(device, copy=True)
            return lambda: first_rows
        return lambda: weights(name).to(device)

    model.freeze(model.structure.shapes, from_disk, torch.float32, device)
    for module in model.modules():
        if isinstance(module, torch.nn.Embedding):
            module.padding_idx = None  # it may lie past those rows
    if model.structure.experts:  # which autograd would keep, in float32
        model.recompute(range(spec.layers))
    return model
