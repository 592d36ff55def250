"""Builds the DeepSpeed config.

This file does not import DeepSpeed, so a bad setting is refused at once, and the planner can use it.
"""

import math
import re
from typing import Any

import torch
from omegaconf import OmegaConf

from megaplato.config import Config, dotted
from megaplato.errors import UserError
from megaplato.model.cost import layer_weights
from megaplato.model.spec import ModelSpec
from megaplato.parallel.grid import ParallelLayout

_BATCH = "set train.batch_tokens and train.micro_tokens"
# Settings that would silently change the result, or break checkpoints.
_REFUSED = {
    "train_batch_size": _BATCH,
    "train_micro_batch_size_per_gpu": _BATCH,
    "gradient_accumulation_steps": _BATCH,
    "managed_gradient_accumulation": _BATCH,
    "gradient_clipping": "set train.clip",
    "optimizer": "set train.lr, train.adam_eps and train.weight_decay",
    "scheduler": "set train.schedule",
    "fp16.enabled": "set train.precision",
    "bf16.enabled": "set train.precision",
    "torch_autocast": "set train.precision",
    "tensor_parallel": "set parallel.tp",
    "pipeline": "set parallel.pp",
    "zero_optimization.stage": "set parallel.zero",
}
# In these sections, many settings move or retype the state that checkpoints read in place, with no error. So only
# those that are known to leave it alone are let through.
_ALLOWED = {
    "zero_optimization": r"reduce_bucket_size|overlap_comm|contiguous_gradients|reduce_scatter"
    r"|stage3_(prefetch_bucket_size|max_live_parameters|max_reuse_distance|(param|model)_persistence_threshold)",
    "fp16": r"loss_scale(_window)?|initial_scale_power|(consecutive_)?hysteresis|min_loss_scale",
    "bf16": "",
    "data_types": "",
}


_SMALL = 2**20  # elements. Gradients below this size are reduced together


def deepspeed_settings(config: Config, spec: ModelSpec, layout: ParallelLayout, dtype: torch.dtype) -> dict[str, Any]:
    for key, _ in dotted(config.parallel.deepspeed):
        for refused, remedy in _REFUSED.items():
            if f"{key}.".startswith(f"{refused}."):
                raise UserError(f"parallel.deepspeed.{key} cannot be set: {remedy}.")
        section, _, name = key.partition(".")
        if section in _ALLOWED and not (name and re.fullmatch(_ALLOWED[section], name)):
            raise UserError(f"parallel.deepspeed.{key} is not supported. docs/parallelism.md lists what is.")

    live = 2 * max(layer_weights(spec) // layout.tp, 4 * _SMALL)
    # A block is one large parameter, which is best gathered and reduced alone: joining it to others would copy it.
    zero = {
        "stage": 3,  # ZeRO-1 is ZeRO-3 with the weights kept gathered: see gathering.py
        "sub_group_size": 10**12,  # one sub-group for each parameter group
        "contiguous_gradients": False,
        "memory_efficient_linear": False,  # it would replace F.linear, which no layer uses, for the whole process
        "reduce_bucket_size": _SMALL,
        "stage3_prefetch_bucket_size": 1,  # each fetch starts the gather of one more parameter
        "stage3_max_live_parameters": live,
        "stage3_max_reuse_distance": live,
    }
    ours = {
        "train_micro_batch_size_per_gpu": 1,
        "managed_gradient_accumulation": False,
        "gradient_clipping": config.train.clip,
        "zero_optimization": zero,
        "bf16": {"enabled": dtype == torch.bfloat16},
        "fp16": {"enabled": dtype == torch.float16, "initial_scale_power": 15},
        "data_types": {"grad_accum_dtype": "fp32"},
        "timers": {"throughput": {"enabled": False}},  # it would make the host wait for the GPU at every forward
    }
    merged: Any = OmegaConf.to_container(OmegaConf.merge(ours, config.parallel.deepspeed))
    if layout.held or spec.lora.rank:  # DeepSpeed then gathers and reduces nothing
        merged["zero_optimization"] |= {"stage3_param_persistence_threshold": 0, "reduce_scatter": False}
    return merged


def max_live_parameters(config: Config) -> float:
    """Returns how many parameters the user lets ZeRO-3 keep gathered, or infinity if there is no limit."""
    limit = dict(dotted(config.parallel.deepspeed)).get("zero_optimization.stage3_max_live_parameters")
    return limit if isinstance(limit, int | float) else math.inf
