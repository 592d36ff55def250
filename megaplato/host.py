"""The memory of the machine that a rank runs on, and Python's collector of it."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

_OWN_GROUPS = Path("/proc/self/cgroup")
_ALL_GROUPS = Path("/sys/fs/cgroup")


def host_memory() -> int:
    """In bytes, within the limit of any control group that this process is in, such as a container or a Slurm job."""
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
            if not controllers:  # version 2
                yield _ALL_GROUPS / group / "memory.max"
            elif controllers == "memory":
                yield _ALL_GROUPS / "memory" / group / "memory.limit_in_bytes"


@contextmanager
def collecting_only_new_objects() -> Iterator[None]:
    """A full collection walks all that torch has imported. Building batches sets many off, and each stalls a step."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
