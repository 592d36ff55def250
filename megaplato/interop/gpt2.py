"""Imports and exports GPT-2, as a starting point for a generator.

Its tensors differ from megaplato's in three ways. Its matrices are [inputs, outputs]. One layer, `c_attn`, makes the
query, the key and the value side by side. And it has no token type embedding.
"""

from collections import defaultdict
from functools import partial

import torch
from torch import Tensor

from megaplato.config import ModelConfig, ObjectiveConfig
from megaplato.data.sample import RESPONSE
from megaplato.interop.chat_template import open_chat
from megaplato.interop.family import (
    MIN_CHAT_POSITIONS,
    MIN_POSITIONS,
    ExportedModel,
    ModelFamily,
    RenamedTensors,
    embedding_rows,
    starting_spec,
)
from megaplato.interop.tokenizer_files import reading_tokenizer
from megaplato.model.llama_terms import hf_name
from megaplato.model.spec import ModelSpec
from megaplato.model.weights import StoredModel
from megaplato.objectives.building import model_from
from megaplato.storage.hub import ModelFiles, TensorReaders
from megaplato.storage.json_config import JsonConfig
from megaplato.text.tokenizers import Tokenizer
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
_VOCABULARY = "vocab.json", "merges.txt"


def _open(source: ModelFiles, config: JsonConfig) -> StoredModel:
    tensors, size = _tensors(source), _size(config, MIN_POSITIONS)
    with reading_tokenizer(source, config, *_VOCABULARY) as loaded:
        tokenizer = Gpt2Tokenizer.from_json(loaded.description.decode())
    return _model(tensors, starting_spec(size, embedding_rows(config, tokenizer)), tokenizer)


def _open_for_threads(source: ModelFiles, config: JsonConfig) -> StoredModel:
    tensors, size = _tensors(source), _size(config, MIN_CHAT_POSITIONS)
    with reading_tokenizer(source, config, *_VOCABULARY) as loaded:
        tokenizer, layout = open_chat(source, config, loaded, size.positions or 0)
    return _model(tensors, ModelSpec.of(size, layout, embedding_rows(config, tokenizer), ObjectiveConfig()), tokenizer)


def _tensors(source: ModelFiles) -> TensorReaders:
    """Returns the tensors without the prefix that their names have if GPT-2 was saved with its head."""
    return {name.removeprefix("transformer."): reader for name, reader in source.tensors().items()}


def _size(config: JsonConfig, min_positions: int) -> ModelConfig:
    return ModelConfig(
        layers=config.layers("n_layer"),
        hidden=config.size("n_embd"),
        heads=config.heads("n_head", "n_embd"),
        ffn=config.optional_size("n_inner"),
        positions=config.size("n_positions", least=min_positions),
        architecture="gpt2",
    )


def _model(tensors: TensorReaders, spec: ModelSpec, tokenizer: Tokenizer) -> StoredModel:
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


def _export(model: StoredModel) -> ExportedModel:
    spec = model.spec
    if not spec.tied_head or spec.query_width != spec.hidden or spec.key_width != spec.hidden:
        raise ValueError("its heads, or its output layer, are not shaped as GPT-2's")
    ours = defaultdict(list)  # megaplato's parameter names, for each of GPT-2's tensors
    for name in model.shapes.keys() - {"types.weight"}:
        ours[f"transformer.{hf_name(name, _MODULES)}"].append(name)

    def read(names: list[str]) -> Tensor:
        if len(names) > 1:
            names = sorted(names, key=lambda name: _THIRDS_OF_C_ATTN.index(name.split(".")[-2]))
        tensor = torch.cat([model.read(name) for name in names])
        if names == ["positions.weight"] and spec.types:  # every token of a thread has the same type
            return tensor + model.read("types.weight")[RESPONSE]
        return tensor.T if names[0].startswith("blocks.") and tensor.ndim == 2 else tensor

    config = {
        "architectures": ["GPT2LMHeadModel"],
        "n_layer": spec.layers,
        "n_embd": spec.hidden,
        "n_head": spec.heads,
        "n_inner": spec.ffn,
        "n_positions": spec.positions,
        "n_ctx": spec.positions,
        "layer_norm_epsilon": spec.traits.eps,
    }
    return ExportedModel(config, {theirs: partial(read, names) for theirs, names in sorted(ours.items())})


GPT2 = ModelFamily(
    model_type="gpt2",
    assumed={
        "activation_function": "gelu_new",
        "layer_norm_epsilon": 1e-5,
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
        "tie_word_embeddings": True,
    },
    openers={"plato2": _open, "thread": _open_for_threads},
    size=partial(_size, min_positions=MIN_CHAT_POSITIONS),
    export=_export,
)
