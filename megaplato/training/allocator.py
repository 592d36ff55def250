"""Tells glibc's allocator what to do with the memory that a step on a CPU frees.

A block that is given back must be mapped afresh by the next step, which faults every page in again. But blocks that are
kept leave holes, which have raised a run's peak by up to a quarter. So only a run with memory to spare keeps them all.
"""

import ctypes
import platform

from megaplato.engine.job import Job
from megaplato.parallel.grid import ParallelLayout
from megaplato.planner.layouts import device_memory
from megaplato.planner.memory import estimate_memory
from megaplato.planner.workload import Workload

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4  # from malloc.h
_ROOMY = 0.6  # of a rank's memory. A run that is estimated to need less has some to spare


def least_returned(work: Workload, layout: ParallelLayout, memory: float) -> int | None:
    """Returns the size in bytes from which a freed block is given back, or None if all are kept."""
    if layout.recomputed and work.spec.lora.rank:  # or what each layer keeps would lie between far larger holes
        return 2**21
    if layout.recomputed or estimate_memory(work, layout).total > _ROOMY * memory:
        return 2**25
    return None


def tune_allocator(work: Workload, layout: ParallelLayout, job: Job) -> None:
    """Call it once the engine is built, so that what building it has freed is gone."""
    if job.device.type != "cpu" or platform.libc_ver()[0] != "glibc":
        return
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_TRIM_THRESHOLD, -1)
    if size := least_returned(work, layout, device_memory(job.device, job.on_host)):
        mallopt(_MMAP_MAX, 2**16)  # its default, which an earlier phase may have changed
        mallopt(_MMAP_THRESHOLD, size)
    else:
        mallopt(_MMAP_MAX, 0)
