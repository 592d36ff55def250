"""What the families of Hugging Face models share."""

from collections.abc import Callable

from torch import Tensor

from megaplato.config import ModelConfig, ObjectiveConfig, SampleLayout
from megaplato.errors import UserError
from megaplato.model.spec import ModelSpec


def read_renamed(name: str, names: dict[str, str], tensors: dict[str, Callable[[], Tensor]], vocab_size: int) -> Tensor:
    layer, _, kind = name.rpartition(".")
    _, index, layer = layer.split(".") if layer.startswith("blocks.") else ("", "", layer)
    theirs = f"{names[layer].format(index)}.{kind}"
    if theirs not in tensors:
        raise UserError(f"The model has no tensor {theirs}.")
    # Some models pad their token table beyond their tokenizer.
    return tensors[theirs]()[:vocab_size] if layer in ("tokens", "head") else tensors[theirs]()


def starting_spec(size: ModelConfig, vocab_size: int) -> ModelSpec:
    limit = min(128, (size.positions or 0) // 2)
    return ModelSpec.of(size, SampleLayout(max_context=limit, max_response=limit), vocab_size, ObjectiveConfig())
