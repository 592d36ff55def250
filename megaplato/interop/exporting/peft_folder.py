"""Writes a LoRA adapter as a PEFT folder."""

import json
import logging
from pathlib import Path
from typing import Any

import torch

from megaplato.interop.exporting.chat import chat_settings
from megaplato.interop.exporting.folder import write_json, writing_export
from megaplato.interop.exporting.hf import NAMING, write_chat_files
from megaplato.interop.exporting.model_card import model_card
from megaplato.interop.peft_adapter import ADAPTER_CONFIG, ADAPTER_WEIGHTS, BASE_KIND, BASE_NAME, KEY_PREFIX
from megaplato.interop.wrapping import without_code
from megaplato.model.weights import StoredModel
from megaplato.model.wrapped.conversion import TEXT_PART
from megaplato.model.wrapped.meta_model import load_hf_config
from megaplato.storage.bases import frozen_weights
from megaplato.storage.hub import ModelFiles
from megaplato.storage.json_config import JsonConfig
from megaplato.storage.model_folder import MODEL, save_tensors
from megaplato.text.tokenizers.hugging_face import HuggingFaceTokenizer

log = logging.getLogger(__name__)

_CAUSAL = "AutoModelForCausalLM"
_USAGE = """\
```python
from peft import PeftModel
from transformers import {loader}, AutoTokenizer

model = PeftModel.from_pretrained({loader}.from_pretrained({base}), ".")
tokenizer = AutoTokenizer.from_pretrained(".")
messages = [{{"role": "user", "content": "Hi!"}}]
prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
print(tokenizer.decode(model.generate(**prompt, max_new_tokens=100, eos_token_id={ends})[0]))
```"""
_UNNAMED = (
    f"Its base is not on the hub, and an export holds no path, so {BASE_NAME} is null in {ADAPTER_CONFIG}. Programs "
    "that find the base by themselves, such as megaplato, need its folder there. If that is a model folder of "
    "megaplato's, convert it first with `megaplato export --format hf`."
)


def export_peft(model: StoredModel, folder: Path) -> None:
    spec, tokenizer = model.spec, model.tokenizer
    assert spec.lora.base and model.base and isinstance(tokenizer, HuggingFaceTokenizer)
    structure, chat = spec.structure, chat_settings(model, tokenizer)
    loader, layers = _in_whole_base(model, structure.layers)
    hub_name = model.base.hub_name

    def in_base(name: str) -> str:
        return layers + name.removeprefix(structure.layers)

    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        BASE_NAME: hub_name,
        "revision": model.base.revision,
        "r": spec.lora.rank,
        "lora_alpha": spec.lora.alpha,
        # Full module names, since PEFT would match a short one such as up_proj in the experts or a vision tower too.
        "target_modules": [*map(in_base, structure.adapted)],
        "fan_in_fan_out": any(structure.linears[name].is_transposed for name in structure.adapted),
        "inference_mode": True,
    }
    base = f"{json.dumps(hub_name)}, revision={json.dumps(model.base.revision)}" if hub_name else '"BASE"'
    usage = _USAGE.format(loader=loader, base=base, ends=chat.ends) + ("" if hub_name else f"\n\n{_UNNAMED}")
    with writing_export(folder) as new:
        tensors = {KEY_PREFIX + in_base(name): model.read(name).contiguous() for name in model.shapes}
        save_tensors(tensors, new / ADAPTER_WEIGHTS, {"format": "pt", BASE_KIND: spec.lora.base}, folder)
        write_json(new / ADAPTER_CONFIG, config)
        write_chat_files(model, tokenizer, chat, new)
        (new / "README.md").write_bytes(model_card(model, "peft", usage, NAMING).encode())
    if not hub_name:
        log.warning("%s", _UNNAMED)


def _in_whole_base(model: StoredModel, layers: str) -> tuple[str, str]:
    """Returns the class that loads the base, and its name for our `layers`, which some multimodal models prefix."""
    import transformers

    config = _base_config(model)
    if getattr(config, "text_config", None) is None:
        return _CAUSAL, layers
    loader = _CAUSAL if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING else "AutoModelForImageTextToText"
    with torch.device("meta"):
        network = getattr(transformers, loader).from_config(config, trust_remote_code=False)
    return loader, next(name for name, _ in network.named_modules() if TEXT_PART.sub("", name, count=1) == layers)


def _base_config(model: StoredModel) -> Any:
    """Returns transformers' config of the whole base, or None if the base is a model folder of ours."""
    assert model.base
    place, revision = model.base.place, model.base.revision
    if not revision:
        frozen_weights(model)  # this refuses a missing base, and finds one of ours that has moved
        if MODEL.holds(Path(place)) or not Path(place).is_dir():
            return None
    stored = JsonConfig(ModelFiles(place, revision=revision).path("config.json"))
    return load_hf_config(json.dumps(without_code(dict(stored.items()))))
