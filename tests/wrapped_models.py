"""Small random models of the families that are wrapped, as transformers saves them. Their windows are 6 tokens."""

import tempfile
from itertools import islice
from pathlib import Path

import tokenizers
import torch

from chat_models import SPECIAL, TEMPLATES, _description
from jobs import Run
from megaplato.ingest.chitchat import read_chitchat
from megaplato.ingest.preparing.prepare import prepare
from megaplato.interop.hugging_face import open_hugging_face
from megaplato.storage.model_folder import write_model

_SIZES = {
    **{"vocab_size": 512, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "max_position_embeddings": 512},
    **{"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0},
}
_WINDOWED = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
# By a name for tests: the model type, and what it has beside _SIZES.
FAMILIES = {
    "qwen3.5": (
        "qwen3_5_text",
        {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2, "linear_num_value_heads": 4}
        | {"linear_key_head_dim": 8, "linear_value_head_dim": 8},
    ),
    "gemma2": ("gemma2", _WINDOWED | {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 3.0}),
    "gemma3": ("gemma3_text", _WINDOWED | {"query_pre_attn_scalar": 24}),
    "gemma4": (
        "gemma4_text",
        {"num_hidden_layers": 4, "sliding_window": 6, "layer_types": 2 * _WINDOWED["layer_types"]}
        | {"global_head_dim": 32, "num_kv_shared_layers": 2, "final_logit_softcapping": 3.0}
        | {"vocab_size_per_layer_input": 512, "hidden_size_per_layer_input": 8},
    ),
    "mistral": ("mistral", {"sliding_window": 6}),
    "phi3": ("phi3", {"sliding_window": 6, "head_dim": 8, "original_max_position_embeddings": 512}),
    "gpt-oss": ("gpt_oss", _WINDOWED | {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "qwen3-moe": ("qwen3_moe", _EXPERTS | {"num_experts": 4, "mlp_only_layers": [0]}),
    "lfm2": ("lfm2", {"full_attn_idxs": [1], "head_dim": 8, "block_auto_adjust_ff_dim": False}),
    "ernie4.5": ("ernie4_5", {}),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2}),
    "granite": ("granite", {"embedding_multiplier": 3.0, "attention_multiplier": 0.1, "logits_scaling": 2.0}),
    "mamba2": ("mamba2", {"num_heads": 4, "state_size": 8, "n_groups": 1, "chunk_size": 16}),
}
MULTIMODAL = {
    "gemma3": (
        "gemma3",
        {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2},
    ),
    "qwen3.5": ("qwen3_5", {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}),
}


def save_wrapped(family, folder, dtype=torch.float32, multimodal=False, noise=0.15, **changed):
    """`family` is one of FAMILIES, or any other model type."""
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedTokenizerFast

    kind, own = FAMILIES.get(family, (family, {}))
    config = AutoConfig.for_model(kind, **_SIZES | own | changed)
    torch.manual_seed(0)
    if multimodal:
        kind, vision = MULTIMODAL[family]
        config = AutoConfig.for_model(kind, text_config=config.to_dict(), vision_config=vision)
    model = (AutoModelForImageTextToText if multimodal else AutoModelForCausalLM).from_config(config)
    for tensor in {id(each): each for each in model.state_dict(keep_vars=True).values()}.values():
        if tensor.is_floating_point():
            tensor.data += noise * torch.randn_like(tensor)  # gains and biases too, which would otherwise be 1 and 0
    model.to(dtype).save_pretrained(folder)
    inner = tokenizers.Tokenizer.from_str(_description(tuple(SPECIAL)))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=inner, chat_template=TEMPLATES["qwen2"], eos_token=SPECIAL[0])
    tokenizer.save_pretrained(folder)
    return folder


def their_model(folder, dtype=torch.float32):
    """The untouched model, with its plain attention: its others have no soft cap."""
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, attn_implementation="eager")


def wrapped_run(source, folder):
    """Imports `source` and prepares chats in `folder`, once. Returns a new small run from those."""
    if not (folder / "corpus").exists():
        write_model(model := open_hugging_face(str(source)), folder / "start")
        prepare({"train": islice(read_chitchat(), 1500)}, folder / "corpus", model.tokenizer)
    run = Run(folder / "corpus", Path(tempfile.mkdtemp(dir=folder)))
    run.arguments = [each for each in run.arguments if not each.startswith(("model.", "data.max"))]
    run.arguments += [f"init.path={folder / 'start'}", "init.inherit=[architecture,data]", "data.max_context=32"]
    run.arguments += ["train.precision=fp32", "train.batch_tokens=300", "valid.samples=6"]
    run.arguments.append("train.lr=3e-4")  # at more, one process parts from itself with other micro-batches
    return run
