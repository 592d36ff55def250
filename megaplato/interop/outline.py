"""Reads a Hugging Face model's config files alone, so that a run can be planned before weights are downloaded."""

from dataclasses import replace
from typing import NamedTuple

from megaplato.config import LoraConfig, ObjectiveConfig, SampleLayout
from megaplato.data.layouts import STYLES
from megaplato.interop.hugging_face import config_of_model, family_of
from megaplato.interop.peft_adapter import adapter_at, base_source
from megaplato.interop.wrapping import wrapped_spec
from megaplato.model.spec import WRAPPED, ModelSpec
from megaplato.storage.hub import ModelFiles
from megaplato.storage.json_config import JsonConfig


class ModelOutline(NamedTuple):
    files: ModelFiles  # the model's files or, for an adapter, its base's
    config: JsonConfig
    adapter: LoraConfig | None  # the rank and alpha, if it is PEFT's folder

    @property
    def is_causal(self) -> bool:
        return any(STYLES[each].is_causal for each in family_of(self.config).openers)

    def spec(self, *, wrapped: bool) -> ModelSpec:
        """Returns a causal model's spec, with no adapter or sample layout. It uses our own layers unless `wrapped`."""
        family = family_of(self.config)
        if wrapped or self.adapter or family.model_type == WRAPPED:
            return wrapped_spec(self.config)
        assert family.size
        vocab_size = self.config.optional_size("vocab_size") or 1  # without that key, only the tokenizer would tell
        return ModelSpec.of(replace(family.size(self.config), types=0), SampleLayout(), vocab_size, ObjectiveConfig())


def outline_of(name: str, template: str | None = None) -> ModelOutline:
    source = ModelFiles(name, template)
    adapter = adapter_at(source)
    files = base_source(source, adapter[0]) if adapter else source
    return ModelOutline(files, config_of_model(files), adapter[1] if adapter else None)
