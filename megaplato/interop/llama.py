"""Imports and exports Llama (with SmolLM2), Qwen2 and Qwen3, which share tensor names and most of their config."""

from dataclasses import replace
from functools import partial
from typing import Any

from megaplato.config import ModelConfig, ObjectiveConfig, RopeConfig
from megaplato.config_checks import value_problems
from megaplato.errors import UserError
from megaplato.interop.chat_template import open_chat
from megaplato.interop.family import (
    MIN_CHAT_POSITIONS,
    ExportedModel,
    ModelFamily,
    RenamedTensors,
    embedding_rows,
)
from megaplato.interop.tokenizer_files import reading_tokenizer
from megaplato.model.llama_terms import CLASSES, LLAMA3_KEYS, MODULES, config_of, hf_name
from megaplato.model.spec import ModelSpec, architecture_conflicts
from megaplato.model.weights import StoredModel
from megaplato.objectives.building import model_from
from megaplato.storage.hub import ModelFiles, TensorReaders
from megaplato.storage.json_config import JsonConfig

_ASSUMED = {"hidden_act": "silu", "mlp_bias": False, "use_sliding_window": False, "partial_rotary_factor": 1}


def _open(source: ModelFiles, config: JsonConfig) -> StoredModel:
    size = _size(config)
    with reading_tokenizer(source, config, "tokenizer.model") as loaded:
        tokenizer, layout = open_chat(source, config, loaded, size.positions or 0)
    spec = ModelSpec.of(size, layout, embedding_rows(config, tokenizer), ObjectiveConfig())
    # A model that was saved without its head has no prefix on its names.
    tensors = {
        name if name.startswith(("model.", "lm_head.")) else f"model.{name}": reader
        for name, reader in source.tensors().items()
    }
    return model_from(spec, tokenizer, RenamedTensors(tensors, MODULES, spec).read)


def _size(config: JsonConfig) -> ModelConfig:
    architecture = config.required("model_type")
    head_size = config.optional_size("head_dim") or (128 if architecture == "qwen3" else None)
    heads = config.size("num_attention_heads") if head_size else config.heads("num_attention_heads", "hidden_size")
    size = ModelConfig(
        layers=config.layers("num_hidden_layers"),
        hidden=config.size("hidden_size"),
        heads=heads,
        ffn=config.size("intermediate_size"),
        positions=config.size("max_position_embeddings", least=MIN_CHAT_POSITIONS),
        architecture=architecture,
        kv_heads=config.optional_size("num_key_value_heads"),
        head_size=head_size,
        tied_head=config.flag("tie_word_embeddings", default=False),
        attention_bias=architecture != "qwen2" and config.flag("attention_bias", default=False),  # Qwen2 ignores it
        norm_eps=config.number("rms_norm_eps", default=1e-6),
        rope=_rope(config),
    )
    if heads % (size.kv_heads or 1):
        raise UserError(f"In {config.path}, num_key_value_heads must divide num_attention_heads.")
    if problems := [*value_problems(size, "model."), *architecture_conflicts(size)]:
        raise UserError(f"{config.path} describes no model that can be built: {problems[0]}")
    return size


def _rope_settings(config: JsonConfig) -> tuple[JsonConfig, str]:
    """Returns the RoPE settings and their type. transformers 5 writes rope_parameters, and older ones rope_scaling."""
    given = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    return given, given.get("rope_type") or given.get("type") or "default"


def _suits(config: JsonConfig) -> bool:
    rope, kind = _rope_settings(config)
    return (
        all(config.get(key, assumed) == assumed for key, assumed in _ASSUMED.items())
        and all(each == "full_attention" for each in config.get("layer_types") or ())
        and kind in ("default", "llama3")
        and rope.get("partial_rotary_factor", 1) == 1
    )


def _rope(config: JsonConfig) -> RopeConfig:
    given, kind = _rope_settings(config)
    rope = RopeConfig(theta=given.number("rope_theta", default=config.number("rope_theta", default=10_000.0)))
    if kind == "default":
        return rope
    scaling: dict[str, Any] = {ours: given.number(theirs) for ours, theirs in LLAMA3_KEYS.items()}
    return replace(rope, **scaling | {"original_positions": int(scaling["original_positions"])})


def _export(model: StoredModel) -> ExportedModel:
    spec = model.spec
    if spec.types or (spec.attention_bias and spec.architecture == "qwen2"):
        extra = "a token type embedding" if spec.types else "a bias on attention's output"
        raise ValueError(f"it has {extra}, and transformers' {spec.architecture} has none")
    tensors: TensorReaders = {hf_name(name, MODULES): partial(model.read, name) for name in model.shapes}
    return ExportedModel(config_of(spec), tensors)


LLAMA, QWEN2, QWEN3 = (
    ModelFamily(
        model_type=name,
        assumed={},
        suits=_suits,
        size=_size,
        openers={"thread": _open},
        export=_export,
    )
    for name in CLASSES
)
