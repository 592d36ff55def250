"""Imports knover's PLATO-2 and PLATO-XL checkpoints.

A checkpoint is a folder with a file for each tensor, in fp32 or fp16. Under Knover's model parallelism a tensor is
split over several files. A model is more than its checkpoint: a JSON config gives its sizes, spm.model and vocab.txt
its tokenizer, and the run options (knover_options.py) how a dialogue becomes ids.
"""

import re
from collections.abc import Mapping
from itertools import count
from pathlib import Path

import torch

from megaplato.config import ModelConfig, ObjectiveConfig
from megaplato.errors import UserError
from megaplato.interop.family import check_finite
from megaplato.interop.knover_options import RunOptions, choose_options
from megaplato.interop.paddle import read_tensor
from megaplato.model.spec import ModelSpec
from megaplato.model.weights import StoredModel
from megaplato.objectives import objective_of
from megaplato.objectives.building import model_from
from megaplato.storage.json_config import JsonConfig

# megaplato's names and Knover's: first for single parameters, then for the modules that have a weight and a bias.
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
# The files that are not parameters: the optimiser's state, counters, Paddle's programs, and hidden files.
_NOT_A_PARAMETER = re.compile(r"_moment|_pow_acc|^(learning_rate_\d|loss_scaling_\d|num_\w+_steps|__\w+__|@\w+@|\.)")
# The config keys that affect the computation: (the value in PLATO's networks, the value that Knover takes if absent).
_NETWORK = {
    "pre_encoder_cmd": ("d", "nd"),
    "preprocess_cmd": ("n", ""),
    "postprocess_cmd": ("da", "dan"),
    "post_cls_cmd": ("n", "n"),
    "hidden_act": ("gelu", "gelu"),
    "epsilon": (1e-5, 1e-5),
}
_MAX_NAMES_SHOWN = 8


def knover_name(name: str) -> str:
    """Returns Knover's name for a parameter: `blocks.3.up.bias` is `encoder_layer_3_ffn_fc_0.b_0`."""
    if name in _WHOLE_NAMES:
        return _WHOLE_NAMES[name]
    module, _, kind = name.rpartition(".")
    prefix = ""
    if module.startswith("blocks."):
        _, layer, module = module.split(".")
        prefix = f"encoder_layer_{layer}_"
    if module in _NORMS:
        return f"{prefix}{_NORMS[module]}_layer_norm_{'scale' if kind == 'weight' else 'bias'}"
    return f"{prefix}{_LINEARS[module]}.{'w_0' if kind == 'weight' else 'b_0'}"


def open_knover(
    folder: Path, config: Path, spm: Path, vocab: Path, given: Mapping[str, str], preset: str | None
) -> StoredModel:
    """Opens the checkpoint in `folder`, and checks that it has exactly the tensors that the model needs.

    The run options are those of `preset`, changed by `given`. With no preset, the config and the tensors choose one.
    A tensor is read, and its shape checked, only when the result is asked for it.
    """
    if not (folder / "word_embedding").is_file():
        raise UserError(
            f"{folder} is not a Knover checkpoint: it has no file word_embedding. Name the folder that has a file for "
            "each tensor, such as 24L/Plato. A .pdparams file is another format, which cannot be imported."
        )
    present = {path.name for path in folder.iterdir() if not _NOT_A_PARAMETER.search(path.name)}
    settings = JsonConfig(config)
    _check_network(settings)
    options = choose_options(settings, "role_embedding" in present, preset, given)
    spec = _spec(settings, present, options)
    tokenizer = options.tokenizer(spm, vocab)
    if tokenizer.size != spec.vocab_size:
        raise UserError(f"{vocab} has {tokenizer.size} ids, and {config} has a vocab_size of {spec.vocab_size}.")
    shapes = objective_of(spec).parameter_shapes()
    files = {name: _files_of(knover_name(name), present) for name in shapes}
    _check_names({file for names in files.values() for file in names}, present, folder)

    def read(name: str) -> torch.Tensor:
        parts = [read_tensor(folder / file) for file in files[name]]
        # Paddle's matrices are [inputs, outputs]. The row-parallel ones are split by inputs, the rest by outputs.
        is_transposed = files[name][0].endswith((".w_0", "latent_embedding"))
        is_row_parallel = name.endswith(("output.weight", "down.weight"))
        try:
            tensor = torch.cat(parts, 0 if is_row_parallel else -1)
        except RuntimeError:
            raise UserError(f"The parts of the tensor {knover_name(name)} do not fit together.") from None
        needed = shapes[name][::-1] if is_transposed else shapes[name]
        if tensor.shape != needed:
            raise UserError(f"The tensor {knover_name(name)} is {tuple(tensor.shape)}, and {config} makes it {needed}.")
        check_finite(tensor, knover_name(name))
        return tensor.T if is_transposed else tensor

    return model_from(spec, tokenizer, read)


def _files_of(name: str, present: set[str]) -> list[str]:
    """Returns the file that should hold Knover's tensor `name`, or its shards. Shard r of X.w_0 is X_r.w_0."""
    if name in present:
        return [name]
    stem, dot, suffix = name.partition(".")
    parts = []
    for rank in count():
        part = f"{stem}_{rank}{dot}{suffix}"
        if part not in present:
            break
        parts.append(part)
    return parts or [name]


def _check_names(needed: set[str], present: set[str], folder: Path) -> None:
    problems = []
    if missing := needed - present:
        problems.append(f"lacks {_listed(missing)}")
    if extra := present - needed:
        problems.append(f"has no place for {_listed(extra)}")
    if problems:
        raise UserError(f"With this config and these options, the model in {folder} {', and '.join(problems)}.")


def _listed(names: set[str]) -> str:
    shown = ", ".join(sorted(names)[:_MAX_NAMES_SHOWN])
    if len(names) > _MAX_NAMES_SHOWN:
        return f"{shown} and {len(names) - _MAX_NAMES_SHOWN} more"
    return shown


def _check_network(config: JsonConfig) -> None:
    """Refuses a config whose layers compute something other than PLATO-2's."""
    for key, (needed, default) in _NETWORK.items():
        if (value := config.get(key, default)) != needed:
            raise UserError(f"{config.path} has {key}={value!r}. PLATO's networks have {needed!r}.")


def _spec(config: JsonConfig, present: set[str], options: RunOptions) -> ModelSpec:
    """Returns the spec: sizes from the config, the objective from the tensors, the sample layout from the options."""
    size = ModelConfig(
        layers=config.layers("num_hidden_layers"),
        hidden=config.size("hidden_size"),
        heads=config.heads("num_attention_heads", "hidden_size"),
        ffn=config.optional_size("inner_hidden_size"),
        positions=config.size("max_position_embeddings"),
        types=config.size("type_vocab_size"),
        roles=config.size("role_type_size", least=0) if options.flag("use_role") else 0,
    )
    if "latent_embedding" in present:
        objective = ObjectiveConfig("latent", config.size("latent_type_size"))
    elif "next_sent_fc.w_0" in present:
        objective = ObjectiveConfig("coherence")
    else:
        objective = ObjectiveConfig("generation")
    return ModelSpec.of(size, options.sample_layout(size), config.size("vocab_size"), objective)
