"""Every use of DeepSpeed's private names, with its reason. tests/engine/test_internals.py disables each in turn.

A function that takes an engine changes only that one. The others change DeepSpeed for the rest of the process, and so
for the later phases of a run too.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.runtime.comm.coalesced_collectives import reduce_scatter_coalesced
from deepspeed.runtime.zero import partitioned_param_coordinator, stage3
from deepspeed.utils import (
    safe_get_local_fp32_param,
    safe_get_local_grad,
    safe_get_local_optimizer_state,
    set_z3_leaf_module,
)
from torch import Tensor, nn

MOMENTS = ("exp_avg", "exp_avg_sq")
_SCALER_STATE = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


def skip_compiled_extensions() -> None:
    """Stops DeepSpeed from compiling its C++ all-reduce on a CPU, which takes a minute and needs a compiler."""
    deepspeed.ops.__compatible_ops__ = {"deepspeed_shm_comm": False}  # merely reading it would start a compiler


def count_cpus_once() -> None:
    """Caches the device count. On a CPU, DeepSpeed would start `numactl` again for every bucket of gradients."""
    accelerator = deepspeed.get_accelerator()
    accelerator.device_count = cache(accelerator.device_count)


@cache
def skip_steps_quietly() -> None:
    """Silences DeepSpeed's warning that a skipped step's gradient is not finite.

    That is untrue of a step that was skipped on request. The training loop logs the true cause.
    """
    deepspeed.utils.logger.addFilter(lambda record: "Gradients are non-finite" not in record.getMessage())


def allow_stages_to_differ() -> None:
    """Disables ZeRO-3's check that all ranks of the job run their modules in the same order.

    The check runs inside forward, and under a pipeline it deadlocks. In a later phase it fails even with no pipeline,
    since the stages have by then numbered their modules differently.
    """
    partitioned_param_coordinator.assert_ints_same_as_other_ranks = lambda ints: None


def gather_as_one(block: nn.Module) -> None:
    """Has ZeRO-3 gather all of a layer's modules together, since transformers' layers read their children's weights.

    It would then reduce their gradients from one hook on the layer, which fires too early if the layer's input is a
    keyword, and which `remove_hooks` would miss. So each parameter keeps a hook of its own.
    """
    if any(block.children()):
        set_z3_leaf_module(block, True)
        stage3.z3_leaf_parameter = lambda _: False


def release_after_every_backward(engine: Any) -> None:
    """Has ZeRO-3 release a module's weights after each of several backward passes in a row.

    It releases them when a counter set by the module's latest forward reaches 0. A pipeline runs backwards in a row,
    and all except the first would keep the whole stage gathered. So the counter is reset each time it fires.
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


