"""Where weights come from. A source gives one whole tensor at a time, so nobody has to hold the whole model."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from megaplato.errors import UserError
from megaplato.model.spec import ModelSpec
from megaplato.model.transformer import Transformer
from megaplato.parallel.layers import placements
from megaplato.seeds import derive_seed
from megaplato.text.tokenizers import Tokenizer

Weights = Callable[[str], Tensor]
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def parameter_shapes(spec: ModelSpec) -> dict[str, tuple[int, ...]]:
    with torch.device("meta"):
        return {name: placement.whole for name, placement in placements(Transformer(spec)).items()}


def parameter_count(spec: ModelSpec) -> int:
    return sum(map(math.prod, parameter_shapes(spec).values()))


def fresh_weights(spec: ModelSpec, std: float, seed: int, device: torch.device) -> Weights:
    """Matrices and tables are normal, cut at two deviations; biases are 0 and gains 1."""
    shapes = parameter_shapes(spec)

    def draw(name: str) -> Tensor:
        tensor = torch.empty(shapes[name], device=device)
        if tensor.ndim == 1:
            return tensor.fill_(name.endswith("weight"))
        generator = torch.Generator(device).manual_seed(derive_seed(seed, name))
        # The inverse CDF, in place: torch's own trunc_normal_ makes several copies of the tensor.
        edge = math.erf(2 / math.sqrt(2))
        return tensor.uniform_(-edge, edge, generator=generator).erfinv_().mul_(std * math.sqrt(2))

    return draw


@dataclass(frozen=True)
class StoredModel:
    """A model whose weights are still on disk."""

    spec: ModelSpec
    tokenizer: Tokenizer
    weights: Weights

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        tensor = self.weights(name)
        if tensor.shape != shape:
            raise UserError(f"The tensor {name} has the shape {tuple(tensor.shape)}, and the model needs {shape}.")
        return tensor

    def build(self, place: Callable[[str, Tensor], Tensor] = lambda _, tensor: tensor.float()) -> Transformer:
        """The whole model: on the CPU in float32, or wherever `place` puts each tensor."""
        with torch.device("meta"):
            model = Transformer(self.spec)
        state = {name: place(name, self.read(name, box.whole)) for name, box in placements(model).items()}
        model.load_state_dict(state, assign=True)
        return model
