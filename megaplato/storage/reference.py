"""Stores the reference model's log-probability of each reply, in the folder of a DPO or KTO run.

    reference.json   a key that identifies the model and the data
    scores.bin       a float64 for each index of data/comparisons/mixture.py. One that is yet to be computed is 0
    checksums.bin    a CRC-32 for each page of those. It is there once they are complete

Deleting it loses nothing, as long as the starting model is there.
"""

import hashlib
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from megaplato.data.checked_files import CHECKSUMS, CheckedFile, attach_checksums, write_checksums
from megaplato.data.corpus import forget_cached_misses
from megaplato.data.trees import Indices
from megaplato.errors import UserError
from megaplato.folders import FolderFormat, sync

_SCORES, _SCORE = "scores.bin", np.dtype("<f8")
REFERENCE = FolderFormat("reference", 1, "reference.json", (_SCORES, CHECKSUMS))


class ReferenceScores:
    """Reads and writes the folder of reference log-probabilities. Only rank 0 may call any method except `read`."""

    def __init__(self, folder: Path, identity: str, count: int) -> None:
        """Opens the folder for `count` scores. `identity` must change with anything that the scores depend on."""
        self._folder, self._count = folder, count
        self._key = hashlib.blake2b(identity.encode(), digest_size=16).hexdigest()

    def _manifest(self) -> dict[str, object]:
        """Returns the manifest if the folder is for these scores, and otherwise an empty one."""
        with suppress(UserError, OSError), REFERENCE.parsing(self._folder) as manifest:
            if manifest.get("key") == self._key and (self._folder / _SCORES).stat().st_size == self._size:
                return manifest
        return {}

    @property
    def _size(self) -> int:
        return self._count * _SCORE.itemsize

    def is_whole(self) -> bool:
        """Returns whether all the scores are there, and undamaged."""
        with suppress(UserError):
            if self._manifest().get("is_sealed"):
                file = self._file()
                file.check_pages(range(file.pages))
                return True
        return False

    def begin(self) -> None:
        """Makes the folder afresh, unless it holds some of these scores and was never finished."""
        if self._manifest().get("is_sealed") is not False:
            with REFERENCE.writing(self._folder) as new:
                (new / _SCORES).touch()
                os.truncate(new / _SCORES, self._size)
                REFERENCE.write_manifest(new, {"key": self._key, "is_sealed": False})

    def has(self, indices: Indices) -> bool:
        return bool(np.memmap(self._folder / _SCORES, _SCORE, mode="r")[indices].all())

    def write(self, parts: Sequence[tuple[Indices, np.ndarray]]) -> None:
        """Writes each part, in order. A part is some indices and their scores."""
        with (self._folder / _SCORES).open("r+b", buffering=0) as file:
            for indices, scores in parts:
                for index, score in zip(indices.tolist(), scores.astype(_SCORE), strict=True):
                    os.pwrite(file.fileno(), score.tobytes(), index * _SCORE.itemsize)

    def seal(self) -> None:
        write_checksums(self._folder, [_SCORES])
        for name in _SCORES, CHECKSUMS:
            sync(self._folder / name)
        REFERENCE.write_manifest(self._folder, {"key": self._key, "is_sealed": True})

    def _file(self) -> CheckedFile:
        file = CheckedFile(self._folder / _SCORES, _SCORE, self._count, f"Delete {self._folder}, and run this again.")
        attach_checksums(self._folder, [file])
        return file

    def read(self) -> np.ndarray:
        forget_cached_misses(self._folder / _SCORES)
        return self._file().values
