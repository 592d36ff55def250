"""Our Llama, Qwen2 and Qwen3 in transformers' terms: the names of their tensors, and their config."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from megaplato.model.spec import ModelSpec

MODULES = {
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
CLASSES = {"llama": "LlamaForCausalLM", "qwen2": "Qwen2ForCausalLM", "qwen3": "Qwen3ForCausalLM"}
LLAMA3_KEYS = {  # by the fields of RopeConfig
    "factor": "factor",
    "original_positions": "original_max_position_embeddings",
    "low_frequency": "low_freq_factor",
    "high_frequency": "high_freq_factor",
}


def hf_name(name: str, modules: Mapping[str, str]) -> str:
    """Returns transformers' name for one of megaplato's tensors, by a mapping such as MODULES."""
    module, _, kind = name.rpartition(".")
    layer = ""
    if module.startswith("blocks."):
        _, layer, module = module.split(".")
    return f"{modules[module].format(layer)}.{kind}"


def config_of(spec: "ModelSpec") -> dict[str, Any]:
    scaling = None
    if spec.rope.factor != 1:
        scaling = {"rope_type": "llama3", **{theirs: getattr(spec.rope, ours) for ours, theirs in LLAMA3_KEYS.items()}}
    return {
        "architectures": [CLASSES[spec.architecture]],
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
