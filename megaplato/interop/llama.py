"""Llama, with SmolLM2, and Qwen2 and Qwen3. They share their tensors' names and nearly all of their config."""

from dataclasses import replace
from functools import partial
from typing import Any

from megaplato.config import ModelConfig, ObjectiveConfig, RopeConfig
from megaplato.config_checks import value_problems
from megaplato.errors import UserError
from megaplato.interop.chat_template import open_chat
from megaplato.interop.family import (
    LEAST_CHAT_POSITIONS,
    Exported,
    Family,
    RenamedTensors,
    embedding_rows,
    their_name,
)
from megaplato.interop.tokenizer_files import reading_tokenizer
from megaplato.model.spec import ModelSpec, architecture_conflicts
from megaplato.model.weights import StoredModel
from megaplato.objectives.building import model_from
from megaplato.storage.hub import Source, TensorReaders
from megaplato.storage.json_config import JsonConfig

_MODULES = {
    "tokens": "model.embed_tokens",
    "attention_norm": "model.layers.{}.input_layernorm",
    "query": "model.layers.{}.self_attn.q_proj",
    "key": "model.layers.{}.self_attn.k_proj",
    "value": "model.layers.{}.self_attn.v_proj",
    "query_norm": "model.layers.{}.self_attn.q_norm",
    "key_norm": "model.layers.{}.self_attn.k_norm",
    "output": "model.layers.{}.self_attn.o_proj",
    "ffn_norm": "model.layers.{}.post_attention_layernorm",
    "gate": "model.layers.{}.mlp.gate_proj",
    "up": "model.layers.{}.mlp.up_proj",
    "down": "model.layers.{}.mlp.down_proj",
    "final_norm": "model.norm",
    "unembedding": "lm_head",
}
_CLASSES = {"llama": "LlamaForCausalLM", "qwen2": "Qwen2ForCausalLM", "qwen3": "Qwen3ForCausalLM"}
_LLAMA3_KEYS = {  # by the fields of RopeConfig
    "factor": "factor",
    "original_positions": "original_max_position_embeddings",
    "low_frequency": "low_freq_factor",
    "high_frequency": "high_freq_factor",
}


def _open(source: Source, config: JsonConfig) -> StoredModel:
    size = _size(config)
    with reading_tokenizer(source, config, "tokenizer.model") as loaded:
        tokenizer, layout = open_chat(source, config, loaded, size.positions or 0)
    spec = ModelSpec.of(size, layout, embedding_rows(config, tokenizer), ObjectiveConfig())
    # A model that was saved without its head has no prefix on its names.
    tensors = {
        name if name.startswith(("model.", "lm_head.")) else f"model.{name}": reader
        for name, reader in source.tensors().items()
    }
    return model_from(spec, tokenizer, RenamedTensors(tensors, _MODULES, spec).read)


def _size(config: JsonConfig) -> ModelConfig:
    architecture = config.required("model_type")
    if other := [kind for kind in config.get("layer_types") or () if kind != "full_attention"]:
        raise UserError(f"{config.path} has layers of the type {other[0]}, and only full_attention can be imported.")
    head_size = config.optional_size("head_dim") or (128 if architecture == "qwen3" else None)
    heads = config.size("num_attention_heads") if head_size else config.heads("num_attention_heads", "hidden_size")
    size = ModelConfig(
        layers=config.layers("num_hidden_layers"),
        hidden=config.size("hidden_size"),
        heads=heads,
        ffn=config.size("intermediate_size"),
        positions=config.size("max_position_embeddings", least=LEAST_CHAT_POSITIONS),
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


def _rope(config: JsonConfig) -> RopeConfig:
    """transformers 5 writes rope_parameters. Earlier versions write rope_theta and rope_scaling."""
    given = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    kind = given.get("rope_type") or given.get("type") or "default"
    if kind not in ("default", "llama3"):
        raise UserError(f"{config.path} scales RoPE by the method {kind}, and only llama3's can be imported.")
    if given.get("partial_rotary_factor", 1) != 1:
        raise UserError(f"{config.path} has a partial_rotary_factor, and only whole heads can be turned.")
    rope = RopeConfig(theta=given.number("rope_theta", default=config.number("rope_theta", default=10_000.0)))
    if kind == "default":
        return rope
    scaling: dict[str, Any] = {ours: given.number(theirs) for ours, theirs in _LLAMA3_KEYS.items()}
    return replace(rope, **scaling | {"original_positions": int(scaling["original_positions"])})


def _export(model: StoredModel) -> Exported:
    spec = model.spec
    if spec.types or (spec.attention_bias and spec.architecture == "qwen2"):
        extra = "a table of token types" if spec.types else "a bias on attention's output"
        raise ValueError(f"it has {extra}, and transformers' {spec.architecture} has none")
    tensors: TensorReaders = {their_name(name, _MODULES): partial(model.read, name) for name in model.shapes}
    return Exported(_config_of(spec), tensors)


def _config_of(spec: ModelSpec) -> dict[str, Any]:
    scaling = None
    if spec.rope.factor != 1:
        scaling = {"rope_type": "llama3", **{theirs: getattr(spec.rope, ours) for ours, theirs in _LLAMA3_KEYS.items()}}
    return {
        "architectures": [_CLASSES[spec.architecture]],
        "num_hidden_layers": spec.layers,
        "hidden_size": spec.hidden,
        "num_attention_heads": spec.heads,
        "num_key_value_heads": spec.kv_heads,
        "head_dim": spec.head_size,
        "intermediate_size": spec.ffn,
        "max_position_embeddings": spec.positions,
        "hidden_act": "silu",
        "rms_norm_eps": spec.traits.eps,
        "attention_bias": spec.attention_bias,
        "tie_word_embeddings": spec.tied_head,
        # Both forms, since transformers 4 would pass over the new one, and take a theta of 10,000.
        "rope_parameters": {"rope_type": "default", "rope_theta": spec.rope.theta, **(scaling or {})},
        "rope_theta": spec.rope.theta,
        "rope_scaling": scaling,
    }


LLAMA, QWEN2, QWEN3 = (
    Family(
        model_type=name,
        assumed={"hidden_act": "silu", "mlp_bias": False, "use_sliding_window": False, "partial_rotary_factor": 1},
        openers={"thread": _open},
        export=_export,
    )
    for name in _CLASSES
)
