"""Measures a run's throughput and its model FLOPs utilisation (MFU)."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from megaplato.config import GB
from megaplato.data.loader import Step
from megaplato.engine.hardware import peak_memory
from megaplato_kernels.linear import linear

log = logging.getLogger(__name__)

# Dense half-precision TFLOP/s with float32 accumulation, from NVIDIA's data sheets. The first matching name is used.
_PEAK_TFLOPS = {
    "GB200": 2500,
    "B200": 2250,
    "H200 NVL": 835,
    "H200": 989,
    "GH200": 989,
    "H100 NVL": 835,
    "H100 PCIe": 756,
    "H100": 989,
    "A100": 312,
    "A800": 312,
    "L40S": 362,
    "A40": 150,
    "A10": 125,
    "L4": 121,
    "V100": 125,
    "T4": 65,
}


def named_peak(gpu: str) -> float | None:
    words = f" {gpu.replace('-', ' ')} "
    return next((tflops * 1e12 for name, tflops in _PEAK_TFLOPS.items() if f" {name} " in words), None)


def matmul_flops(x: Tensor, matmul: Callable[[Tensor, Tensor], Tensor]) -> float:
    """Returns the FLOP/s of multiplying the square matrix `x` by itself, as the best of four tries."""
    times = []
    for _ in range(4):
        started = time.perf_counter()
        matmul(x, x)[0, 0].item()  # `item` synchronises with a GPU
        times.append(time.perf_counter() - started)
    return 2 * len(x) ** 3 / min(times)


def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """Returns the FLOP/s that MFU is measured against: the peak on the GPU's data sheet.

    For float32, an unknown GPU, a MIG instance or a CPU, it measures a large matmul instead.
    """
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    named = named_peak(name) if dtype != torch.float32 and "MIG" not in name else None
    size = 4096 if device.type == "cuda" else 512
    peak = named or matmul_flops(torch.ones(size, size, device=device, dtype=dtype), linear)
    log.info(
        "MFU is against %.3g TFLOP/s: the %s's %s.",
        peak / 1e12,
        name,
        "peak" if named else "measured matmul throughput",
    )
    return peak


@dataclass
class ThroughputMeter:
    """Accumulates tokens, FLOPs and time over the steps since the last `read`, excluding validation and saving."""

    device: torch.device
    peak: float  # FLOP/s of this rank
    tokens: int = 0  # of all ranks
    reply_tokens: int = 0
    flops: float = 0  # of this rank
    seconds: float = 0
    waited: float = 0  # the part of those seconds that went to waiting for data

    def add(self, step: Step, flops: float, seconds: float, waited: float) -> None:
        self.tokens += step.tokens
        self.reply_tokens += step.reply_tokens
        self.flops += flops
        self.seconds += seconds
        self.waited += waited

    def read(self) -> dict[str, float]:
        """Returns the metrics and resets the totals. All ranks must call it.

        The data wait and the peak memory are those of the worst rank.
        """
        totals = torch.tensor([self.flops, self.peak], device=self.device)
        worst = torch.tensor([self.waited / self.seconds, peak_memory(self.device) / GB], device=self.device)
        dist.all_reduce(totals)
        dist.all_reduce(worst, dist.ReduceOp.MAX)
        (flops, peak), (wait, memory) = totals.tolist(), worst.tolist()
        metrics = {
            "perf/tokens_per_s": self.tokens / self.seconds,
            "perf/reply_tokens_per_s": self.reply_tokens / self.seconds,
            "perf/tflops_per_rank": flops / self.seconds / dist.get_world_size() / 1e12,
            "perf/mfu": flops / peak / self.seconds,
            "perf/data_wait": wait,
            "perf/peak_memory_gb": memory,
        }
        self.tokens = self.reply_tokens = 0
        self.flops = self.seconds = self.waited = 0
        return metrics
