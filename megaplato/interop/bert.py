"""BERT."""

import json
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import tokenizers
from torch import Tensor

from megaplato.config import ModelConfig, ObjectiveConfig
from megaplato.interop.family import read_renamed, starting_spec
from megaplato.interop.hub import Source
from megaplato.model.weights import StoredModel
from megaplato.text.tokenizers.hugging_face import BertTokenizer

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


def open_bert(source: Source, config: dict[str, Any], tensors: dict[str, Callable[[], Tensor]]) -> StoredModel:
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
    return StoredModel(
        starting_spec(size, tokenizer.size), tokenizer, lambda name: read_renamed(name, _BERT, tensors, tokenizer.size)
    )


def bert_evaluator(bert: StoredModel) -> StoredModel:
    """BERT's next-sentence head is stage 2.2's coherence head, with its two classes the other way round."""

    def read(name: str) -> Tensor:
        return bert.weights(name).flip(0) if name.startswith("coherence.classes") else bert.weights(name)

    return StoredModel(replace(bert.spec, objective=ObjectiveConfig("coherence")), bert.tokenizer, read)
