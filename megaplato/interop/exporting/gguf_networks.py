"""Describes a model as one of llama.cpp's architectures, from its config in transformers' terms.

llama.cpp hard-codes much that a config may vary, and would load such a model and compute something else. So each
function here raises ValueError, with the reason, for whatever it cannot pass on. tests/interop/test_gguf_runners.py
compares every family with the real program.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from megaplato.config import RopeConfig
from megaplato.interop.exporting.model_card import family_name
from megaplato.model.llama_terms import LLAMA3_KEYS
from megaplato.model.rotary import rope_cos_sin
from megaplato.model.spec import ModelSpec
from megaplato.model.wrapped.meta_model import load_hf_config

HfConfig = dict[str, Any]

# Maps transformers' names to GGUF's, both without a layer's prefix. Several names split a tensor's rows equally.
_NAMES = {
    "model.embed_tokens.weight": "token_embd.weight",
    "model.norm.weight": "output_norm.weight",
    "lm_head.weight": "output.weight",
    "input_layernorm.weight": "attn_norm.weight",
    "self_attn.q_proj.weight": "attn_q.weight",
    "self_attn.k_proj.weight": "attn_k.weight",
    "self_attn.v_proj.weight": "attn_v.weight",
    "self_attn.q_norm.weight": "attn_q_norm.weight",
    "self_attn.k_norm.weight": "attn_k_norm.weight",
    "self_attn.o_proj.weight": "attn_output.weight",
    "post_attention_layernorm.weight": "ffn_norm.weight",
    "mlp.gate_proj.weight": "ffn_gate.weight",
    "mlp.up_proj.weight": "ffn_up.weight",
    "mlp.down_proj.weight": "ffn_down.weight",
}
_QKV_BIASES = {f"self_attn.{each}_proj.bias": f"attn_{each}.bias" for each in "qkv"}
_POST_NORM = {"post_attention_layernorm.weight": "post_attention_norm.weight"}


@dataclass(frozen=True)
class GgufNetwork:
    architecture: str
    keys: dict[str, Any]  # GGUF metadata, without the architecture's prefix
    names: dict[str, str]  # as in _NAMES
    # Converts a tensor, given with its name without the layer's prefix, to what llama.cpp reads.
    change: Callable[[str, Tensor], Tensor] = lambda _name, tensor: tensor
    extras: dict[str, Tensor] = field(default_factory=dict)  # tensors that the model lacks, by GGUF's names

    @property
    def context(self) -> int:
        return self.keys["context_length"]


def network_of(spec: ModelSpec) -> GgufNetwork:
    """Returns the llama.cpp architecture that computes this model. It reads no weights."""
    family = family_name(spec)
    if family not in _FAMILIES:
        raise ValueError(f"its architecture is {family}, and only {', '.join(_FAMILIES)} are written")
    if spec.wrapped:
        return _FAMILIES[family](spec, load_hf_config(spec.wrapped.config).to_dict())  # with its defaults filled in
    if spec.types or spec.roles:
        raise ValueError(f"it has a {'role' if spec.roles else 'token type'} embedding, which llama.cpp's models lack")
    wrapped = spec.as_wrapped().wrapped
    assert wrapped
    return _FAMILIES[family](spec, json.loads(wrapped.config))


def _require(config: HfConfig, **values: Any) -> None:
    """Raises ValueError unless each key has the given value. A key that is absent or null passes."""
    for key, value in values.items():
        if config.get(key) not in (None, value):
            raise ValueError(f"it has {key}={config[key]}, where this export needs {value}")


def _sizes(spec: ModelSpec, config: HfConfig, rope: HfConfig) -> dict[str, Any]:
    return {
        "block_count": spec.layers,
        "context_length": spec.positions,
        "vocab_size": spec.vocab_size,
        "embedding_length": spec.hidden,
        "feed_forward_length": spec.ffn,
        "attention.head_count": spec.heads,
        "attention.head_count_kv": spec.kv_heads,
        "attention.key_length": spec.head_size,
        "attention.value_length": spec.head_size,
        "attention.layer_norm_rms_epsilon": float(config["rms_norm_eps"]),
        "rope.dimension_count": int(spec.head_size * rope.get("partial_rotary_factor", 1)),
        "rope.freq_base": float(rope["rope_theta"]),
    }


def _plain(architecture: str, spec: ModelSpec, config: HfConfig, *, may_rotate_part: bool = False) -> GgufNetwork:
    """Returns a network with SwiGLU, unscaled RoPE and no sliding window. A model's window becomes its context."""
    rope = config["rope_parameters"]
    if rope["rope_type"] != "default":
        way = "as Llama 3 does" if rope["rope_type"] == "llama3" else f"by {rope['rope_type']}"
        raise ValueError(f"it scales RoPE {way}, which is not written for llama.cpp's {architecture}")
    _require(config, hidden_act="silu")
    if not may_rotate_part:
        _require(rope, partial_rotary_factor=1)
    keys = _sizes(spec, config, rope)
    if config.get("sliding_window") and "sliding_attention" in config.get("layer_types", ["sliding_attention"]):
        keys["context_length"] = min(spec.positions, config["sliding_window"])
    return GgufNetwork(architecture, keys, _NAMES)