def scatter_without_copies() -> None:
    """Replaces DeepSpeed's reduce-scatter with one that divides only this rank's part of the result.

    DeepSpeed's divides the whole gradient before it reduces it, which is far more work.
    """

    def mean_parts(gradients: list[Tensor], group: dist.ProcessGroup) -> list[Tensor]:
        whole = gradients[0].view(-1)
        if len(gradients) > 1 or len(whole) % group.size():  # small ones, which it joins, or one that it must pad
            return reduce_scatter_coalesced(gradients, group)
        part = whole.new_empty(len(whole) // group.size())
        dist.reduce_scatter_tensor(part, whole, group=group)
        return [part.div_(group.size())]

    stage3.reduce_scatter_coalesced = mean_parts


def reducing_stream(engine: Any) -> Any:
    """Returns the stream on which ZeRO reduces gradients, or None on a CPU."""
    return engine.optimizer.reduce_and_partition_stream


def wait_on_the_device_only(engine: Any) -> None:
    """Has the current stream wait for the reducing stream after each backward, in place of the host.

    While the host waited, the GPU would run out of work.
    """
    if stream := reducing_stream(engine):
        stream.synchronize = lambda: deepspeed.get_accelerator().current_stream().wait_stream(stream)


def report_written_gradients(engine: Any, report: Callable[[nn.Parameter], None]) -> None:
    """Calls `report` whenever a reduced gradient has been added to its shard. DeepSpeed has no hook for that."""
    write = engine.optimizer.partition_grads

    def write_and_report(parameters: list[nn.Parameter], parts: list[Tensor]) -> None:
        write(parameters, parts)
        for parameter in parameters:
            report(parameter)

    engine.optimizer.partition_grads = write_and_report


def remove_hooks(engine: Any) -> None:
    """Stops ZeRO-3 from gathering, releasing and reducing. It cannot be told to do so once a step, in float32."""
    engine.optimizer.parameter_offload._remove_module_hooks()
    for hook in engine.optimizer._grad_acc_hooks:
        hook.remove()


def working_shard(parameter: Any) -> Tensor:
    """Returns this rank's shard of a parameter, in the precision of the forward pass."""
    return parameter.ds_tensor.data


def point_at(parameter: Any, gathered: Tensor) -> None:
    """Makes a parameter a view of the flat buffer that its weights are gathered into."""
    parameter.data = gathered[: parameter.ds_numel].view(parameter.ds_shape)


def gradient_buffer(engine: Any) -> Tensor:
    """Returns the flat float32 buffer of this rank's gradient shards, which the optimiser step reads."""
    return engine.optimizer.grad_partitions_flat_buffer


def gradient_shards(engine: Any) -> dict[nn.Parameter, Tensor]:
    """Returns each parameter's view of the gradient buffer."""
    return {parameter: safe_get_local_grad(parameter) for parameter in engine.module.parameters()}


def gradient_runs(engine: Any) -> Sequence[Tensor]:
    """Returns each parameter group's slice of the gradient buffer."""
    return gradient_buffer(engine).split([len(master) for master in engine.optimizer.fp32_partitioned_groups_flat])


def step_in_place(engine: Any, norm: Callable[[Sequence[Tensor]], Tensor]) -> None:
    """Has the step use the gradient buffer in place, and get its norm by calling `norm` on the groups' slices.

    DeepSpeed would copy each group's run, and then copy it in float64 for the norm. In that norm it would count some
    parameters on the first pipeline stage only, and a tied one twice. And it would make two collectives for each group,
    which deadlock where the stages' groups differ.
    """
    zero = engine.optimizer
    masters = zero.fp32_partitioned_groups_flat
    runs = gradient_runs(engine)

    def attach_gradient(group: int) -> None:
        masters[group].grad = runs[group]

    zero._prepare_fp32_grad_for_sub_group = attach_gradient
    zero._get_norm_groups = lambda: [norm(runs)]
    zero._fill_missing_grad_partitions = lambda: None  # GradientReducer.finish has done that


def update_with(engine: Any, update: Callable[[int, Tensor, float, Tensor], None]) -> None:
    """Has `update` clip a group's gradient, take Adam's step and write the working weights, all in one pass.

    It is given the group's number, its float32 weights, a factor for their gradient, and the working weights.
    """
    zero = engine.optimizer

    def clip_and_update(group: int, norm: Tensor) -> None:
        master, working = zero.fp32_partitioned_groups_flat[group], zero.fp16_partitioned_groups_flat[group]
        update(group, master, 1 / float(zero._combined_grad_scale(norm)), working)

    zero.unscale_and_clip_grads = clip_and_update
    zero._optimizer_step = zero._reassign_or_swap_out_partitioned_parameters = lambda _: None


def create_adam_state(engine: Any) -> None:
    """Creates Adam's moments. Adam would do so at its first step, which is too late to load a checkpoint into."""
    for master in engine.optimizer.fp32_partitioned_groups_flat:
        engine.basic_optimizer.state[master] = {name: torch.zeros_like(master) for name in MOMENTS}


def master_state(parameter: nn.Parameter) -> dict[str, Tensor]:
    """Returns views of this rank's shard of the float32 weight and of Adam's moments.

    They are written in place, since DeepSpeed's setters fail on a size that the replicas do not divide.
    """
    moments = {name: safe_get_local_optimizer_state(parameter, name) for name in MOMENTS}
    return {"weight": safe_get_local_fp32_param(parameter).detach(), **moments}


def refresh_working_weights(engine: Any, copy: Callable[[Tensor, Tensor], object]) -> None:
    """Copies the float32 weights to those that forward reads. DeepSpeed does so only after a step."""
    for parameter in engine.module.parameters():
        copy(working_shard(parameter), safe_get_local_fp32_param(parameter).detach())
    engine.empty_partition_cache()


def loss_scaler(engine: Any) -> Any:
    return engine.optimizer.loss_scaler


def keep_going_at_min_scale(engine: Any) -> None:
    """Stops DeepSpeed from raising a bare Exception on an overflow at the minimum loss scale.

    The training loop decides when to give up, in the same way for every precision.
    """
    loss_scaler(engine).raise_error_at_min_scale = False


def scaler_state(engine: Any) -> dict[str, float]:
    """Returns the state of the dynamic loss scaler, or an empty dict if there is none."""
    if not (engine.fp16_enabled() and loss_scaler(engine).dynamic):
        return {}
    return {name: getattr(loss_scaler(engine), name) for name in _SCALER_STATE}


def scale_can_fall(engine: Any) -> bool:
    return bool(scaler_state(engine)) and loss_scaler(engine).cur_scale > loss_scaler(engine).min_scale


def restore_scaler(engine: Any, state: dict[str, float]) -> None:
    for name in scaler_state(engine).keys() & state.keys():
        setattr(loss_scaler(engine), name, state[name])


def gradient_norm(engine: Any, scale_before_step: float) -> float:
    """Returns the last step's gradient norm, without the loss scale.

    In fp16, ZeRO-3 divides the norm by the new loss scale, and so would halve it on a step that doubles the scale.
    """
    norm = float(engine.get_global_grad_norm())
    if engine.fp16_enabled():
        return norm * engine.optimizer.loss_scale / scale_before_step
    return norm
