"""Stores a float32 loss for each training sample in the run folder, for a curriculum."""

import shutil
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from megaplato.folders import sync
from megaplato.parallel.ranks import Ranks

_LOSS = np.dtype("<f4")


def write_losses(path: Path, own_losses: Iterable[float], ranks: Ranks) -> None:
    """Writes the losses. Each rank gives those of its own range of samples, and rank 0 joins them in rank order."""
    parts = [path.with_suffix(f".part{rank}") for rank in range(ranks.size)]

    def write_part() -> None:
        with parts[ranks.rank].open("wb") as file:
            for loss in own_losses:
                file.write(np.array(loss, _LOSS).tobytes())

    def join_parts() -> None:
        with parts[0].open("ab") as whole:
            for part in parts[1:]:
                with part.open("rb") as file:
                    shutil.copyfileobj(file, whole)
                part.unlink()
        sync(parts[0])
        parts[0].rename(path)

    ranks.each(write_part)
    ranks.first(join_parts)


def read_losses(path: Path) -> np.ndarray:
    return np.memmap(path, _LOSS, mode="r")
