"""Imports a Hugging Face model: finds its family in the registry, and has the family open it."""

from megaplato.errors import UserError
from megaplato.interop.bert import BERT
from megaplato.interop.family import Family
from megaplato.interop.gpt2 import GPT2
from megaplato.interop.hub import Source
from megaplato.interop.json_config import JsonConfig
from megaplato.model.weights import StoredModel

# The registry. family.py says how to add to it.
FAMILIES = [BERT, GPT2]


def open_hugging_face(name: str, as_evaluator: bool = False) -> StoredModel:
    """Opens a model in a folder or on the hub, as a generator or as an evaluator that ranks replies."""
    source = Source(name)
    config = JsonConfig(source.path("config.json"))
    family = _family_of(config)
    for key, assumed in family.assumed.items():
        if config.get(key, assumed) != assumed:
            raise UserError(f"{name} has {key}={config.get(key)}, and only {assumed} can be imported.")
    if not as_evaluator:
        return family.open(source, config)
    if family.open_evaluator is None:
        raise UserError(f"{name} has no next-sentence head, so it is no evaluator yet. Import it without --evaluator.")
    return family.open_evaluator(source, config)


def _family_of(config: JsonConfig) -> Family:
    model_type = config.required("model_type")
    for family in FAMILIES:
        if family.model_type == model_type:
            return family
    known = ", ".join(family.model_type for family in FAMILIES)
    raise UserError(f"{config.path} has the model_type {model_type}. The types that can be imported are: {known}.")
