"""Opens any causal model that transformers has, for the wrapped backbone. A multimodal one gives its text model."""

import json
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from megaplato.config import ModelConfig, ObjectiveConfig, SampleLayout
from megaplato.errors import UserError
from megaplato.interop.chat_template import open_chat
from megaplato.interop.family import MIN_CHAT_POSITIONS, check_stored_tensor, embedding_rows
from megaplato.interop.tokenizer_files import reading_tokenizer
from megaplato.model.spec import ModelSpec, WrappedConfig
from megaplato.model.weights import StoredModel
from megaplato.model.wrapped.conversion import module_tensors
from megaplato.model.wrapped.meta_model import load_hf_config
from megaplato.model.wrapped.structure import structure_of
from megaplato.storage.hub import ModelFiles
from megaplato.storage.json_config import JsonConfig

_UNLIMITED_POSITIONS = 2**17  # for a recurrent model, which states no limit
_OVERFLOWS_FP16 = "gemma3_text", "gemma3n_text"  # known to overflow fp16, so plans allow for that from the start


def open_wrapped(source: ModelFiles, config: JsonConfig) -> StoredModel:
    spec = wrapped_spec(config)
    assert spec.wrapped
    with reading_tokenizer(source, config, "tokenizer.model") as loaded:
        tokenizer, layout = open_chat(source, config, loaded, spec.positions)
    embedding_rows(config, tokenizer, spec.vocab_size)
    structure, readers = spec.structure, module_tensors(spec.wrapped.config, source.tensors())

    # Whatever its config says, transformers does not tie a head that is stored with other values than the embedding's.
    embedding, *others = (readers[name] for name in structure.names[structure.head] if name in readers)
    if any(other is not embedding and not torch.equal(embedding(), other()) for other in others):
        untied = WrappedConfig.of(json.loads(spec.wrapped.config) | {"tie_word_embeddings": False})
        spec, structure = replace(spec, wrapped=untied, tied_head=False), structure_of(untied.config)

    def read(name: str) -> Tensor:
        tensor = readers[name]()
        if name not in structure.fixed:
            check_stored_tensor(tensor, name)
        return tensor

    return StoredModel(replace(spec, sample_layout=layout), tokenizer, structure.shapes, read, home=source.home())


def wrapped_spec(config: JsonConfig) -> ModelSpec:
    """Returns a wrapped model's spec from config.json alone, and so with the default sample layout."""
    values = _text_part(config)
    wrapped = WrappedConfig.of(values, fits_fp16=values["model_type"] not in _OVERFLOWS_FP16)
    structure, text = structure_of(wrapped.config), load_hf_config(wrapped.config)
    settings = {key: vars(text).get(stored) for key, stored in text.attribute_map.items()} | vars(text)

    def size(*keys: str, default: int) -> int:
        return next((value for value in map(settings.get, keys) if type(value) is int and value > 0), default)

    vocab_size, hidden = structure.shapes[structure.head]
    heads = size("num_attention_heads", default=1)
    kv_heads = size("num_key_value_heads", default=heads)
    sizes = ModelConfig(
        layers=structure.layer_count,
        hidden=hidden,
        heads=heads,
        kv_heads=heads if heads % kv_heads else kv_heads,
        head_size=size("head_dim", default=max(1, hidden // heads)),
        ffn=size("intermediate_size", "moe_intermediate_size", default=4 * hidden),
        positions=_positions(text, config),
        types=0,
        tied_head=structure.has_tied_head,
    )
    return ModelSpec.of(sizes, SampleLayout(), vocab_size, ObjectiveConfig()).describing(wrapped)


def _text_part(config: JsonConfig) -> dict[str, Any]:
    from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING, __version__

    kind = config.required("model_type")
    if not isinstance(kind, str) or kind not in CONFIG_MAPPING:
        own_code = " Its own code is never run." if config.get("auto_map") else ""
        raise UserError(
            f"{config.path} has the model_type {kind}, which transformers {__version__} does not have.{own_code} "
            "Upgrade transformers, or choose another model."
        )
    values = without_code(dict(config.items()))
    try:
        whole = load_hf_config(json.dumps(values))
    except Exception as error:  # each model checks its config in its own way
        raise UserError(f"transformers refuses {config.path}: {' '.join(str(error).split())[:300]}") from None
    text = getattr(whole, "text_config", None) or whole
    if whole.is_encoder_decoder or type(text) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise UserError(
            f"{config.path} has the model_type {kind}, for which transformers has no causal language model. Choose a "
            "model that writes text from left to right, with no encoder."
        )
    if text is whole:
        return values
    part = without_code(json.loads(text.to_json_string(use_diff=False)))
    outer = {key: values[key] for key in ("tie_word_embeddings", "dtype", "torch_dtype") if key in values}
    return part | outer | {"architectures": [MODEL_FOR_CAUSAL_LM_MAPPING[type(text)].__name__]}


def without_code(values: dict[str, Any]) -> dict[str, Any]:
    """Returns the config without the keys that name code to fetch, or the folder that the model was saved from."""
    return {
        key: without_code(value) if isinstance(value, dict) else value
        for key, value in values.items()
        if key == "__float__" or not (key.startswith("_") or key.endswith("_implementation") or key == "auto_map")
    }


def _positions(text: Any, config: JsonConfig) -> int:
    """Returns the longest sequence that the model may be given.

    LongRoPE changes every token's angles once any token in a forward pass is past the original length, so it is limited
    to that length.
    """
    positions = getattr(text, "max_position_embeddings", None) or _UNLIMITED_POSITIONS
    rope = getattr(text, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        positions = rope["original_max_position_embeddings"]
    if positions < MIN_CHAT_POSITIONS:
        raise UserError(f"{config.path} allows {positions} positions, and a chat needs {MIN_CHAT_POSITIONS}.")
    return positions
