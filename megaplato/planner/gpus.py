"""A performance model of a GPU, its links and its host, which estimates the time of one kernel or one collective.

All of the planner's times come from here. docs/planning.md has the model's errors on published H100 runs. Any other
GPU is assumed to reach the same share of each figure on its data sheet.
"""

import math
import re
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Self

import torch

from megaplato.errors import UserError
from megaplato.model.weights import DTYPES

_MATMUL_SHARE = 620 / 989  # of the peak FLOP/s, for a large matmul
_ATTENTION_SHARE = 250 / 989
_BANDWIDTH_SHARE = 0.85
_KERNEL_SECONDS = 2e-6  # the fixed overhead of any kernel
_UNALIGNED_SHARE = 0.3  # of a matmul's FLOP/s, if its rows are not a multiple of 16 bytes
# The tile sizes of a matmul, with the share of the full FLOP/s that each reaches.
_TILES = {(128, 256): 1, (256, 128): 1, (128, 192): 0.98, (192, 128): 0.98, (128, 128): 0.93, (64, 128): 0.75}

_COLLECTIVE_SECONDS = 8e-6
_SEND_SECONDS = 1e-5
_HOP_IN_A_NODE = 3e-6
_HOP_BETWEEN_NODES = 6e-6
_NETWORK_CARDS = 8  # in a node, at most one for each GPU
COLLECTIVE_SHARE = 0.12  # of the GPU, that NCCL takes from other kernels while it runs

# The host's seconds for each operation: a third of what was measured on a loaded 2 GHz Xeon.
HOST_KERNEL = 55e-6 / 3
HOST_COLLECTIVE = 100e-6 / 3
HOST_FETCH = 850e-6 / 3  # ZeRO-3's hooks around one module's forward or backward pass
HOST_VIEW = 7.1e-6 / 3


@dataclass(frozen=True)
class Gpu:
    """A GPU's specifications, and the time estimates that follow from them."""

    name: str
    memory_gb: float
    peak: float  # dense half-precision FLOP/s, with float32 accumulation, which halves it on GeForce cards
    float32_peak: float  # without tensor cores, as torch multiplies float32 by default
    bandwidth: float  # of its memory, in bytes a second
    multiprocessors: int
    bus: float  # bytes a second that a collective reaches inside a node
    network: float  # and between nodes, for each GPU
    has_bf16: bool = True  # a card without it has no fused attention either

    def dtype_for(self, precision: str) -> torch.dtype:
        """Returns the compute dtype of a run with this train.precision."""
        if precision == "bf16" and not self.has_bf16:
            raise UserError(f"A {self.name} has no bf16. Use train.precision=fp16.")
        return DTYPES.get(precision, torch.bfloat16 if self.has_bf16 else torch.float16)

    def computing_in(self, dtype: torch.dtype) -> Self:
        return replace(self, peak=self.float32_peak) if dtype == torch.float32 else self

    def memory_seconds(self, size: float) -> float:
        """Returns the time of a memory-bound kernel that reads and writes `size` bytes in all."""
        return size / (self.bandwidth * _BANDWIDTH_SHARE) + _KERNEL_SECONDS

    def matmul_seconds(self, rows: int, columns: int, depth: int, size: float, *, aligned: bool = True) -> float:
        """Returns the time of a [rows, depth] x [depth, columns] matmul that reads and writes `size` bytes."""
        if not rows * columns:
            return self.memory_seconds(size)
        rate = self.peak * _MATMUL_SHARE * min(1, self._occupancy(rows, columns) / 0.97)
        if not aligned:
            rate *= _UNALIGNED_SHARE
        return max(2 * rows * columns * depth / rate + _KERNEL_SECONDS, self.memory_seconds(size))

    def _occupancy(self, rows: int, columns: int) -> float:
        """Returns the share of the full FLOP/s that the best tile size reaches.

        Tiles run in waves of one for each multiprocessor, and the last wave is partly empty.
        """
        shares = []
        for (height, width), share in _TILES.items():
            waves = math.ceil(math.ceil(rows / height) * math.ceil(columns / width) / self.multiprocessors)
            shares.append(share * rows * columns / (waves * self.multiprocessors * height * width))
        return max(shares)

    def attention_seconds(self, flops: float, size: float) -> float:
        return max(flops / (self.peak * _ATTENTION_SHARE) + _KERNEL_SECONDS, self.memory_seconds(size))

    def collective_seconds(self, kind: str, size: float, ranks: int, in_node: int) -> float:
        """Returns the time of a collective among `ranks`, with `in_node` on each node. `size` is the whole tensor's."""
        if ranks == 1:
            return 0
        nodes = ranks // in_node
        if kind in ("send", "receive"):
            return _SEND_SECONDS + size / (self.network if nodes > 1 else self.bus)
        rate = self.bus if nodes == 1 else min(self.bus, self.network * min(in_node, _NETWORK_CARDS))
        sent = size * (ranks - 1) / ranks
        hops = (ranks - nodes) * _HOP_IN_A_NODE + (nodes - 1) * _HOP_BETWEEN_NODES  # once around a ring
        if kind == "all_reduce":  # which goes around the ring twice, or up and down a tree
            sent *= 2
            hops = 2 * min(hops, in_node * _HOP_IN_A_NODE + 2 * math.log2(ranks / in_node) * _HOP_BETWEEN_NODES)
        elif size < 2**20:  # NCCL has a quicker protocol for small messages
            hops /= 3
        return _COLLECTIVE_SECONDS + hops + sent / rate


