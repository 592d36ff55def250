"""The fall-back for a model that does not take trees: each path runs alone, through the untouched model."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from megaplato_kernels.attention.packing import Packing


def paths_of(packing: Packing) -> Iterator[np.ndarray]:
    """Yields the rows from a root to each leaf, in the order of the rows."""
    rows = np.arange(len(packing.end))
    for leaf in rows[packing.end == rows + 1]:
        yield rows[(rows <= leaf) & (leaf < packing.end)]


def logits_by_path(network: Any, tokens: Tensor, packing: Packing, read_rows: Tensor) -> Tensor:
    """Returns [read rows, vocabulary]. A row is read from the first path that has it."""

    def logits(path: Tensor, places: Tensor) -> Tensor:
        return network(input_ids=tokens[path][None], use_cache=False).logits[0, places]

    paths = list(paths_of(packing))
    run: Any = logits
    if torch.is_grad_enabled() and sum(map(len, paths)) > 2 * len(tokens):  # their activations would outgrow the plan
        run = partial(checkpoint, logits, use_reentrant=False, preserve_rng_state=False)
    wanted, start, found = read_rows.numpy(force=True), 0, []
    for path in paths:
        places = path.searchsorted(wanted[(start <= wanted) & (wanted <= path[-1])])
        found.append(run(*(torch.from_numpy(each).to(tokens.device) for each in (path, places))))
        start = path[-1] + 1
    return torch.cat(found)
