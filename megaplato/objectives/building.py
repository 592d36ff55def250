"""Builds the network of a stored model. Only the objective knows which tensors a spec calls for."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor, nn

from megaplato.errors import UserError
from megaplato.model.backbone import Backbone
from megaplato.model.spec import ModelSpec
from megaplato.model.weights import StoredModel, Weights
from megaplato.model.wrapped.equivalence import check_equivalence, is_checked
from megaplato.objectives import objective_of
from megaplato.storage.bases import frozen_weights
from megaplato.text.tokenizers import Tokenizer


def model_from(spec: ModelSpec, tokenizer: Tokenizer, weights: Weights) -> StoredModel:
    """Returns a stored model for a source, such as an importer, that can give whichever tensors `spec` calls for."""
    return StoredModel(spec, tokenizer, objective_of(spec).parameter_shapes(), weights)


def check_tensors(stored: StoredModel) -> None:
    """Refuses a model whose tensors are not exactly those that its spec calls for."""
    needed = objective_of(stored.spec).parameter_shapes()
    for name in sorted(needed.keys() | stored.shapes.keys()):
        if name not in needed:
            problem = f"has no place for the tensor {name}"
        elif name not in stored.shapes:
            problem = f"needs a tensor {name}, which is not there"
        elif needed[name] != stored.shapes[name]:
            problem = f"makes the tensor {name} {needed[name]}, and it is {stored.shapes[name]}"
        else:
            continue
        raise UserError(f"The config of {stored.name} does not fit its weights: it {problem}. Undo any edit to it.")


def build_network(
    stored: StoredModel, place: Callable[[str, Tensor], Tensor] = lambda _, tensor: tensor.float()
) -> Backbone:
    """Returns the whole network with its weights: on the CPU in float32, or wherever `place` puts each tensor.

    A wrapped model ignores `place`.
    """
    if stored.spec.wrapped:
        return build_wrapped(stored, torch.device("cpu"), torch.float32)
    return _built(stored, place)


def build_wrapped(
    stored: StoredModel, device: torch.device, dtype: torch.dtype, *, expands: bool = False, narrows: bool = False
) -> Backbone:
    """Returns a wrapped model, all on one device. `expands` and `narrows` are passed to `load_frozen`."""
    stored = equivalence_checked(stored, device)
    precise = stored.spec.structure.precise
    model = _built(stored, lambda name, tensor: tensor.to(device, torch.float32 if name in precise else dtype))
    model.load_frozen(frozen_weights(stored), dtype, expands=expands, narrows=narrows)
    return model


def equivalence_checked(stored: StoredModel, device: torch.device) -> StoredModel:
    """Returns the model with the result of its equivalence check, which is run unless the model has one already."""
    if is_checked(stored.spec):
        return stored
    check_tensors(stored)
    return replace(stored, spec=check_equivalence(stored.spec, frozen_weights(stored), device).spec)


def _built(stored: StoredModel, place: Callable[[str, Tensor], Tensor]) -> Backbone:
    check_tensors(stored)
    with torch.device("meta"):
        model = objective_of(stored.spec).network()
    contents = model.placements()

    def parameter(name: str, empty: nn.Parameter) -> nn.Parameter:
        tensors = [place(each, stored.read(each)) for each in contents[name]]
        joined = tensors[0] if len(tensors) == 1 else torch.cat([each.flatten() for each in tensors])
        return nn.Parameter(joined.reshape(empty.shape))

    model.allocate(parameter)
    return model
