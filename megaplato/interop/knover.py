"""Knover's checkpoints of PLATO-2 stage 1 and PLATO-XL: a folder with a file for each tensor."""

from pathlib import Path

from torch import Tensor

from megaplato.interop.paddle import read_tensor
from megaplato.model.weights import Weights

_WHOLE_NAMES = {
    "tokens.weight": "word_embedding",
    "types.weight": "sent_embedding",
    "positions.weight": "pos_embedding",
    "roles.weight": "role_embedding",
    "head.bias": "mask_lm_out_fc.b_0",
}
_NORMS = {"attention_norm": "pre_att", "ffn_norm": "pre_ffn", "final_norm": "post_encoder", "norm": "mask_lm_trans"}
_LINEARS = {
    **{name: f"multi_head_att_{name}_fc" for name in ("query", "key", "value", "output")},
    "up": "ffn_fc_0",
    "down": "ffn_fc_1",
    "transform": "mask_lm_trans_fc",
}


def knover_name(name: str) -> str:
    if name in _WHOLE_NAMES:
        return _WHOLE_NAMES[name]
    *path, layer, kind = name.split(".")
    block = f"encoder_layer_{path[1]}_" if path[:1] == ["blocks"] else ""
    if layer in _NORMS:
        return f"{block}{_NORMS[layer]}_layer_norm_{'scale' if kind == 'weight' else 'bias'}"
    return f"{block}{_LINEARS[layer]}.{'w_0' if kind == 'weight' else 'b_0'}"


def knover_weights(folder: Path) -> Weights:
    def read(name: str) -> Tensor:
        tensor = read_tensor(folder / knover_name(name))
        return tensor.T if knover_name(name).endswith(".w_0") else tensor  # Paddle's matrices are [in, out]

    return read
