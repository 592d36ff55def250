"""Sets file permissions, so that what is made from private files is as private as they are."""

import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

# The permission bits being withheld. They are kept apart from the user's umask, which a replaced file's mode overrides.
_WITHHELD = ContextVar("withheld", default=0)


def bits_denied_by_files(paths: Iterable[Path]) -> int:
    """Returns the permission bits to withhold: the group's and others', if they may not read one of these files."""
    bits = 0
    for path in paths:
        with suppress(OSError):  # the file's reader will give a better error
            # A member of an archive has a path below the archive's own.
            status = next(filter(Path.exists, (path, *path.parents)), path).stat()
            if stat.S_ISREG(status.st_mode) and not status.st_mode & stat.S_IROTH:
                bits |= stat.S_IRWXO if status.st_mode & stat.S_IRGRP else stat.S_IRWXO | stat.S_IRWXG
    return bits


def bits_denied_by_folders(paths: Iterable[Path], destination: Path) -> int:
    """Returns the bits to withhold because of the folders above these files, except those above `destination` too."""
    folders = {folder for parent in {path.parent for path in paths} for folder in _folders_above(parent / "file")}
    bits = 0
    for folder in folders - _folders_above(destination):
        if folder.is_dir() and not (mode := folder.stat().st_mode) & stat.S_IXOTH:
            bits |= stat.S_IRWXO if mode & stat.S_IXGRP else stat.S_IRWXO | stat.S_IRWXG
    return bits


def _folders_above(path: Path) -> set[Path]:
    return set(Path(os.path.realpath(path)).parents)  # `resolve` would raise on a loop of links


@contextmanager
def withholding(bits: int) -> Iterator[None]:
    """Withholds these permission bits from every file that this process creates during the block."""
    umask = os.umask(0o077)
    os.umask(umask | bits)
    token = _WITHHELD.set(_WITHHELD.get() | bits)
    try:
        yield
    finally:
        _WITHHELD.reset(token)
        os.umask(umask)


def copy_mode(old: Path, new: Path) -> None:
    """Gives a file the mode of the one that it replaces, except for the bits that are being withheld."""
    new.chmod(stat.S_IMODE(old.stat().st_mode) & ~_WITHHELD.get())
