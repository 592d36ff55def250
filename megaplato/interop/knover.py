"""Knover's PLATO-2 and PLATO-XL checkpoints: a folder with a file for each tensor, whole or split, fp32 or fp16."""

import json
import re
from collections.abc import Mapping
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import torch

from megaplato.config import ModelConfig, ObjectiveConfig
from megaplato.errors import UserError
from megaplato.interop.knover_options import RunOptions
from megaplato.interop.paddle import read_tensor
from megaplato.model.spec import ModelSpec
from megaplato.model.weights import StoredModel, parameter_shapes

_WHOLE_NAMES = {
    "tokens.weight": "word_embedding",
    "types.weight": "sent_embedding",
    "positions.weight": "pos_embedding",
    "roles.weight": "role_embedding",
    "latents.weight": "latent_embedding",
    "head.bias": "mask_lm_out_fc.b_0",
    "bow.bias": "bow_out_fc.b_0",
    "posterior.bias": "recognition_bias",
}
_NORMS = {
    "attention_norm": "pre_att",
    "ffn_norm": "pre_ffn",
    "final_norm": "post_encoder",
    "head.norm": "mask_lm_trans",
    "bow.norm": "bow_trans",
}
_LINEARS = {
    **{name: f"multi_head_att_{name}_fc" for name in ("query", "key", "value", "output")},
    "up": "ffn_fc_0",
    "down": "ffn_fc_1",
    "head.transform": "mask_lm_trans_fc",
    "bow.transform": "bow_trans_fc",
    "posterior.transform": "recognition_fc",
    "coherence.pooler": "pooled_fc",
    "coherence.classes": "next_sent_fc",
}
_LEFTOVER = re.compile(r"_moment|_pow_acc|^(learning_rate_\d|loss_scaling_\d|num_\w+_steps|__\w+__|@\w+@|\.)")
# Each setting that must hold, with the value that Knover takes if it is absent.
_NETWORK = {
    "pre_encoder_cmd": ("d", "nd"),
    "preprocess_cmd": ("n", ""),
    "postprocess_cmd": ("da", "dan"),
    "post_cls_cmd": ("n", "n"),
    "hidden_act": ("gelu", "gelu"),
    "epsilon": (1e-5, 1e-5),
}


def knover_name(name: str) -> str:
    if name in _WHOLE_NAMES:
        return _WHOLE_NAMES[name]
    layer, _, kind = name.rpartition(".")
    block = ""
    if layer.startswith("blocks."):
        _, index, layer = layer.split(".")
        block = f"encoder_layer_{index}_"
    if layer in _NORMS:
        return f"{block}{_NORMS[layer]}_layer_norm_{'scale' if kind == 'weight' else 'bias'}"
    return f"{block}{_LINEARS[layer]}.{'w_0' if kind == 'weight' else 'b_0'}"


def open_knover(
    folder: Path, config: Path, spm: Path, vocab: Path, given: Mapping[str, str], preset: str | None
) -> StoredModel:
    if not (folder / "word_embedding").is_file():
        raise UserError(
            f"{folder} is not a Knover checkpoint: it has no file word_embedding. Name the folder that has a file for "
            "each tensor, such as 24L/Plato. A .pdparams file is another format, which cannot be imported."
        )
    present = {path.name for path in folder.iterdir() if not _LEFTOVER.search(path.name)}
    options = RunOptions(given, preset or ("plato-xl" if "role_embedding" in present else "plato2"))
    spec, tokenizer = _spec(config, present, options), options.tokenizer(spm, vocab)
    if tokenizer.size != spec.vocab_size:
        raise UserError(f"{vocab} has {tokenizer.size} ids, and {config} has a vocab_size of {spec.vocab_size}.")
    shapes = parameter_shapes(spec)
    files = {name: _files(knover_name(name), present) for name in shapes}
    _check_names({file for names in files.values() for file in names}, present, folder)

    def read(name: str) -> torch.Tensor:
        parts = [read_tensor(folder / file) for file in files[name]]
        is_transposed = files[name][0].endswith((".w_0", "latent_embedding"))  # Paddle's are [in, out]
        needed = shapes[name][::-1] if is_transposed else shapes[name]
        by_rows = name.endswith(("output.weight", "down.weight"))
        try:
            tensor = torch.cat(parts, 0 if by_rows else -1)
        except RuntimeError:
            raise UserError(f"The parts of the tensor {knover_name(name)} do not fit together.") from None
        if tensor.shape != needed:
            raise UserError(f"The tensor {knover_name(name)} is {tuple(tensor.shape)}, and {config} makes it {needed}.")
        return tensor.T if is_transposed else tensor

    return StoredModel(spec, tokenizer, read)


def _files(name: str, present: set[str]) -> list[str]:
    """Part r of a split X.w_0 is X_r.w_0."""
    stem, dot, end = name.partition(".")
    parts = takewhile(present.__contains__, (f"{stem}_{part}{dot}{end}" for part in count()))
    return [name] if name in present else [*parts] or [name]


def _check_names(needed: set[str], present: set[str], folder: Path) -> None:
    problems = [
        f"{what} {', '.join(sorted(names)[:8])}{f' and {len(names) - 8} more' * (len(names) > 8)}"
        for what, names in (("lacks", needed - present), ("has no place for", present - needed))
        if names
    ]
    if problems:
        raise UserError(f"With this config and these options, the model in {folder} {', and '.join(problems)}.")


def _spec(path: Path, present: set[str], options: RunOptions) -> ModelSpec:
    try:
        config: dict[str, Any] = dict(json.loads(path.read_bytes()))
        for key, (needed, default) in _NETWORK.items():
            if config.get(key, default) != needed:
                raise UserError(f"{path} has {key}={config.get(key, default)!r}. PLATO's networks have {needed!r}.")
        size = ModelConfig(
            layers=int(config["num_hidden_layers"]),
            hidden=int(config["hidden_size"]),
            heads=int(config["num_attention_heads"]),
            ffn=config.get("inner_hidden_size"),
            positions=int(config["max_position_embeddings"]),
            types=int(config["type_vocab_size"]),
            roles=int(config["role_type_size"]) if options.flag("use_role") else 0,
        )
        if size.heads < 1 or size.hidden % size.heads:
            raise UserError(f"In {path}, num_attention_heads must divide hidden_size.")
        objective = ObjectiveConfig("coherence" if "next_sent_fc.w_0" in present else "generation")
        if "latent_embedding" in present:
            objective = ObjectiveConfig("latent", int(config["latent_type_size"]))
        return ModelSpec.of(size, options.layout(size), int(config["vocab_size"]), objective)
    except KeyError as error:
        raise UserError(f"{path} has no {error.args[0]}, which this checkpoint needs.") from None
    except (ValueError, TypeError) as error:
        raise UserError(f"{path} is not a Knover config: {error}.") from None