# The bus is four fifths of NVLink's rate in one direction, or of PCIe's. The network is nine tenths of the NIC that
# NVIDIA's own servers of that generation have for each GPU.
# From the L4 on, the memory is what torch reports, and the network is taken to be 10 Gbit/s.
GPUS = {
    gpu.name.upper().replace(" ", ""): gpu
    for gpu in (
        Gpu("H100", 80, 989e12, 67e12, 3.35e12, 132, bus=360e9, network=45e9),
        Gpu("H200", 140, 989e12, 67e12, 4.8e12, 132, bus=360e9, network=45e9),
        Gpu("B200", 178, 2250e12, 75e12, 7.7e12, 148, bus=720e9, network=45e9),
        Gpu("A100", 80, 312e12, 19.5e12, 2.04e12, 108, bus=240e9, network=22.5e9),
        Gpu("L40S", 45, 362e12, 91.6e12, 0.864e12, 142, bus=25e9, network=22.5e9),
        Gpu("L4", 22, 121e12, 30.3e12, 0.3e12, 58, bus=25e9, network=1.1e9),
        Gpu("A10", 22, 125e12, 31.2e12, 0.6e12, 72, bus=25e9, network=1.1e9),
        Gpu("A10G", 22, 70e12, 35e12, 0.6e12, 80, bus=25e9, network=1.1e9),
        Gpu("T4", 14.6, 65e12, 8.1e12, 0.32e12, 40, bus=12.5e9, network=1.1e9, has_bf16=False),
        Gpu("3060", 11.6, 25.5e12, 12.7e12, 0.36e12, 28, bus=25e9, network=1.1e9),
        Gpu("3090", 23.6, 71e12, 35.6e12, 0.936e12, 82, bus=25e9, network=1.1e9),
        Gpu("4060", 7.6, 30.2e12, 15.1e12, 0.272e12, 24, bus=12.5e9, network=1.1e9),
        Gpu("4060 Ti", 15.6, 44.1e12, 22.1e12, 0.288e12, 34, bus=12.5e9, network=1.1e9),
        Gpu("4070", 11.6, 58.3e12, 29.1e12, 0.504e12, 46, bus=25e9, network=1.1e9),
        Gpu("4080", 15.6, 97.5e12, 48.7e12, 0.717e12, 76, bus=25e9, network=1.1e9),
        Gpu("4090", 23.5, 165.2e12, 82.6e12, 1.008e12, 128, bus=25e9, network=1.1e9),
        Gpu("5080", 15.5, 112.6e12, 56.3e12, 0.96e12, 84, bus=50e9, network=1.1e9),
        Gpu("5090", 31.3, 209.5e12, 104.8e12, 1.792e12, 170, bus=50e9, network=1.1e9),
    )
}


def known_gpu(name: str) -> Gpu | None:
    """Returns the GPU for a driver's name, such as `NVIDIA A100-SXM4-80GB` or `NVIDIA GeForce RTX 4060 Ti`, or None.

    A variant that has no entry of its own, such as a 4070 Ti, counts as the plain card.
    """
    words = re.sub(r"RTX|[-_]", " ", name.upper()).split()
    pairs = (first + second for first, second in pairwise(words))
    return next((GPUS[word] for word in (*pairs, *words) if word in GPUS), None)


def gpu_named(name: str) -> Gpu:
    if gpu := known_gpu(name):
        return gpu
    raise UserError(f"The planner has no model of a {name}. Name the nearest of {', '.join(GPUS)}, with --gpu-memory.")
