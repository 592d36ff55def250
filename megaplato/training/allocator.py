"""Tells glibc's allocator what to do with the memory that a step on a CPU frees.

A block that is returned to the system must be mapped afresh by the next step, which faults every page in again. But
blocks that are kept leave holes, which have raised a run's peak by up to a quarter. So only a run with memory to spare
keeps them all.
"""

import ctypes
import platform

from megaplato.engine.job import Job
from megaplato.parallel.grid import ParallelLayout
from megaplato.planner.layouts import device_memory
from megaplato.planner.memory import estimate_memory
from megaplato.planner.workload import Workload

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4  # from malloc.h
_SPARE_BELOW = 0.6  # a run that is estimated to need less than this share of a rank's memory has some to spare


def mmap_threshold(work: Workload, layout: ParallelLayout, memory: float) -> int | None:
    """Returns the size in bytes from which a freed block is returned to the system, or None if all are kept."""
    if layout.recomputed and work.spec.lora.rank:  # else saved activations would lie between far larger holes
        return 2**21
    if layout.recomputed or estimate_memory(work, layout).total > _SPARE_BELOW * memory:
        return 2**25
    return None


def tune_allocator(work: Workload, layout: ParallelLayout, job: Job) -> None:
    """Sets glibc's thresholds. Call it once the engine is built, so that the memory freed in building is gone."""
    if job.device.type != "cpu" or platform.libc_ver()[0] != "glibc":
        return
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_TRIM_THRESHOLD, -1)
    if size := mmap_threshold(work, layout, device_memory(job.device, job.on_host)):
        mallopt(_MMAP_MAX, 2**16)  # its default, which an earlier phase may have changed
        mallopt(_MMAP_THRESHOLD, size)
    else:
        mallopt(_MMAP_MAX, 0)
