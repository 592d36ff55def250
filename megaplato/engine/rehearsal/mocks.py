"""A rehearsal's mocks of CUDA's streams, of NCCL and of Triton. Each tells the recorder what was asked of it.

They replace names in torch and DeepSpeed, some of them private, for the rest of the process. So a rehearsal needs a
process of its own. Its test compares the counts with those of real ranks.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.runtime.zero import stage3
from deepspeed.runtime.zero.partitioned_param_coordinator import PartitionedParameterCoordinator
from torch import Tensor
from torch.distributed.pipelining import schedules
from torch.optim import adam
from torch.testing._internal.distributed.fake_pg import FakeStore

from megaplato.engine import internals
from megaplato.engine.rehearsal.events import Collective, HostWork, Mark, Sync, Wait
from megaplato.engine.rehearsal.recorder import Recorder, tensors_in
from megaplato.parallel.stopwatch import Stopwatch
from megaplato_kernels import launching
from megaplato_kernels.attention import fused
from megaplato_kernels.attention.packing import Packing
from megaplato_kernels.attention.tiles import visits

_MATMULS = {"forward": 2, "backward_queries": 3, "backward_keys": 4}  # the matmuls in each attention kernel
_TILE = 64


def _replace(owner: object, **replacements: object) -> None:
    for name, replacement in replacements.items():
        setattr(owner, name, replacement)


def join_fake_job(recorder: Recorder, ranks: int, per_node: int, axis_of: Callable[[Any], str]) -> None:
    """Makes this process rank 0 of a job on GPUs. `axis_of` names a process group."""
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE=str(ranks))
    internals.skip_compiled_extensions()
    internals.allow_stages_to_differ()  # there is no rank to compare with
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    _replace_streams(recorder, per_node)
    _replace_collectives(recorder, per_node, axis_of)
    _replace_kernels(recorder)
    _allow_meta_tensors(recorder)
    deepspeed.init_distributed("gloo")  # which finds the group made, and only notes the collectives' functions


def _replace_streams(recorder: Recorder, per_node: int) -> None:
    class Stream:
        def __init__(self, name: int | None = None) -> None:
            self.name = next(recorder.names) if name is None else name

        def wait_stream(self, other: "Stream") -> None:
            mark = next(recorder.names)
            recorder.events += [Mark(other.name, mark), Wait(self.name, mark)]

        def synchronize(self) -> None:
            recorder.events.append(Sync(self.name))

    class Event:
        def record(self) -> None:
            self.mark = next(recorder.names)
            recorder.events.append(Mark(recorder.stream, self.mark))

        def query(self) -> bool:
            return False  # so that the host waits wherever it might have to

        def synchronize(self) -> None:
            recorder.events.append(Wait(None, self.mark))

    @contextmanager
    def on(stream: Stream) -> Iterator[None]:
        before, recorder.stream = recorder.stream, stream.name
        yield
        recorder.stream = before

    # DeepSpeed's CPU accelerator, made to answer as its CUDA one does.
    accelerator = deepspeed.get_accelerator()
    _replace(type(accelerator), Stream=Stream, Event=Event)
    _replace(
        accelerator,
        stream=on,
        current_stream=lambda: Stream(recorder.stream),
        default_stream=lambda: Stream(0),
        synchronize=lambda: recorder.events.append(Sync(None)),
        is_synchronized_device=lambda: False,
        is_fp16_supported=lambda: True,
        device_name=lambda *_: "meta",
        current_device_name=lambda: "meta",
        device_count=lambda: per_node,
        on_accelerator=lambda tensor: tensor.is_meta,
        memory_stats=dict,
    )
    _replace(Tensor, record_stream=lambda *_: recorder.events.append(HostWork("view")))

    toggle = Stopwatch.toggle

    def note_and_toggle(stopwatch: Stopwatch) -> None:
        recorder.events.append(HostWork("timing"))
        toggle(stopwatch)

    _replace(Stopwatch, toggle=note_and_toggle)

    fetch = PartitionedParameterCoordinator.fetch_sub_module

    def note_and_fetch(*args: Any, **kwargs: Any) -> None:
        recorder.events.append(HostWork("fetch"))
        fetch(*args, **kwargs)

    _replace(PartitionedParameterCoordinator, fetch_sub_module=note_and_fetch)


def _replace_collectives(recorder: Recorder, per_node: int, axis_of: Callable[[Any], str]) -> None:
    class Work:
        def __init__(self) -> None:
            self.mark = next(recorder.names)

        def wait(self) -> None:
            recorder.events.append(Wait(recorder.stream, self.mark))

    def start(kind: str, size: int, group: Any, async_op: bool) -> Work | None:
        ranks = dist.get_process_group_ranks(group or dist.group.WORLD)
        in_node = sum(rank < per_node for rank in ranks)
        work = Work()
        recorder.events.append(Collective(kind, axis_of(group), len(ranks), in_node, size, recorder.stream, work.mark))
        if async_op:
            return work
        work.wait()
        return None

    def all_reduce(tensor: Tensor, op: Any = None, group: Any = None, async_op: bool = False) -> Any:
        return start("all_reduce", tensor.nbytes, group, async_op)

    def broadcast(tensor: Tensor, src: Any = None, group: Any = None, async_op: bool = False) -> Any:
        return start("broadcast", tensor.nbytes, group, async_op)

    def all_gather(output_tensor: Tensor, input_tensor: Tensor, group: Any = None, async_op: bool = False) -> Any:
        return start("all_gather", output_tensor.nbytes, group, async_op)

    def reduce_scatter(part: Tensor, whole: Tensor, op: Any = None, group: Any = None, async_op: bool = False) -> Any:
        return start("reduce_scatter", whole.nbytes, group, async_op)

    def send_and_receive(operations: list[dist.P2POp], desc: object = None) -> list[Any]:
        kinds = ("send" if each.op is dist.isend else "receive" for each in operations)
        return [start(kind, each.tensor.nbytes, each.group, True) for kind, each in zip(kinds, operations, strict=True)]

    _replace(
        dist,
        all_reduce=all_reduce,
        broadcast=broadcast,
        all_gather_into_tensor=all_gather,
        reduce_scatter_tensor=reduce_scatter,
        barrier=lambda *_, **__: None,
    )
    _replace(schedules, _batch_p2p=send_and_receive)


def _replace_kernels(recorder: Recorder) -> None:
    def launch(name: str, _grid: object, *arguments: Any, **_constants: Any) -> None:
        recorder.launch(name, sum(each.nbytes for each in tensors_in(arguments)))

    def launch_attention(kernel: str, tensors: list[Tensor], packing: Packing, *_dropout: float) -> None:
        _, kv_heads, size = tensors[1].shape
        if "visits" not in packing.plans:
            packing.plans["visits"] = len(visits(packing, _TILE, _TILE).first_keys)
        flops = _MATMULS[kernel] * 2 * _TILE**2 * packing.plans["visits"] * kv_heads * size
        recorder.launch(f"attention.{kernel}", sum(each.nbytes for each in tensors), attention_flops=flops)

    _replace(launching, launch=launch)
    _replace(fused, _launch=launch_attention)


def _allow_meta_tensors(recorder: Recorder) -> None:
    """Replaces what would read a tensor's values, or refuse its device."""

    def defragment(shards: list[Tensor]) -> Tensor:  # DeepSpeed's own goes by way of the host
        sizes = [shard.numel() for shard in shards]
        dtype = shards[0].dtype
        for shard in shards:
            shard.data = shard.new_empty(0)
        flat = torch.empty(sum(sizes), dtype=dtype, device="meta")
        for shard, run in zip(shards, flat.split(sizes), strict=True):
            shard.data = run
        return flat

    def as_list(tensor: Tensor, real: Callable[[Tensor], Any] = Tensor.tolist) -> Any:
        if not tensor.is_meta:
            return real(tensor)
        recorder.events.append(Sync(recorder.stream))
        return [1.0] * tensor.numel()

    def use_declared_shapes(_schedule: object, stages: list[Any], *_: Any, **__: Any) -> None:
        """Has the stages use the shapes that they were given. They would otherwise vote on that."""
        for stage in stages:
            stage._inference_mode = schedules.InferenceMode.STATIC

    _replace(stage3, defragment=defragment)
    _replace(adam, _device_dtype_check_for_fused=lambda *_, **__: None)
    _replace(Tensor, tolist=as_list)
    _replace(schedules._PipelineSchedule, _warmup_p2p=use_declared_shapes)
    _replace(torch.random, fork_rng=lambda *_, **__: nullcontext())
