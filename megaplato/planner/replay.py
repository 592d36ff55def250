"""Replays a rehearsal's events on the GPU's performance model, to estimate how long the step would take.

The host, each stream and each process group have a clock. Work starts when the host has launched it and its stream is
free. Kernels and collectives on side streams compete for the same GPU, so the main stream is charged for them too.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence

from megaplato.engine.rehearsal.events import Collective, Event, HostWork, Kernel, Mark, Sync, Wait
from megaplato.planner.gpus import COLLECTIVE_SHARE, HOST_COLLECTIVE, HOST_FETCH, HOST_KERNEL, HOST_VIEW, Gpu


def kind_of(kernel: Kernel) -> str:
    """Returns a kernel's category. "copies" are the kernels that ZeRO runs around its collectives, on side streams."""
    if kernel.matmul:
        return "products"
    if kernel.attention_flops:
        return "attention"
    return "copies" if kernel.stream else "pointwise"


def _kernel_seconds(kernel: Kernel, gpu: Gpu) -> float:
    if matmul := kernel.matmul:
        return gpu.matmul_seconds(matmul.rows, matmul.columns, matmul.depth, kernel.size, aligned=matmul.aligned)
    return gpu.attention_seconds(kernel.attention_flops, kernel.size)  # with no FLOPs, this is the memory-bound time


def replay(events: Sequence[Event], gpu: Gpu) -> dict[str, float]:
    """Returns the step's seconds under "step", and the seconds of each kind of work. The kinds overlap in time."""
    host = 0.0
    clocks: dict[Hashable, float] = defaultdict(float)
    marks: dict[int, float] = defaultdict(float)
    owed = 0.0  # side streams' time that has not yet been charged to the main stream
    spent: dict[str, float] = defaultdict(float)

    def on_host(seconds: float) -> float:
        spent["host"] += seconds
        return host + seconds

    for event in events:
        match event:
            case Kernel():
                host = on_host(HOST_KERNEL)
                seconds = _kernel_seconds(event, gpu)
                spent[kind_of(event)] += seconds
                if event.stream:
                    owed += seconds
                else:
                    clocks[0] += owed
                    owed = 0
                clocks[event.stream] = max(clocks[event.stream], host) + seconds
            case Collective():
                host = on_host(HOST_COLLECTIVE)
                seconds = gpu.collective_seconds(event.kind, event.size, event.ranks, event.in_node)
                spent["collectives"] += seconds
                link = (event.group, event.kind) if event.kind in ("send", "receive") else event.group
                marks[event.mark] = clocks[link] = max(clocks[link], clocks[event.stream], host) + seconds
                if event.stream:
                    owed += COLLECTIVE_SHARE * seconds
            case HostWork():
                host = on_host({"fetch": HOST_FETCH, "view": HOST_VIEW, "timing": HOST_KERNEL}[event.kind])
            case Mark():
                marks[event.mark] = max(clocks[event.stream], host)
            case Wait(stream=None):
                host = max(host, marks[event.mark])
            case Wait():
                clocks[event.stream] = max(clocks[event.stream], marks[event.mark])
            case Sync(stream=None):
                host = max(host, *clocks.values())
            case Sync():
                host = max(host, clocks[event.stream])
    return {"step": max(host, *clocks.values()), **spent}