def _with_interleaved_rope(network: GgufNetwork) -> GgufNetwork:
    """Returns the network with its query and key weights permuted for interleaved RoPE.

    transformers pairs each dimension of a head with the one half a head further on. These networks pair neighbours.
    """
    half = network.keys["attention.key_length"] // 2

    def change(name: str, tensor: Tensor) -> Tensor:
        if not name.startswith(("self_attn.q_proj.", "self_attn.k_proj.")):
            return tensor
        return tensor.unflatten(0, (-1, 2, half)).transpose(1, 2).flatten(0, 2)

    return replace(network, change=change)


def _require_square_attention(architecture: str, spec: ModelSpec) -> None:
    if spec.query_width != spec.hidden:
        raise ValueError(
            f"its heads together are not as wide as the model, which llama.cpp's {architecture} takes them to be"
        )


def _llama(spec: ModelSpec, config: HfConfig) -> GgufNetwork:
    rope, extras = config["rope_parameters"], {}
    if rope["rope_type"] == "llama3":
        extras = {"rope_freqs.weight": _rope_divisors(spec, rope)}
        config = config | {"rope_parameters": rope | {"rope_type": "default"}}
    names = _NAMES | _QKV_BIASES | {"self_attn.o_proj.bias": "attn_output.bias"}
    return replace(_with_interleaved_rope(_plain("llama", spec, config)), names=names, extras=extras)


def _rope_divisors(spec: ModelSpec, rope: HfConfig) -> Tensor:
    """Returns what Llama 3's scaling divides each of RoPE's frequencies by. A frequency is its angle at position 1."""
    scaled = RopeConfig(theta=rope["rope_theta"], **{ours: rope[theirs] for ours, theirs in LLAMA3_KEYS.items()})
    cosines, sines = rope_cos_sin(torch.ones(1), replace(spec, rope=scaled))[:, 0]
    return scaled.theta ** -(torch.arange(0, spec.head_size, 2) / spec.head_size) / sines.atan2(cosines)


def _qwen2(spec: ModelSpec, config: HfConfig) -> GgufNetwork:
    _require_square_attention("qwen2", spec)
    return replace(_plain("qwen2", spec, config), names=_NAMES | _QKV_BIASES)


def _smollm3(spec: ModelSpec, config: HfConfig) -> GgufNetwork:
    _require(config, no_rope_layers=[int(number % 4 != 0) for number in range(1, spec.layers + 1)])
    return _with_interleaved_rope(_plain("smollm3", spec, config))


def _granite(spec: ModelSpec, config: HfConfig) -> GgufNetwork:
    network = _with_interleaved_rope(_plain("granite", spec, config))
    scales = {
        "embedding_scale": "embedding_multiplier",
        "residual_scale": "residual_multiplier",
        "attention.scale": "attention_multiplier",
        "logit_scale": "logits_scaling",
    }
    return replace(network, keys=network.keys | {ours: float(config[theirs]) for ours, theirs in scales.items()})


def _granite4(spec: ModelSpec, config: HfConfig) -> GgufNetwork:
    """Describes a dense Granite 4, which has the hybrid's model_type but neither Mamba layers nor experts."""
    _require(config, num_local_experts=0)
    if config["position_embedding_type"] != "rope":
        raise ValueError("it has no RoPE, as the Granites with Mamba's layers have none")
    fused = {
        "shared_mlp.input_linear.weight": "ffn_gate.weight ffn_up.weight",
        "shared_mlp.output_linear.weight": "ffn_down.weight",
    }
    return replace(_granite(replace(spec, ffn=config["shared_intermediate_size"]), config), names=_NAMES | fused)


def _phi3(spec: ModelSpec, config: HfConfig) -> GgufNetwork:
    _require_square_attention("phi3", spec)
    fused = {"self_attn.qkv_proj.weight": "attn_qkv.weight", "mlp.gate_up_proj.weight": "ffn_up.weight"}
    return replace(_plain("phi3", spec, config, may_rotate_part=True), names=_NAMES | fused)


def _layer_types(spec: ModelSpec, period: int, other: str) -> list[str]:
    """Returns the layer types that llama.cpp assumes: the last layer of each period has full attention."""
    return [other if number % period else "full_attention" for number in range(1, spec.layers + 1)]


