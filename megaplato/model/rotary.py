"""Rotary position embeddings (RoPE): each pair of a head's features rotates by its frequency times the position."""

import math

import torch
from torch import Tensor

from megaplato.model.spec import ModelSpec


def rope_cos_sin(positions: Tensor, spec: ModelSpec) -> Tensor:
    """Returns the cosines and sines that all layers use: [2, tokens, head size / 2], in float32."""
    rope, size = spec.rope, spec.head_size
    frequencies = 1 / rope.theta ** (torch.arange(0, size, 2, dtype=torch.float32, device=positions.device) / size)
    if rope.factor != 1:
        rotations = frequencies * (rope.original_positions / (2 * math.pi))
        kept = ((rotations - rope.low_frequency) / (rope.high_frequency - rope.low_frequency)).clamp(0, 1)
        frequencies = frequencies * (kept + (1 - kept) / rope.factor)
    angles = positions[:, None] * frequencies
    return torch.stack([angles.cos(), angles.sin()])
