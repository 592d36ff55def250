"""Dropout masks that depend on a seed alone, so that recomputing or resuming draws the same ones."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


class DropoutMask(NamedTuple):
    """Identifies one dropout mask by its rate and its seed. The default drops nothing."""

    rate: float = 0.0
    seed: int = 0


def cpu_keep_masks(shapes: Iterable[Sequence[int]], rate: float, seed: int, dtype: torch.dtype) -> Iterator[Tensor]:
    """Yields a `keep_mask` for each shape. Each is made on demand, so it is still in the CPU's cache when used."""
    generator = np.random.SFC64(seed)
    for shape in shapes:
        # Sixteen random bits an element are plenty, and several times cheaper than bernoulli_.
        count = math.prod(shape)
        bits = generator.random_raw((count + 3) // 4).view(np.uint16)[:count]
        kept = torch.from_numpy((bits >= round(rate * 2**16)).view(np.uint8))
        yield kept.view(shape).to(dtype)


def keep_mask(shape: Sequence[int], rate: float, seed: int, like: Tensor) -> Tensor:
    """Returns a mask that is 0 with probability `rate` and otherwise 1, with the dtype and device of `like`."""
    if like.is_cpu:
        return next(cpu_keep_masks([shape], rate, seed, like.dtype))
    generator = None if like.is_meta else torch.Generator(like.device).manual_seed(seed)
    return like.new_empty(shape).bernoulli_(1 - rate, generator=generator)
