"""The events of a recorded step: what a rank's host asks of its GPU, in order. Stream 0 runs the model."""

from dataclasses import dataclass
from typing import Literal, NamedTuple


class Matmul(NamedTuple):
    """Holds the shape of a matmul: [rows, depth] times [depth, columns]."""

    rows: int
    columns: int
    depth: int
    aligned: bool


class Kernel(NamedTuple):
    name: str
    stream: int
    size: int  # the bytes that it reads and writes
    matmul: Matmul | None = None
    attention_flops: int = 0
    calls: int = 0  # the Python calls made so far, while they were being counted


class Collective(NamedTuple):
    kind: str
    group: str  # the axis of the grid
    ranks: int
    in_node: int  # how many of them are in this rank's node
    size: int  # the bytes of the whole tensor
    stream: int  # the one that it waits for
    mark: int  # the number of the mark at its end


class Mark(NamedTuple):
    """Marks the moment at which a stream has done all that it has been given so far, as a CUDA event does."""

    stream: int
    mark: int


class Wait(NamedTuple):
    """Records that a stream waits for a mark. If `stream` is None, the host waits."""

    stream: int | None
    mark: int


class Sync(NamedTuple):
    """Records that the host waits until a stream is idle. If `stream` is None, it waits for the whole GPU."""

    stream: int | None


class HostWork(NamedTuple):
    """Records host work: ZeRO-3's fetch of a module's weights, a view on one of its streams, or a timing event."""

    kind: Literal["fetch", "view", "timing"]


Event = Kernel | Collective | Mark | Wait | Sync | HostWork


@dataclass(frozen=True)
class Recording:
    events: list[Event]
    micro_batches: slice  # the events between the first forward's start and the last backward's end
    micro_batch_count: int
    tokens: int  # in the step, over all ranks
    flops: float  # this rank's, as MFU counts them
    parameters: int  # this rank's, before ZeRO shards them
    peak_bytes: int  # in tensors
    counted_calls: list[Event]  # the events of another, shorter step, in which Python's calls were counted
