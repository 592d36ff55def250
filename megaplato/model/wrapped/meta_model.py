"""Builds transformers' causal model with no weights. Only classes that come with transformers are ever run."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import nn

from megaplato.errors import UserError


def load_hf_config(text: str) -> Any:
    """Returns transformers' config for the content of a config.json."""
    from transformers import AutoConfig

    with TemporaryDirectory() as folder:  # its reader of files corrects old configs, and its constructors do not
        Path(folder, "config.json").write_text(text)
        return AutoConfig.from_pretrained(folder, trust_remote_code=False, local_files_only=True)


def build_meta_model(text: str) -> Any:
    """Returns the model of a config.json, with its own plain attention, in float32 and on the meta device.

    It stays in evaluation mode, also in training. Its dropout and its routers' noise would draw from torch's global
    generator, and so make a run depend on its ranks and on where it was resumed.
    """
    from transformers import AutoModelForCausalLM

    try:
        config = load_hf_config(text)
        if getattr(config, "output_router_logits", False):  # for a balancing loss, which shared tokens would change
            config.output_router_logits = False
        with torch.device("meta"):
            return AutoModelForCausalLM.from_config(
                config, attn_implementation="eager", dtype=torch.float32, trust_remote_code=False
            ).eval()
    except Exception as error:  # each model checks its config in its own way
        raise UserError(
            f"transformers cannot build this {json.loads(text).get('model_type')} model "
            f"({' '.join(str(error).split())[:300]}). Check its config.json, or upgrade transformers."
        ) from None


def compute_buffers(network: Any) -> None:
    """Gives values, on the CPU, to the buffers that no file holds, such as RoPE's frequencies."""
    stored = network.state_dict().keys()
    with torch.device("cpu"):
        for name, buffer in list(network.named_buffers(remove_duplicate=False)):
            if name not in stored:
                setattr(*owner_of(network, name), torch.zeros_like(buffer, device="cpu"))
        network.initialize_weights()  # as from_pretrained does. On the meta device it does nothing to the rest


def owner_of(network: nn.Module, name: str) -> tuple[nn.Module, str]:
    """Returns the module that holds a tensor, and the tensor's attribute there."""
    path, _, attribute = name.rpartition(".")
    return network.get_submodule(path), attribute
