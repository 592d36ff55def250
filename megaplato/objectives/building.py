"""From a stored model to a network. Only the objective knows which tensors a spec calls for."""

from collections.abc import Callable

import torch
from torch import Tensor

from megaplato.errors import UserError
from megaplato.model.backbone import Backbone
from megaplato.model.spec import ModelSpec
from megaplato.model.weights import StoredModel, Weights
from megaplato.objectives import objective_of
from megaplato.text.tokenizers import Tokenizer


def model_from(spec: ModelSpec, tokenizer: Tokenizer, weights: Weights) -> StoredModel:
    """For a source that can give whichever tensors `spec` calls for, such as an importer."""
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
    """The whole network with its weights: on the CPU in float32, or wherever `place` puts each named tensor."""
    check_tensors(stored)
    with torch.device("meta"):
        model = objective_of(stored.spec).network()
    parameters = {}
    for parameter, names in model.contents().items():
        tensors = [place(name, stored.read(name)) for name in names]
        parameters[parameter] = tensors[0] if parameter in names else torch.cat([each.flatten() for each in tensors])
    model.load_state_dict(parameters, assign=True)
    return model
