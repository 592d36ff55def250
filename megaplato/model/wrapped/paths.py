"""The fall-back for a model that does not take trees: each path runs alone, through the untouched model."""

import inspect
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from megaplato_kernels.attention.packing import Packing

_CACHE_NAMES = "past_key_values", "cache", "cache_params", "state"  # among a model's arguments and its outputs


class PathState(NamedTuple):
    """Holds the tokens and the cache of a path that is being decoded."""

    tokens: tuple[int, ...]
    cache: Any  # transformers' own, or None if the model returns none


def paths_of(packing: Packing) -> Iterator[np.ndarray]:
    """Yields the token indices of the path from a root to each leaf, in the order of the leaves."""
    indices = np.arange(len(packing.end))
    for leaf in indices[packing.end == indices + 1]:
        yield indices[(indices <= leaf) & (leaf < packing.end)]


def logits_by_path(network: Any, tokens: Tensor, packing: Packing, output_indices: Tensor) -> Tensor:
    """Returns the logits of the output tokens, [outputs, vocabulary]. Each comes from the first path that has it."""

    def logits(path: Tensor, places: Tensor) -> Tensor:
        return network(input_ids=tokens[path][None], use_cache=False).logits[0, places]

    paths = list(paths_of(packing))
    run: Any = logits
    if torch.is_grad_enabled() and sum(map(len, paths)) > 2 * len(tokens):  # their activations would outgrow the plan
        run = partial(checkpoint, logits, use_reentrant=False, preserve_rng_state=False)
    wanted, start, found = output_indices.numpy(force=True), 0, []
    for path in paths:
        places = path.searchsorted(wanted[(start <= wanted) & (wanted <= path[-1])])
        found.append(run(*(torch.from_numpy(each).to(tokens.device) for each in (path, places))))
        start = path[-1] + 1
    return torch.cat(found)


def continue_path(network: Any, tokens: Tensor, past: PathState | None) -> tuple[Tensor, PathState]:
    """Runs `tokens` after `past`, and returns the next token's logits and the new past.

    A model that returns no cache, such as one that keeps its state in its layers, processes the whole path again.
    """
    earlier, cache = past or ((), None)
    path = (*earlier, *tokens.tolist())
    start = 0 if cache is None else len(earlier)
    accepted = inspect.signature(network.forward).parameters
    cache_names = [name for name in _CACHE_NAMES if name in accepted]
    offered = {
        "position_ids": torch.arange(start, len(path), device=tokens.device)[None],  # Bamba would start again at 0
        "logits_to_keep": 1,
        **dict.fromkeys(cache_names[:1], cache),
    }
    arguments = {name: value for name, value in offered.items() if name in accepted}
    uses_cache = past is None or cache is not None
    outputs = network(input_ids=tokens.new_tensor([path[start:]]), use_cache=uses_cache, **arguments)
    cache = next((each for name, each in outputs.items() if name in _CACHE_NAMES), None) if cache_names else None
    return outputs.logits[0, -1].float(), PathState(path, cache)
