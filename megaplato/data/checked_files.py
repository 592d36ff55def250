"""Memory-mapped files with a CRC-32 for each page, so that damage is found without reading a whole corpus.

A page is what the system fetches anyway to read one value from it, so checking it costs no further read of the file.
"""

import zlib
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from megaplato.errors import UserError

PAGE = 4096  # bytes
CHECKSUMS = "checksums.bin"
_CHECKSUM = np.dtype("<u4")
REMEDY = "Copy or prepare the corpus again."


def page_count(size: int) -> int:
    return -(-size // PAGE)


def write_checksums(folder: Path, names: Sequence[str], on_read: Callable[[bytes], object] = lambda _: None) -> None:
    """Writes the checksums of these files' pages, in order. `on_read` is given their content as it is read."""
    with (folder / CHECKSUMS).open("wb") as checksums:
        for name in names:
            with (folder / name).open("rb") as file:
                while block := file.read(256 * PAGE):
                    on_read(block)
                    view = memoryview(block)
                    sums = [zlib.crc32(view[start : start + PAGE]) for start in range(0, len(view), PAGE)]
                    checksums.write(np.array(sums, _CHECKSUM).tobytes())


def _mapped(path: Path, dtype: DTypeLike, count: int, remedy: str) -> np.ndarray:
    if not path.is_file() or path.stat().st_size != count * np.dtype(dtype).itemsize:
        raise UserError(f"{path} is missing or has the wrong size. {remedy}")
    return np.asarray(np.memmap(path, dtype, mode="r")) if count else np.empty(0, dtype)


class CheckedFile:
    """A memory-mapped array. Without `checksums`, the only damage that it can detect is a whole page of zeros."""

    def __init__(self, path: Path, dtype: DTypeLike, count: int, remedy: str = REMEDY) -> None:
        self.path = path
        self.remedy = remedy
        self.values = _mapped(path, dtype, count, remedy)
        self.bytes = self.values.view(np.uint8).data
        self.pages = page_count(len(self.bytes))
        self.checksums: np.ndarray | None = None

    def at(self, indices: np.ndarray) -> np.ndarray:
        """Returns the values at these indices, after checking their pages."""
        size = self.values.itemsize
        self.check_pages(np.union1d(indices * size // PAGE, ((indices + 1) * size - 1) // PAGE).tolist())
        return self.values[indices]

    def check_values(self, start: int, stop: int) -> None:
        size = self.values.itemsize
        self.check_pages(range(start * size // PAGE, page_count(stop * size)))

    def check_pages(self, pages: Iterable[int]) -> None:
        for page in pages:
            if not self._is_intact(page):
                raise UserError(f"{self.path} is damaged near byte {page * PAGE:,}. {self.remedy}")

    def _is_intact(self, page: int) -> bool:
        content = self.bytes[page * PAGE : (page + 1) * PAGE]
        if self.checksums is None:
            return bytes(content) != bytes(PAGE)
        return zlib.crc32(content) == self.checksums[page]


def attach_checksums(folder: Path, files: Sequence[CheckedFile]) -> None:
    """Gives each file its part of what `write_checksums` wrote."""
    checksums = _mapped(folder / CHECKSUMS, _CHECKSUM, sum(file.pages for file in files), files[0].remedy)
    for file in files:
        file.checksums = checksums[: file.pages]
        checksums = checksums[file.pages :]
