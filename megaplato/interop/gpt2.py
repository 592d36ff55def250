"""GPT-2, as a starting point for a generator.

Its tensors differ from megaplato's in three ways. Its matrices are [inputs, outputs]. One layer, `c_attn`, makes the
query, the key and the value side by side. And it has no table of token types.
"""

import tokenizers
import torch
from torch import Tensor

from megaplato.config import ModelConfig
from megaplato.interop.family import LEAST_POSITIONS, Family, RenamedTensors, reading_tokenizer, starting_spec
from megaplato.interop.hub import Source
from megaplato.interop.json_config import JsonConfig
from megaplato.model.weights import StoredModel
from megaplato.objectives.building import model_from
from megaplato.text.tokenizers.hugging_face import Gpt2Tokenizer

_MODULES = {
    "tokens": "wte",
    "positions": "wpe",
    "attention_norm": "h.{}.ln_1",
    "query": "h.{}.attn.c_attn",
    "key": "h.{}.attn.c_attn",
    "value": "h.{}.attn.c_attn",
    "output": "h.{}.attn.c_proj",
    "ffn_norm": "h.{}.ln_2",
    "up": "h.{}.mlp.c_fc",
    "down": "h.{}.mlp.c_proj",
    "final_norm": "ln_f",
}
_THIRDS_OF_C_ATTN = ("query", "key", "value")


def _open(source: Source, config: JsonConfig) -> StoredModel:
    # A GPT-2 that was saved with its head has this prefix on its names.
    tensors = {name.removeprefix("transformer."): reader for name, reader in source.tensors().items()}
    size = ModelConfig(
        layers=config.layers("n_layer"),
        hidden=config.size("n_embd"),
        heads=config.heads("n_head", "n_embd"),
        ffn=config.optional_size("n_inner"),
        positions=config.size("n_positions", least=LEAST_POSITIONS),
        architecture="gpt2",
    )
    tokenizer = _tokenizer(source)
    spec = starting_spec(size, tokenizer.size)
    renamed = RenamedTensors(tensors, _MODULES, spec)

    def read(name: str) -> Tensor:
        if name == "types.weight":
            return torch.zeros(spec.types, spec.hidden)  # adds nothing until it is trained
        tensor = renamed.read(name)
        if name.startswith("blocks.") and tensor.ndim == 2:
            tensor = tensor.T
        module = name.split(".")[-2]
        if module in _THIRDS_OF_C_ATTN:
            return tensor.chunk(3)[_THIRDS_OF_C_ATTN.index(module)].clone()
        return tensor

    return model_from(spec, tokenizer, read)


def _tokenizer(source: Source) -> Gpt2Tokenizer:
    path = source.path("tokenizer.json", "vocab.json")
    if path.name == "tokenizer.json":
        with reading_tokenizer(path):
            return Gpt2Tokenizer.from_json(path.read_text("utf-8"))
    merges = source.path("merges.txt")
    with reading_tokenizer(path, merges):
        return Gpt2Tokenizer.from_json(tokenizers.ByteLevelBPETokenizer(str(path), str(merges)).to_str())


GPT2 = Family(
    model_type="gpt2",
    assumed={
        "activation_function": "gelu_new",
        "layer_norm_epsilon": 1e-5,
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
        "tie_word_embeddings": True,
    },
    open=_open,
)
