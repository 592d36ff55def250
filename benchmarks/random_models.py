"""Writes a random model of a real one's shape in Hugging Face's format, in bf16, without ever holding it whole."""

import json
import math
from pathlib import Path

import tokenizers
import torch
from safetensors.torch import save_file

from megaplato.model.wrapped.structure import structure_of

_LLAMA = {
    **{"model_type": "llama", "vocab_size": 128256, "num_key_value_heads": 8, "max_position_embeddings": 131072},
    **{"rope_theta": 500000.0, "dtype": "bfloat16", "bos_token_id": 0, "eos_token_id": 0},
}
_SIZES = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "tie_word_embeddings"
CONFIGS = {
    "Llama 3.2 1B": _LLAMA | dict(zip(_SIZES, (2048, 8192, 16, 32, True), strict=True)),
    "Llama 3.2 3B": _LLAMA | dict(zip(_SIZES, (3072, 8192, 28, 24, True), strict=True)),
    "Llama 3.1 8B": _LLAMA | dict(zip(_SIZES, (4096, 14336, 32, 32, False), strict=True)),
}
QWEN3_0_6B = {
    **dict(zip(_SIZES, (1024, 3072, 28, 16, True), strict=True)),
    **{"model_type": "qwen3", "vocab_size": 151936, "num_key_value_heads": 8, "max_position_embeddings": 40960},
    **{"head_dim": 128, "rope_theta": 1000000.0, "dtype": "bfloat16", "bos_token_id": 0, "eos_token_id": 0},
}
_END = "<|im_end|>"
_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def write_random_model(config: dict[str, object], folder: Path) -> None:
    """Writes the model. Each tensor has its own file and repeats one block of random numbers. A token is a byte."""
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    block = (0.02 * torch.randn(1_000_003, generator=torch.Generator().manual_seed(0))).bfloat16()
    files = {}
    for number, (name, shape) in enumerate(structure_of(json.dumps(config)).shapes.items()):
        size = math.prod(shape)
        tensor = block.repeat(math.ceil(size / len(block)))[:size].view(shape)
        files[name] = f"model-{number:05}.safetensors"
        save_file({name: tensor if len(shape) > 1 else tensor + 1}, folder / files[name])
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))

    bytes_ = tokenizers.pre_tokenizers.ByteLevel
    tokens = [_END, "<|im_start|>", *sorted(bytes_.alphabet())]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({token: index for index, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = bytes_(add_prefix_space=False), tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(tokens[:2])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": _END, "chat_template": _TEMPLATE}))
