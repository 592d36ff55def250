"""Every use of DeepSpeed's private names, with its reason. tests/engine/test_internals.py takes away each in turn."""

from functools import cache
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.runtime.zero import partitioned_param_coordinator
from deepspeed.utils import safe_get_local_fp32_param, safe_get_local_grad, safe_get_local_optimizer_state
from deepspeed.utils import safe_set_local_grad as set_local_grad
from torch import Tensor, nn

from megaplato.parallel.grid import Grid

MOMENTS = ("exp_avg", "exp_avg_sq")
_SCALER_STATE = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


def skip_compiled_extensions() -> None:
    """On a CPU, DeepSpeed would otherwise spend a minute compiling a C++ all-reduce, and fail without a compiler."""
    deepspeed.ops.__compatible_ops__ = {"deepspeed_shm_comm": False}  # merely reading it would start a compiler


def count_cpus_once() -> None:
    """On a CPU, DeepSpeed would otherwise start `numactl` again for every bucket of gradients."""
    accelerator = deepspeed.get_accelerator()
    accelerator.device_count = cache(accelerator.device_count)


def allow_stages_to_differ() -> None:
    """From inside forward, ZeRO-3 compares the order of modules over the whole job. Under a pipeline that deadlocks."""
    partitioned_param_coordinator.assert_ints_same_as_other_ranks = lambda ints: None


def count_in_gradient_norm(parameter: nn.Parameter, counted: bool) -> None:
    """Left alone, DeepSpeed counts parameters on the first pipeline stage only, and a tied one twice."""
    parameter.model_parallel = counted  # type: ignore[attr-defined]


def release_after_every_backward(engine: Any) -> None:
    """ZeRO-3 frees a module when a counter set by its latest forward reaches 0.

    A pipeline runs backwards in a row, and all but the first would keep the whole stage gathered. So the counter is
    reset each time it fires.
    """
    hooks = engine.optimizer.parameter_offload
    counts = {}
    release = hooks.post_sub_module_backward_function

    def remember(module: nn.Module, _inputs: object) -> None:
        counts[module] = module.ds_grads_remaining

    def release_and_reset(module: nn.Module) -> None:
        release(module)
        module.ds_grads_remaining = counts[module]

    hooks.post_sub_module_backward_function = release_and_reset
    for module in engine.module.modules():
        module.register_forward_pre_hook(remember)


def sum_tied_gradient(engine: Any, weight: Any, grid: Grid) -> None:
    """Nothing in DeepSpeed adds up the gradients of a weight that two stages hold."""
    if engine.zero_optimization_stage() == 3:
        gradient = safe_get_local_grad(weight)  # both ends have the same shards
        dist.all_reduce(gradient, group=grid.ends)
        set_local_grad(weight, gradient)
        return
    # safe_set_full_grad would write to a buffer that a bf16 or fp16 step does not read.
    buffers = (getattr(weight, name, None) for name in ("_hp_grad", "grad_accum", "grad"))
    gradient = next(buffer for buffer in buffers if buffer is not None)
    dist.all_reduce(gradient, group=grid.ends)
    # ZeRO-1 has yet to average over replicas, in an order that differs by stage. Equal terms make the order moot.
    dist.all_reduce(gradient.div_(grid.dp.size()), group=grid.dp)


def create_adam_state(engine: Any) -> None:
    """Adam makes its state at its first step, which is too late to load a checkpoint into."""
    zero, adam = engine.optimizer, engine.basic_optimizer
    is_zero_3 = engine.zero_optimization_stage() == 3
    flats = zero.fp32_partitioned_groups_flat if is_zero_3 else [group["params"][0] for group in adam.param_groups]
    for flat in flats:
        adam.state[flat] = {name: torch.zeros_like(flat) for name in MOMENTS}
    if not is_zero_3:
        zero._lazy_init_hp_params_optimizer_state()


def master_state(parameter: Any, grid: Grid) -> tuple[int, dict[str, Tensor]]:
    """Views of this rank's flat run of the float32 weight and Adam's moments, and where the run starts.

    DeepSpeed's setters fail on a size that the replicas do not divide, and at ZeRO-1 its getters gather.
    """
    if hasattr(parameter, "ds_id"):
        weight = safe_get_local_fp32_param(parameter).detach()
        moments = {name: safe_get_local_optimizer_state(parameter, name) for name in MOMENTS}
        return grid.dp.rank() * len(weight), {"weight": weight, **moments}
    mapping = parameter._hp_mapping
    if mapping is None:  # all of it is on other replicas
        return 0, {}
    moments = {name: mapping.get_hp_fragment(name) for name in MOMENTS}
    return mapping.lp_fragment_address.start, {"weight": mapping.get_hp_fragment().detach(), **moments}


def refresh_working_weights(engine: Any) -> None:
    """Forward reads a copy of the float32 weights, which DeepSpeed refreshes only after a step."""
    if engine.zero_optimization_stage() == 3:
        for parameter in engine.module.parameters():
            parameter.ds_tensor.data.copy_(safe_get_local_fp32_param(parameter))
        engine.empty_partition_cache()
    else:
        engine.optimizer.update_lp_params()


def loss_scaler(engine: Any) -> Any:
    return engine.optimizer.loss_scaler


def keep_going_at_least_scale(engine: Any) -> None:
    """DeepSpeed would raise a bare Exception. The training loop gives up in the same way for every precision."""
    loss_scaler(engine).raise_error_at_min_scale = False


def scaler_state(engine: Any) -> dict[str, float]:
    """Empty unless the loss is scaled dynamically."""
    if not (engine.fp16_enabled() and loss_scaler(engine).dynamic):
        return {}
    return {name: getattr(loss_scaler(engine), name) for name in _SCALER_STATE}


def scale_can_fall(engine: Any) -> bool:
    return bool(scaler_state(engine)) and loss_scaler(engine).cur_scale > loss_scaler(engine).min_scale


def restore_scaler(engine: Any, state: dict[str, float]) -> None:
    for name in scaler_state(engine).keys() & state.keys():
        setattr(loss_scaler(engine), name, state[name])


def gradient_norm(engine: Any, scale_before_step: float) -> float:
    """In fp16, ZeRO-3 divides the norm by the new loss scale, and so halves it on a step that doubles the scale."""
    norm = float(engine.get_global_grad_norm())
    if engine.fp16_enabled() and engine.zero_optimization_stage() == 3:
        return norm * engine.optimizer.loss_scale / scale_before_step
    return norm
