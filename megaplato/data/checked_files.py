"""Memory-mapped files with a CRC-32 for each page, so that damage is found without reading a whole corpus.

A page is what the system fetches anyway to read one value from it, so checking it costs no further read of the file.
"""

import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import DTypeLike

from megaplato.errors import UserError

PAGE = 4096  # bytes
CHECKSUM = np.dtype("<u4")
REMEDY = "Copy or prepare the corpus again."


def page_count(size: int) -> int:
    return -(-size // PAGE)


def append_checksums(block: bytes, checksums: BinaryIO) -> None:
    """`block` is the next part of a file. All but the last must be whole pages."""
    view = memoryview(block)
    sums = [zlib.crc32(view[start : start + PAGE]) for start in range(0, len(view), PAGE)]
    checksums.write(np.array(sums, CHECKSUM).tobytes())


def mapped(path: Path, dtype: DTypeLike, count: int) -> np.ndarray:
    if not path.is_file() or path.stat().st_size != count * np.dtype(dtype).itemsize:
        raise UserError(f"{path} is missing or has the wrong size. {REMEDY}")
    return np.asarray(np.memmap(path, dtype, mode="r")) if count else np.empty(0, dtype)


class CheckedFile:
    """An array on disk. Without `checksums`, the one damage that it can tell is a whole page of zeros."""

    def __init__(self, path: Path, dtype: DTypeLike, count: int) -> None:
        self.path = path
        self.values = mapped(path, dtype, count)
        self.bytes = self.values.view(np.uint8).data
        self.pages = page_count(len(self.bytes))
        self.checksums: np.ndarray | None = None

    def check_values(self, start: int, stop: int) -> None:
        size = self.values.itemsize
        self.check_pages(range(start * size // PAGE, page_count(stop * size)))

    def check_pages(self, pages: Iterable[int]) -> None:
        for page in pages:
            if not self._is_sound(page):
                raise UserError(f"{self.path} is damaged near byte {page * PAGE:,}. {REMEDY}")

    def _is_sound(self, page: int) -> bool:
        content = self.bytes[page * PAGE : (page + 1) * PAGE]
        if self.checksums is None:
            return bytes(content) != bytes(PAGE)
        return zlib.crc32(content) == self.checksums[page]
