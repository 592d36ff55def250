"""Finds the host's memory limit, and keeps Python's garbage collector from stalling training."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

_OWN_GROUPS = Path("/proc/self/cgroup")
_ALL_GROUPS = Path("/sys/fs/cgroup")


def host_memory() -> int:
    """Returns the host's memory in bytes, capped by this process's cgroups, such as a container or a Slurm job."""
    limits = [psutil.virtual_memory().total]
    for path in _limit_files():
        with suppress(OSError, ValueError):  # a group with no limit has no such file, or one that says "max"
            limits.append(int(path.read_text()))
    return min(limits)


def _limit_files() -> Iterator[Path]:
    for line in _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.exists() else []:
        _, controllers, name = line.split(":", 2)
        own = Path(name.lstrip("/"))
        for group in own, *own.parents:
            if not controllers:  # cgroup v2
                yield _ALL_GROUPS / group / "memory.max"
            elif controllers == "memory":
                yield _ALL_GROUPS / "memory" / group / "memory.limit_in_bytes"


@contextmanager
def frozen_gc() -> Iterator[None]:
    """Exempts all existing objects from garbage collection during the block.

    A full collection walks everything that torch has imported. Building batches triggers many, and each stalls a step.
    """
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
