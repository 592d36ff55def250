"""Imports BERT, from which the first PLATO starts. Its next-sentence head can serve as a coherence head."""

from dataclasses import replace

from torch import Tensor

from megaplato.config import ModelConfig, ObjectiveConfig
from megaplato.errors import UserError
from megaplato.interop.family import (
    MIN_POSITIONS,
    ModelFamily,
    RenamedTensors,
    embedding_rows,
    starting_spec,
)
from megaplato.interop.tokenizer_files import reading_tokenizer
from megaplato.model.weights import StoredModel
from megaplato.objectives.building import model_from
from megaplato.storage.hub import ModelFiles, TensorReaders
from megaplato.storage.json_config import JsonConfig
from megaplato.text.tokenizers.hugging_face import BertTokenizer

_MODULES = {
    "tokens": "embeddings.word_embeddings",
    "types": "embeddings.token_type_embeddings",
    "positions": "embeddings.position_embeddings",
    "input_norm": "embeddings.LayerNorm",
    "query": "encoder.layer.{}.attention.self.query",
    "key": "encoder.layer.{}.attention.self.key",
    "value": "encoder.layer.{}.attention.self.value",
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


def _open(source: ModelFiles, config: JsonConfig) -> StoredModel:
    return _generator(source, config, _tensors(source))


def _open_evaluator(source: ModelFiles, config: JsonConfig) -> StoredModel:
    """Opens BERT as an evaluator. Its next-sentence head is the coherence head, with the two classes swapped."""
    tensors = _tensors(source)
    if "cls.seq_relationship.weight" not in tensors:
        raise UserError(
            f"{source.name} has no next-sentence head, so it is no evaluator yet. Import it without --evaluator."
        )
    bert = _generator(source, config, tensors)

    def read(name: str) -> Tensor:
        return bert.weights(name).flip(0) if name.startswith("coherence.classes") else bert.weights(name)

    return model_from(replace(bert.spec, objective=ObjectiveConfig("coherence")), bert.tokenizer, read)


def _generator(source: ModelFiles, config: JsonConfig, tensors: TensorReaders) -> StoredModel:
    size = ModelConfig(
        layers=config.layers("num_hidden_layers"),
        hidden=config.size("hidden_size"),
        heads=config.heads("num_attention_heads", "hidden_size"),
        ffn=config.size("intermediate_size"),
        positions=config.size("max_position_embeddings", least=MIN_POSITIONS),
        types=config.size("type_vocab_size", least=2),  # one for the context, and one for the response
        # A BERT that was saved without its masked-LM head has the first PLATO's architecture.
        architecture="bert" if "cls.predictions.bias" in tensors else "plato",
    )
    tokenizer = _tokenizer(source, config)
    spec = starting_spec(size, embedding_rows(config, tokenizer))
    return model_from(spec, tokenizer, RenamedTensors(tensors, _MODULES, spec).read)


def _tensors(source: ModelFiles) -> TensorReaders:
    """Returns the tensors under uniform names: no `bert.` prefix, and weight and bias for old files' gamma and beta."""
    return {
        name.removeprefix("bert.").replace(".gamma", ".weight").replace(".beta", ".bias"): reader
        for name, reader in source.tensors().items()
    }


def _tokenizer(source: ModelFiles, config: JsonConfig) -> BertTokenizer:
    with reading_tokenizer(source, config, "vocab.txt") as loaded:
        return BertTokenizer.from_json(loaded.description.decode())


BERT = ModelFamily(
    model_type="bert",
    assumed={
        "hidden_act": "gelu",
        "layer_norm_eps": 1e-12,
        "position_embedding_type": "absolute",
        "tie_word_embeddings": True,
    },
    openers={"plato2": _open},
    open_evaluator=_open_evaluator,
)
