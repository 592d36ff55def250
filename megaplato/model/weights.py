"""Sources of weights. A source gives one whole tensor at a time, so nobody has to hold the whole model."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from megaplato.errors import UserError
from megaplato.model.spec import ModelSpec
from megaplato.seeds import derive_seed
from megaplato.text.tokenizers import Tokenizer

Weights = Callable[[str], Tensor]  # from a parameter's name to its whole value
Shapes = dict[str, tuple[int, ...]]  # the shapes of whole tensors, by name
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def dtype_named(name: str) -> torch.dtype:
    if name not in DTYPES:
        raise UserError(f"There is no dtype {name}. They are: {', '.join(DTYPES)}.")
    return DTYPES[name]


def initial_weights(shapes: Shapes, std: float, seed: int, device: torch.device) -> Weights:
    """Returns the weights of an untrained model.

    Matrices and embeddings are normal, truncated at two standard deviations. Biases are 0, and the norms' weights 1. A
    tensor depends on the seed and its name alone, so every parallel layout starts from the same model.
    """

    def draw(name: str) -> Tensor:
        tensor = torch.empty(shapes[name], device=device)
        if tensor.ndim == 1:
            return tensor.fill_(1 if name.endswith("weight") else 0)
        generator = torch.Generator(device).manual_seed(derive_seed(seed, name))
        # The inverse CDF, in place: torch's own trunc_normal_ makes several copies of the tensor.
        edge = math.erf(2 / math.sqrt(2))
        return tensor.uniform_(-edge, edge, generator=generator).erfinv_().mul_(std * math.sqrt(2))

    return draw


@dataclass(frozen=True)
class BaseRef:
    """Says where an adapter's base model is, with checksums to recognise it by. storage/bases.py reads it."""

    place: str  # a name on the hub, or the absolute path of a folder in Hugging Face's format or in ours
    revision: str | None = None  # the commit on the hub
    crc32: dict[str, int] = field(default_factory=dict)  # each tensor's checksum, by name

    @property
    def hub_name(self) -> str | None:
        return self.place if self.revision else None


@dataclass(frozen=True)
class StoredModel:
    """Describes a model whose weights are still on disk: in a model folder, a checkpoint or another project's files."""

    spec: ModelSpec
    tokenizer: Tokenizer
    shapes: Shapes  # for the tensors that `weights` has
    weights: Weights
    name: str = "the model"  # for messages
    evaluator: "StoredModel | None" = None  # a second model that is kept with this one, to rank its replies
    # Where its weights have been, oldest first: {"source": NAME} for an import from the hub, {"source": None} for one
    # from a folder, and an entry for each run, which storage/checkpoint.py's Progress describes. `finetune` adds its
    # "report" to that, with the "figures" of the run's final weights and the "lines" that describe them.
    history: tuple[dict[str, Any], ...] = ()
    base: BaseRef | None = None  # under LoRA, where `weights` has the adapter alone
    home: BaseRef | None = None  # where `weights` will stay, so that they can be a base. A checkpoint has none

    @property
    def is_worse_for_training(self) -> bool:
        """Returns whether its last run validated before the first step, and these weights have no lower loss."""
        facts = self.history[-1] if self.history else {}
        before, after = facts.get("before"), facts.get("after")
        return bool(before and after and not after["loss"] < before["loss"])

    def in_precision(self, dtype: torch.dtype) -> "StoredModel":
        evaluator = self.evaluator and self.evaluator.in_precision(dtype)
        return replace(self, weights=lambda name: self.weights(name).to(dtype), evaluator=evaluator)

    def read(self, name: str) -> Tensor:
        tensor = self.weights(name)
        if tensor.shape != self.shapes[name]:
            raise UserError(
                f"The tensor {name} has the shape {tuple(tensor.shape)}, and the model needs {self.shapes[name]}."
            )
        return tensor