def _gemma3(spec: ModelSpec, config: HfConfig) -> GgufNetwork:
    rope, local = (config["rope_parameters"][kind] for kind in ("full_attention", "sliding_attention"))
    _require(config, hidden_activation="gelu_pytorch_tanh", layer_types=_layer_types(spec, 6, "sliding_attention"))
    _require(config, attn_logit_softcapping=None, final_logit_softcapping=None, use_bidirectional_attention=False)
    _require(local, rope_type="default", rope_theta=10_000)
    _require(rope, partial_rotary_factor=1)
    keys = _sizes(spec, config, rope) | {"attention.sliding_window": config["sliding_window"]}
    if rope["rope_type"] != "default":
        _require(rope, rope_type="linear")
        keys |= {"rope.scaling.type": "linear", "rope.scaling.factor": float(rope["factor"])}
    # llama.cpp recognises the 27B by its 62 layers, and scales its attention differently. Any difference from the
    # config's scale is folded into the query norm's weight.
    assumed = spec.hidden // spec.heads if spec.layers == 62 else spec.head_size
    correction = (assumed / config["query_pre_attn_scalar"]) ** 0.5

    def change(name: str, tensor: Tensor) -> Tensor:
        if not name.endswith("norm.weight"):
            return tensor
        return (tensor.float() + 1) * (correction if name == "self_attn.q_norm.weight" else 1)

    norms = {
        "pre_feedforward_layernorm.weight": "ffn_norm.weight",
        "post_feedforward_layernorm.weight": "post_ffw_norm.weight",
    }
    return GgufNetwork("gemma3", keys, _NAMES | _POST_NORM | norms, change)


_DELTA_NET = {
    "linear_attn.in_proj_qkv.weight": "attn_qkv.weight",
    "linear_attn.in_proj_z.weight": "attn_gate.weight",
    "linear_attn.in_proj_a.weight": "ssm_alpha.weight",
    "linear_attn.in_proj_b.weight": "ssm_beta.weight",
    "linear_attn.conv1d.weight": "ssm_conv1d.weight",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.norm.weight": "ssm_norm.weight",
    "linear_attn.out_proj.weight": "ssm_out.weight",
}


def _qwen35(spec: ModelSpec, config: HfConfig) -> GgufNetwork:
    key_heads, value_heads = config["linear_num_key_heads"], config["linear_num_value_heads"]
    size = config["linear_key_head_dim"]
    _require(config, layer_types=_layer_types(spec, 4, "linear_attention"), linear_value_head_dim=size)
    network = _plain("qwen35", spec, config, may_rotate_part=True)
    pairs = network.keys["rope.dimension_count"] // 2
    keys = {
        "full_attention_interval": 4,
        # RoPE's pairs are assigned to time, height and width in rotation. For text, all three are the position.
        "rope.dimension_sections": [*(len(range(axis, pairs, 3)) for axis in range(3)), 0],
        "ssm.conv_kernel": config["linear_conv_kernel_dim"],
        "ssm.inner_size": value_heads * size,
        "ssm.state_size": size,
        "ssm.time_step_rank": value_heads,
        "ssm.group_count": key_heads,
    }

    def interleaved(rows: Tensor) -> Tensor:
        """Reorders the value heads. In transformers a key head serves adjacent ones; in llama.cpp, every nth."""
        return rows.unflatten(0, (key_heads, value_heads // key_heads, -1)).transpose(0, 1).flatten(0, 2)

    def change(name: str, tensor: Tensor) -> Tensor:
        match name.split(".")[:2]:
            case ["linear_attn", "in_proj_qkv" | "conv1d"]:
                queries_and_keys, values = tensor.flatten(1).tensor_split([2 * key_heads * size])
                return torch.cat([queries_and_keys, interleaved(values)])
            case ["linear_attn", "in_proj_z" | "in_proj_a" | "in_proj_b" | "dt_bias"]:
                return interleaved(tensor)
            case ["linear_attn", "A_log"]:
                return -interleaved(tensor).float().exp()
            case ["linear_attn", "out_proj"]:
                return interleaved(tensor.T).T
            case ["linear_attn", "norm"]:
                return tensor
        return tensor.float() + 1 if name.endswith("norm.weight") else tensor

    return GgufNetwork("qwen35", network.keys | keys, _NAMES | _POST_NORM | _DELTA_NET, change)


_FAMILIES: dict[str, Callable[[ModelSpec, HfConfig], GgufNetwork]] = {  # by model_type
    "llama": _llama,
    "mistral": _llama,
    "qwen2": _qwen2,
    "qwen3": partial(_plain, "qwen3"),
    "qwen3_5_text": _qwen35,
    "gemma3_text": _gemma3,
    "granite": _granite,
    "granitemoehybrid": _granite4,
    "phi3": _phi3,
    "smollm3": _smollm3,
}
