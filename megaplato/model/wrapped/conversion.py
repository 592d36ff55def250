"""Reads a model's tensors from Hugging Face's files, one at a time.

The files may have older names than the modules, or a tensor for each expert where a module stacks them.
`from_pretrained` converts those only while it loads the whole model. So this uses its private conversion rules, in the
order in which it does. The tests compare the result with `from_pretrained` for every family.
"""

import logging
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from copy import deepcopy
from functools import partial
from typing import Any

from torch import Tensor

from megaplato.errors import UserError
from megaplato.model.wrapped.meta_model import build_meta_model
from megaplato.model.wrapped.structure import structure_of

log = logging.getLogger(__name__)

Readers = Mapping[str, Callable[[], Tensor]]
TEXT_PART = re.compile(r"(language|text)_model\.")  # in the names of a multimodal model


def module_tensors(config: str, files: Readers) -> dict[str, Callable[[], Tensor]]:
    """Returns a reader for each tensor of the model's state dict that `files` provide. Raises if one is missing."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

    network = build_meta_model(config)
    state = network.state_dict()
    rules = get_model_conversion_mapping(network)
    renamings = [each for each in rules if isinstance(each, WeightRenaming)]
    converters = [each for each in rules if isinstance(each, WeightConverter)]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}

    readers, groups, unused = {}, defaultdict(list), []
    for key in sorted(files, key=dot_natural_key):
        text_key = TEXT_PART.sub("", key, count=1)
        name, pattern = rename_source_key(text_key, renamings, converters, network.base_model_prefix, state)
        if name not in state and text_key in state:
            name, pattern = text_key, None
        if name not in state:
            unused.append(name)
        elif pattern is None:
            readers[name] = files[key]
        else:
            groups[name].append((text_key, pattern, files[key]))
    for first, sources in groups.items():
        converter = by_pattern[sources[0][1]]
        for target in converter.target_patterns:
            name = first.replace(converter.target_patterns[0], target)
            readers[name] = partial(_convert, network, converter, first, sources, name)

    for name, aliases in structure_of(config).names.items():
        if not (given := [each for each in aliases if each in readers]):
            raise UserError(f"The model has no tensor {name}. Does its config.json belong to its weights?")
        readers[name] = readers[given[0]]
    if {*map(_without_numbers, unused)} & {*map(_without_numbers, state)}:
        log.warning("The weights have layers that config.json has no place for, and those are left out.")
    return readers


def _without_numbers(name: str) -> str:
    return re.sub(r"\.\d+\.", "..", name)


def _convert(network: Any, converter: Any, first: str, sources: list[Any], name: str) -> Tensor:
    converter = deepcopy(converter)  # which collects its inputs in itself
    for source in sources:
        converter.add_tensor(first, *source)
    try:
        tensor = converter.convert(first, model=network, config=network.config)[name]
    except (RuntimeError, ValueError, KeyError) as error:
        raise UserError(f"The model's files do not make up the tensor {name} ({error}). Download it again.") from None
    return tensor[0] if isinstance(tensor, list) else tensor
