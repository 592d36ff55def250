"""Tells glibc's allocator what to do with the memory that a step on a CPU frees."""

import ctypes
import platform

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4  # from malloc.h


def _set(options: dict[int, int]) -> None:
    if platform.libc_ver()[0] == "glibc":
        for option, value in options.items():
            ctypes.CDLL(None).mallopt(option, value)


def keep_freed_memory() -> None:
    """Keeps it for the next step, which would otherwise map it afresh, and fault every page in again."""
    _set({_TRIM_THRESHOLD: -1, _MMAP_MAX: 0})


def return_large_blocks() -> None:
    """Gives those back at once, for a run that is short of memory.

    In the heap, what each recomputed layer keeps would lie between holes several times its size.
    """
    _set({_TRIM_THRESHOLD: -1, _MMAP_MAX: 2**16, _MMAP_THRESHOLD: 2**21})
