"""What a rank asks of its GPU in a step, in the order in which its host asks. Stream 0 runs the model."""

from dataclasses import dataclass
from typing import Literal, NamedTuple


class Product(NamedTuple):
    """[rows, depth] times [depth, columns]."""

    rows: int
    columns: int
    depth: int
    aligned: bool


class Kernel(NamedTuple):
    name: str
    stream: int
    size: int  # the bytes that it reads and writes
    product: Product | None = None
    attention_flops: int = 0
    calls: int = 0  # Python's, since they began to be counted


class Collective(NamedTuple):
    kind: str
    group: str  # the axis of the grid
    ranks: int
    in_node: int  # how many of them are in this rank's node
    size: int  # the bytes of the whole tensor
    stream: int  # the one that it waits for
    mark: int  # names its end


class Mark(NamedTuple):
    """Names the moment at which a stream has done all that it has been given so far."""

    stream: int
    mark: int


class Wait(NamedTuple):
    """A stream or, if that is None, the host waits for a mark."""

    stream: int | None
    mark: int


class Sync(NamedTuple):
    """The host waits until a stream or, if that is None, the whole GPU has run out of work."""

    stream: int | None


class HostWork(NamedTuple):
    """ZeRO-3's fetch of a module's parameters, a view that it makes on one of its own streams, or a timing event."""

    kind: Literal["fetch", "view", "timing"]


Event = Kernel | Collective | Mark | Wait | Sync | HostWork


@dataclass(frozen=True)
class Recording:
    events: list[Event]
    micro_batches: slice  # the events between the first forward's start and the last backward's end
    micro_batch_count: int
    tokens: int  # of all ranks
    flops: float  # of this rank, as MFU counts them
    parameters: int  # of this rank, before ZeRO shards them
    peak_bytes: int  # in tensors
    counted_calls: list[Event]  # of another, shorter step, whose kernels note Python's calls
