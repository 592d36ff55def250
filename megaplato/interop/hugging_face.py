"""BERT's and GPT-2's weights, as a starting point. They are read as files, without transformers."""

import json
import pickle
from typing import Any

from safetensors import SafetensorError

from megaplato.errors import UserError
from megaplato.interop.bert import bert_evaluator, open_bert
from megaplato.interop.gpt2 import open_gpt2
from megaplato.interop.hub import Source, open_tensors
from megaplato.model.weights import StoredModel

# What our layers compute. A config that leaves a key out has this value too.
_ASSUMED: dict[str, dict[str, Any]] = {
    "bert": {"hidden_act": "gelu", "layer_norm_eps": 1e-12, "position_embedding_type": "absolute"},
    "gpt2": {
        "activation_function": "gelu_new",
        "layer_norm_epsilon": 1e-5,
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
    },
}


def open_hugging_face(name: str, as_evaluator: bool = False) -> StoredModel:
    source = Source(name)
    try:
        config = json.loads(source.path("config.json").read_bytes())
        kind = config.get("model_type")
        if kind not in _ASSUMED:
            raise UserError(f"{name} is a model of the type {kind}. Only bert and gpt2 can be imported.")
        for key, assumed in (_ASSUMED[kind] | {"tie_word_embeddings": True}).items():
            if config.get(key, assumed) != assumed:
                raise UserError(f"{name} has {key}={config[key]}, and only {assumed} can be imported.")
        tensors = open_tensors(source)
        model = (open_bert if kind == "bert" else open_gpt2)(source, config, tensors)
    except (pickle.UnpicklingError, SafetensorError, RuntimeError):
        raise UserError(f"The weights of {name} are not a whole file of tensors. Is it a Git LFS pointer?") from None
    except (KeyError, ValueError) as error:
        raise UserError(f"{name} cannot be read ({type(error).__name__}: {error}).") from None
    if as_evaluator and "cls.seq_relationship.weight" not in tensors:
        raise UserError(f"{name} has no next-sentence head, so it is no evaluator yet. Import it without --evaluator.")
    return bert_evaluator(model) if as_evaluator else model
