"""Defines what a family of Hugging Face models must provide to be imported and exported, and helpers that the families
share.

To add a family:

1. Check that an entry of `ARCHITECTURES`, in model/spec.py, computes what the family's layers do, and that a class in
   text/tokenizers/ reads its tokenizer. An importer renames and reshapes tensors, and adds no arithmetic.
2. Write one file here that defines a `ModelFamily`. gpt2.py is the shortest example.
3. Add it to `FAMILIES` in hugging_face.py.
4. Add a small model to tests/interop/small_models.py, and compare the imported model's logits with transformers'.
"""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megaplato.config import ModelConfig, ObjectiveConfig, SampleLayout
from megaplato.errors import UserError
from megaplato.model.llama_terms import hf_name
from megaplato.model.spec import ModelSpec
from megaplato.model.weights import StoredModel
from megaplato.storage.hub import ModelFiles, TensorReaders
from megaplato.storage.json_config import JsonConfig
from megaplato.text.tokenizers import Tokenizer

log = logging.getLogger(__name__)

MIN_POSITIONS = 6  # half for the context, which takes at least 3 tokens, and half for the response
MIN_CHAT_POSITIONS = 64
_MAX_TOKENS = 128  # the default limit on a context and on a response, as in PLATO-2

Opener = Callable[[ModelFiles, JsonConfig], StoredModel]


class ExportedModel(NamedTuple):
    config: dict[str, Any]  # the family's own keys of config.json
    tensors: TensorReaders  # keyed by the family's names


@dataclass(frozen=True)
class ModelFamily:
    """Describes how to import and export the models whose config.json has one `model_type`.

    An opener receives the model's files and its config.json, in which `assumed` has been checked already. It returns
    `model_from(spec, tokenizer, weights)`, with these parts:

    - `spec`: the sizes and the architecture. `starting_spec` makes it, or `open_chat` its sample layout.
    - `tokenizer`: it is made of what `reading_tokenizer` loads. The spec's vocabulary size is `embedding_rows`, which
      may be more than the tokenizer's size.
    - `weights`: a function from one of megaplato's parameter names to the whole tensor, on the CPU, in any
      floating-point type. It must answer for every parameter that the spec calls for, in any order and more than once.
      A linear layer's weight is [outputs, inputs], and an embedding is [entries, hidden]. No two results may share
      memory.   It creates any parameter that the family lacks. The caller checks the shapes.

    An opener stores nothing, and leaves the tensors unread until `weights` is called.
    Whatever is wrong with the files must be a UserError that names the file or the tensor. `ModelFiles`, `JsonConfig`,
    `RenamedTensors` and `reading_tokenizer` see to that.
    """

    # The value of `model_type` in config.json.
    model_type: str
    # The config keys for which megaplato implements only one value, with that value. Any other is refused. A key
    # that a config leaves out passes, so each value must also be transformers' default.
    assumed: Mapping[str, Any]
    # For each value of --style, the default first, the function that opens the model as a generator.
    openers: Mapping[str, Opener]
    # Whether our layers compute what a config describes. If they do not, the model is wrapped.
    suits: Callable[[JsonConfig], bool] | None = None
    # Returns a causal model's sizes from its config alone, so that a run can be planned before the download.
    size: Callable[[JsonConfig], ModelConfig] | None = None
    # Opens the model as an evaluator, for --evaluator. None if the family has no head that can judge a reply.
    open_evaluator: Opener | None = None
    # Exports a thread-style model whose architecture is named `model_type`. It raises ValueError, with the reason, for
    # one that the family cannot express.
    export: Callable[[StoredModel], ExportedModel] | None = None


class RenamedTensors:
    """Reads a family's tensors by megaplato's names.

    `modules` maps each of megaplato's modules to the family's. A parameter's last part, `weight` or `bias`, is the same
    on both sides. A module inside a Transformer layer is given without `blocks.N.`, and `{}` in its counterpart stands
    for N. So {"up": "h.{}.mlp.c_fc"} reads `blocks.3.up.bias` from `h.3.mlp.c_fc.bias`.
    """

    def __init__(self, tensors: TensorReaders, modules: Mapping[str, str], spec: ModelSpec) -> None:
        self._tensors = tensors
        self._modules = modules
        if f"{modules['up'].format(spec.layers)}.weight" in tensors:
            log.warning("The weights have more layers than config.json says. Importing the first %d.", spec.layers)

    def read(self, name: str) -> Tensor:
        """Returns the family's tensor for megaplato's parameter `name`, in the family's own orientation."""
        theirs = hf_name(name, self._modules)
        if theirs not in self._tensors:
            raise UserError(f"The model has no tensor {theirs}. Does its config.json belong to its weights?")
        tensor = self._tensors[theirs]()
        check_stored_tensor(tensor, theirs)
        return tensor


def check_stored_tensor(tensor: Tensor, name: str) -> None:
    if not tensor.is_floating_point() or tensor.itemsize == 1:
        raise UserError(f"The tensor {name} is quantised, to {tensor.dtype}. Import the model that it came from.")
    check_finite(tensor, name)


def check_finite(tensor: Tensor, name: str) -> None:
    """Refuses a tensor with NaN or infinite values. Its minimum and maximum show both, without a copy."""
    if tensor.numel() and not torch.stack(tensor.aminmax()).float().isfinite().all():
        raise UserError(
            f"The tensor {name} holds NaN or infinite values, as after a training that diverged or a conversion to "
            "fp16 that overflowed. Import an earlier checkpoint, or one in a wider type."
        )


def embedding_rows(config: JsonConfig, tokenizer: Tokenizer, rows: int | None = None) -> int:
    """Returns the number of rows in the token embedding, and refuses a tokenizer that has more ids.

    Many models have more rows than tokens. The spare ones take part in the softmax, so they are kept.
    """
    rows = rows or config.optional_size("vocab_size") or tokenizer.size
    if rows < tokenizer.size:
        raise UserError(
            f"{config.path} has a vocab_size of {rows:,}, and the tokenizer has {tokenizer.size:,} ids. Put the "
            "model's own tokenizer beside it, or save the model after transformers' resize_token_embeddings."
        )
    return rows


def starting_spec(size: ModelConfig, vocab_size: int) -> ModelSpec:
    """Returns the spec of a generator of this size.

    The context and the response each get at most half of its positions.
    """
    limit = min(_MAX_TOKENS, (size.positions or 0) // 2)
    return ModelSpec.of(size, SampleLayout(max_context=limit, max_response=limit), vocab_size, ObjectiveConfig())
