"""A depthwise causal convolution along each token's path from its root."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ..attention.packing import Packing
from .ancestry import parents_of


def tree_convolution(x: Tensor, weight: Tensor, packing: Packing) -> Tensor:
    """Convolves each channel of `x`, [tokens, channels], with `weight`, [channels, taps], summing in float32.

    The last tap applies to the token itself, the one before it to its parent, and so on. Above a root the input is
    zero.
    """
    own, *earlier = weight.float().flip(1).T.contiguous()
    if (plan := ("ancestors", len(earlier), x.device)) not in packing.plans:
        packing.plans[plan] = _ancestors(packing, len(earlier)).to(x.device, non_blocking=True)
    padded = pad(x.float(), (0, 0, 1, 0))
    out = padded[1:] * own
    for tap, indices in zip(earlier, packing.plans[plan], strict=True):
        out = out.addcmul(padded.index_select(0, indices), tap)
    return out.to(x.dtype)


def _ancestors(packing: Packing, count: int) -> Tensor:
    """Returns each token's `count` nearest ancestors, [count, tokens]. Indices start at 1, and 0 stands for none."""
    parents = np.r_[0, parents_of(packing) + 1]
    generations = [np.arange(1, len(parents))]
    for _ in range(count):
        generations.append(parents[generations[-1]])
    return torch.from_numpy(np.stack(generations)[1:])
