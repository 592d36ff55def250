"""Imports a Hugging Face model: finds its family in the registry, and has the family open it."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from megaplato.errors import UserError
from megaplato.interop.bert import BERT
from megaplato.interop.family import Family, Opener
from megaplato.interop.gpt2 import GPT2
from megaplato.interop.hub import Source
from megaplato.interop.json_config import JsonConfig
from megaplato.interop.llama import LLAMA, QWEN2, QWEN3
from megaplato.model.weights import StoredModel

# The registry. family.py says how to add to it.
FAMILIES = [BERT, GPT2, LLAMA, QWEN2, QWEN3]


def open_hugging_face(name: str, as_evaluator: bool = False, styles: Sequence[str] = ()) -> StoredModel:
    """Opens a model in a folder or on the hub, as a generator or as an evaluator that ranks replies.

    A generator gets the first of `styles` that it can have or, if none is given, its family's default.
    """
    source = Source(name)
    config = JsonConfig(source.path("config.json"))
    family = _family_of(config)
    if config.get("quantization_config"):
        raise UserError(f"{name} is quantised, and cannot be trained. Import the model that it was made from.")
    for key, assumed in family.assumed.items():
        if config.get(key, assumed) != assumed:
            raise UserError(f"{name} has {key}={config.get(key)}, and only {assumed} can be imported.")
    model = _opener(name, family, as_evaluator, styles)(source, config)
    return replace(model, history=({"source": str(Path(name).resolve()) if Path(name).is_dir() else name},))


def _opener(name: str, family: Family, as_evaluator: bool, styles: Sequence[str]) -> Opener:
    style = next((each for each in styles or family.openers if each in family.openers), None)
    if style is None:
        raise UserError(f"{name} can be imported with --style {' or '.join(family.openers)}, and not {styles[0]}.")
    if not as_evaluator:
        return family.openers[style]
    if family.open_evaluator is None:
        raise UserError(f"{name} has no next-sentence head, so it is no evaluator yet. Import it without --evaluator.")
    return family.open_evaluator


def _family_of(config: JsonConfig) -> Family:
    model_type = config.required("model_type")
    for family in FAMILIES:
        if family.model_type == model_type:
            return family
    known = ", ".join(family.model_type for family in FAMILIES)
    raise UserError(f"{config.path} has the model_type {model_type}. The types that can be imported are: {known}.")
