"""GPT-2."""

from collections.abc import Callable
from typing import Any

import tokenizers
import torch
from torch import Tensor

from megaplato.config import ModelConfig
from megaplato.interop.family import read_renamed, starting_spec
from megaplato.interop.hub import Source
from megaplato.model.weights import StoredModel
from megaplato.text.tokenizers.hugging_face import Gpt2Tokenizer

_GPT2 = {
    "tokens": "wte",
    "positions": "wpe",
    "attention_norm": "h.{}.ln_1",
    **dict.fromkeys(("query", "key", "value"), "h.{}.attn.c_attn"),
    "output": "h.{}.attn.c_proj",
    "ffn_norm": "h.{}.ln_2",
    "up": "h.{}.mlp.c_fc",
    "down": "h.{}.mlp.c_proj",
    "final_norm": "ln_f",
}


def open_gpt2(source: Source, config: dict[str, Any], tensors: dict[str, Callable[[], Tensor]]) -> StoredModel:
    if path := source.find("tokenizer.json"):
        description = path.read_text("utf-8")
    else:
        files = (str(source.path(file)) for file in ("vocab.json", "merges.txt"))
        description = tokenizers.ByteLevelBPETokenizer(*files).to_str()
    tokenizer, hidden = Gpt2Tokenizer.from_json(description), config["n_embd"]
    size = ModelConfig(
        config["n_layer"], hidden, config["n_head"], config.get("n_inner"), config["n_positions"], architecture="gpt2"
    )

    def read(name: str) -> Tensor:
        if name == "types.weight":  # GPT-2 has none
            return torch.zeros(2, hidden)
        tensor = read_renamed(name, _GPT2, tensors, tokenizer.size)
        if name.startswith("blocks.") and tensor.ndim == 2:
            tensor = tensor.T  # its matrices are [in, out]
        layer, fused = name.split(".")[-2], ("query", "key", "value")
        return tensor.chunk(3)[fused.index(layer)].clone() if layer in fused else tensor

    return StoredModel(starting_spec(size, tokenizer.size), tokenizer, read)
