"""Keeps a folder's files open, so that each is opened once and can still be read after it has been deleted."""

import resource
import weakref
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO


class OpenFiles:
    """Holds open the files of one folder, and closes them when it is garbage-collected."""

    def __init__(self, folder: Path) -> None:
        with suppress(ValueError):  # a checkpoint may have a file for each rank, and the usual soft limit is 1,024
            _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
        self._folder = folder
        self._files: dict[str, BinaryIO] = {}
        self._closing = ExitStack()
        weakref.finalize(self, self._closing.close)

    def open(self, name: str) -> BinaryIO:
        """Returns the open file. Every call with one name returns the same object."""
        if name not in self._files:
            self._files[name] = self._closing.enter_context((self._folder / name).open("rb"))
        return self._files[name]
