"""BERT's and GPT-2's weights, as a starting point. They are read as files, without transformers."""

import json
import pickle
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import huggingface_hub
import tokenizers
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from megaplato.config import ModelConfig, ObjectiveConfig, SampleLayout
from megaplato.errors import UserError
from megaplato.model.spec import ModelSpec
from megaplato.model.weights import StoredModel
from megaplato.text.tokenizers.hugging_face import BertTokenizer, Gpt2Tokenizer

_BERT = {
    "tokens": "embeddings.word_embeddings",
    "types": "embeddings.token_type_embeddings",
    "positions": "embeddings.position_embeddings",
    "input_norm": "embeddings.LayerNorm",
    **{name: f"encoder.layer.{{}}.attention.self.{name}" for name in ("query", "key", "value")},
    "output": "encoder.layer.{}.attention.output.dense",
    "attention_norm": "encoder.layer.{}.attention.output.LayerNorm",
    "up": "encoder.layer.{}.intermediate.dense",
    "down": "encoder.layer.{}.output.dense",
    "ffn_norm": "encoder.layer.{}.output.LayerNorm",
    "head": "cls.predictions",
    "head.transform": "cls.predictions.transform.dense",
    "head.norm": "cls.predictions.transform.LayerNorm",
    "coherence.pooler": "pooler.dense",
    "coherence.classes": "cls.seq_relationship",
}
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
# What our layers compute. A config that leaves a key out has this value too.
_ASSUMED: dict[str, dict[str, Any]] = {
    "bert": {"hidden_act": "gelu", "layer_norm_eps": 1e-12, "position_embedding_type": "absolute"},
    "gpt2": {
        "activation_function": "gelu_new",
        "layer_norm_epsilon": 1e-5,
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
    },
}


class _Source:
    """A folder, or a model on the hub, whose files are fetched as they are needed."""

    def __init__(self, name: str) -> None:
        self.name = name

    def find(self, file: str) -> Path | None:
        if Path(self.name).is_dir():
            return Path(self.name, file) if Path(self.name, file).is_file() else None
        try:
            return Path(huggingface_hub.hf_hub_download(self.name, file))
        except huggingface_hub.errors.RemoteEntryNotFoundError:
            return None
        except Exception as error:  # the hub's client and its HTTP library raise many kinds
            reason = str(error).strip().partition("\n")[0]
            raise UserError(f"{self.name} is not a folder, and could not be fetched from the hub: {reason}") from None

    def path(self, file: str) -> Path:
        if (path := self.find(file)) is None:
            raise UserError(f"{self.name} has no {file}.")
        return path


def open_hugging_face(name: str, as_evaluator: bool = False) -> StoredModel:
    source = _Source(name)
    try:
        config = json.loads(source.path("config.json").read_bytes())
        kind = config.get("model_type")
        if kind not in _ASSUMED:
            raise UserError(f"{name} is a model of the type {kind}. Only bert and gpt2 can be imported.")
        for key, assumed in (_ASSUMED[kind] | {"tie_word_embeddings": True}).items():
            if config.get(key, assumed) != assumed:
                raise UserError(f"{name} has {key}={config[key]}, and only {assumed} can be imported.")
        tensors = _tensors(source)
        model = (_bert if kind == "bert" else _gpt2)(source, config, tensors)
    except (pickle.UnpicklingError, SafetensorError, RuntimeError):
        raise UserError(f"The weights of {name} are not a whole file of tensors. Is it a Git LFS pointer?") from None
    except (KeyError, ValueError) as error:
        raise UserError(f"{name} cannot be read ({type(error).__name__}: {error}).") from None
    if as_evaluator and "cls.seq_relationship.weight" not in tensors:
        raise UserError(f"{name} has no next-sentence head, so it is no evaluator yet. Import it without --evaluator.")
    return _evaluator(model) if as_evaluator else model


def _evaluator(bert: StoredModel) -> StoredModel:
    """BERT's next-sentence head is stage 2.2's coherence head, with its two classes the other way round."""

    def read(name: str) -> Tensor:
        return bert.weights(name).flip(0) if name.startswith("coherence.classes") else bert.weights(name)

    return StoredModel(replace(bert.spec, objective=ObjectiveConfig("coherence")), bert.tokenizer, read)


def _tensors(source: _Source) -> dict[str, Callable[[], Tensor]]:
    """Readers, under names without the prefixes and old spellings that vary between saves."""
    readers: dict[str, Callable[[], Tensor]] = {}
    if path := source.find("model.safetensors"):
        file = safe_open(path, "pt")
        readers = {key: partial(file.get_tensor, key) for key in file.keys()}  # noqa: SIM118
    elif path := source.find("pytorch_model.bin"):
        readers = {key: x.clone for key, x in torch.load(path, map_location="cpu", weights_only=True).items()}
    else:
        raise UserError(f"{source.name} has neither model.safetensors nor pytorch_model.bin.")
    return {
        re.sub(r"^(bert|transformer)\.", "", key).replace(".gamma", ".weight").replace(".beta", ".bias"): reader
        for key, reader in readers.items()
    }


def _read(name: str, names: dict[str, str], tensors: dict[str, Callable[[], Tensor]], vocab_size: int) -> Tensor:
    layer, _, kind = name.rpartition(".")
    _, index, layer = layer.split(".") if layer.startswith("blocks.") else ("", "", layer)
    theirs = f"{names[layer].format(index)}.{kind}"
    if theirs not in tensors:
        raise UserError(f"The model has no tensor {theirs}.")
    # Some models pad their token table beyond their tokenizer.
    return tensors[theirs]()[:vocab_size] if layer in ("tokens", "head") else tensors[theirs]()


def _spec(size: ModelConfig, vocab_size: int) -> ModelSpec:
    limit = min(128, (size.positions or 0) // 2)
    return ModelSpec.of(size, SampleLayout(max_context=limit, max_response=limit), vocab_size, ObjectiveConfig())


def _bert(source: _Source, config: dict[str, Any], tensors: dict[str, Callable[[], Tensor]]) -> StoredModel:
    if path := source.find("tokenizer.json"):
        description = path.read_text("utf-8")
    else:
        settings = source.find("tokenizer_config.json")
        lower_case = json.loads(settings.read_bytes()).get("do_lower_case", True) if settings else True
        description = tokenizers.BertWordPieceTokenizer(str(source.path("vocab.txt")), lowercase=lower_case).to_str()
    tokenizer = BertTokenizer.from_json(description)
    size = ModelConfig(
        layers=config["num_hidden_layers"],
        hidden=config["hidden_size"],
        heads=config["num_attention_heads"],
        ffn=config["intermediate_size"],
        positions=config["max_position_embeddings"],
        types=config["type_vocab_size"],
        # Saved without its masked-language head, BERT is the first PLATO's network.
        architecture="bert" if "cls.predictions.bias" in tensors else "plato",
    )
    return StoredModel(_spec(size, tokenizer.size), tokenizer, lambda name: _read(name, _BERT, tensors, tokenizer.size))


def _gpt2(source: _Source, config: dict[str, Any], tensors: dict[str, Callable[[], Tensor]]) -> StoredModel:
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
        tensor = _read(name, _GPT2, tensors, tokenizer.size)
        if name.startswith("blocks.") and tensor.ndim == 2:
            tensor = tensor.T  # its matrices are [in, out]
        layer, fused = name.split(".")[-2], ("query", "key", "value")
        return tensor.chunk(3)[fused.index(layer)].clone() if layer in fused else tensor

    return StoredModel(_spec(size, tokenizer.size), tokenizer, read)
