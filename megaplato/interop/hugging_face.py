"""Finds a model's Hugging Face family in the registry, and has the family import or export it."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from megaplato.config import LoraConfig
from megaplato.data.layouts import STYLES, TEMPLATE_STYLE
from megaplato.errors import UserError
from megaplato.interop.bert import BERT
from megaplato.interop.chat_template import given_template
from megaplato.interop.endings import with_trained_end_token
from megaplato.interop.family import ExportedModel, ModelFamily, Opener
from megaplato.interop.gpt2 import GPT2
from megaplato.interop.llama import LLAMA, QWEN2, QWEN3
from megaplato.interop.peft_adapter import adapted, adapter_at, base_source
from megaplato.interop.wrapping import open_wrapped
from megaplato.model.spec import WRAPPED
from megaplato.model.weights import StoredModel
from megaplato.storage.bases import with_adapter
from megaplato.storage.hub import ModelFiles
from megaplato.storage.json_config import JsonConfig
from megaplato.text.tokenizers.hugging_face import HuggingFaceTokenizer

# The registry. family.py says how to add to it.
FAMILIES = [BERT, GPT2, LLAMA, QWEN2, QWEN3]
WRAPPING = ModelFamily(model_type=WRAPPED, assumed={}, openers={TEMPLATE_STYLE: open_wrapped})  # for all other models


def open_hugging_face(
    name: str,
    as_evaluator: bool = False,
    styles: Sequence[str] = (),
    template: str | None = None,
    lora: LoraConfig | None = None,
    seed: int = 0,
) -> StoredModel:
    """Opens a model in a folder or on the hub, as a generator or as an evaluator that ranks replies.

    A generator gets the first of `styles` that it can have or, if none is given, its family's default. `template` is
    the value of --template. With a `lora` that has a rank, the result is a fresh adapter on it, drawn from `seed`.
    PEFT's folder gives that adapter on its base or, with a `lora` of rank 0, the two merged.
    """
    if template:
        given_template(template, {})  # so that a mistyped one is reported before any download
    source = ModelFiles(name, template)
    adapter, requested = adapter_at(source), lora or LoraConfig()
    base_files = base_source(source, adapter[0]) if adapter else source
    config = config_of_model(base_files)
    family = WRAPPING if adapter or requested.rank else family_of(config)
    for key, assumed in family.assumed.items():
        if config.get(key, assumed) != assumed:
            raise UserError(f"{name} has {key}={config.get(key)}, and only {assumed} can be imported.")
    if template:
        styles = [each for each in family.openers if STYLES[each].takes_template and (not styles or each in styles)]
        if not styles:
            raise UserError(f"--template needs a model that is imported with --style thread, and {name} is not.")
    model = _opener(name, family, as_evaluator, styles)(base_files, config)
    if adapter:
        model = adapted(model, source, adapter[1], requested, seed)
    elif requested.rank:
        model = with_adapter(model, requested, seed)
        model = model if template else with_trained_end_token(model)
    # The history travels with the model, so it must not hold a local folder's path.
    entry: dict[str, Any] = {"source": None if Path(name).is_dir() else name}
    return replace(model, history=(entry | {"template_given": True} if template else entry,))


def config_of_model(source: ModelFiles) -> JsonConfig:
    """Returns a model's config, and refuses a quantised model.

    It downloads nothing else. For an adapter, pass its base.
    """
    path = source.find("config.json")
    if path is None:
        raise UserError(f"{source.name} has no config.json. Name a model that transformers' save_pretrained wrote.")
    config = JsonConfig(path)
    if config.section("quantization_config").get("quant_method") == "mxfp4":  # gpt-oss is released in no other form
        raise UserError(
            f"{source.name} is quantised, in MXFP4. Load it in transformers with quantization_config="
            "Mxfp4Config(dequantize=True), save it and its tokenizer with save_pretrained, and name that folder."
        )
    if config.get("quantization_config"):
        raise UserError(
            f"{source.name} is quantised, and cannot be trained. Name the model that it was made from. With "
            "lora.base=nf4, finetune quantises that as it loads."
        )
    return config


def _opener(name: str, family: ModelFamily, as_evaluator: bool, styles: Sequence[str]) -> Opener:
    style = next((each for each in styles or family.openers if each in family.openers), None)
    if style is None:
        raise UserError(f"{name} can be imported with --style {' or '.join(family.openers)}, and not {styles[0]}.")
    if not as_evaluator:
        return family.openers[style]
    if family.open_evaluator is None:
        raise UserError(f"{name} has no next-sentence head, so it is no evaluator yet. Import it without --evaluator.")
    return family.open_evaluator


def family_of(config: JsonConfig) -> ModelFamily:
    """Returns a model's family. Our own layers are preferred, as only they have tensor and pipeline parallelism."""
    own = next((each for each in FAMILIES if each.model_type == config.required("model_type")), WRAPPING)
    return WRAPPING if own.suits and not own.suits(config) else own


def to_transformers(model: StoredModel) -> tuple[ExportedModel, HuggingFaceTokenizer]:
    """Returns the model as transformers' config and tensors, with its tokenizer.

    Raises ValueError, with the reason, if transformers has no class that computes what the model does.
    """
    spec, layout = model.spec, model.spec.sample_layout
    family = next((each for each in FAMILIES if each.model_type == spec.architecture), None)
    if not spec.style.is_causal:
        raise ValueError(
            f"it was trained with data.style={layout.style}, in which a context is read in both directions"
        )
    if family is None or family.export is None:
        raise ValueError(f"it has no causal model with the architecture {spec.architecture}")
    if spec.roles:
        raise ValueError("it tells speakers apart by a role embedding, which `import hf --style thread` does without")
    if spec.types and layout.max_knowledge:
        raise ValueError("it tells knowledge from turns by a token type embedding")
    if not isinstance(model.tokenizer, HuggingFaceTokenizer):
        raise ValueError("its tokenizer is not one of Hugging Face's")
    return family.export(model), model.tokenizer
