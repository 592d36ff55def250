import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from megaplato.model.spec import ModelSpec


class KVCache:
    """Attention for one dialogue: its whole prefix first, then a token at a time. Neither needs a mask."""

    def __init__(self, spec: ModelSpec, capacity: int) -> None:
        self._keys, self._values = torch.empty(2, spec.layers, spec.heads, capacity, spec.head_size)
        self._filled = [0] * spec.layers

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        start, stop = self._filled[layer], self._filled[layer] + len(k)
        self._filled[layer] = stop
        keys, values = self._keys[layer, :, :stop], self._values[layer, :, :stop]
        keys[:, start:], values[:, start:] = k.transpose(0, 1), v.transpose(0, 1)
        return scaled_dot_product_attention(q.transpose(0, 1), keys, values).transpose(0, 1)
