"""Gives a wrapped model's tensors the names and layouts that save_pretrained writes, which other programs expect.

For example, a module stacks its experts, and a file has a tensor for each. save_pretrained converts only a whole model
in memory, so this calls its private function for one layer at a time. The tests compare the files of the two.
"""

from collections import defaultdict
from collections.abc import Iterator

from torch import Tensor

from megaplato.model.weights import StoredModel
from megaplato.model.wrapped.meta_model import build_meta_model


def saved_tensors(model: StoredModel) -> Iterator[tuple[str, Tensor]]:
    from transformers.core_model_loading import revert_weight_conversion

    assert model.spec.wrapped
    network = build_meta_model(model.spec.wrapped.config)
    groups = defaultdict(list)  # each is a layer's tensors, or one tensor from outside the layers
    for name in model.shapes:
        layer = model.spec.structure.layer_of(name)
        groups[name if layer is None else layer].append(name)
    for names in groups.values():
        yield from revert_weight_conversion(network, {name: model.read(name) for name in names}).items()
