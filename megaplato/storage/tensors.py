"""Reads and writes a checkpoint's tensors: a raw file for each rank that has shards, and one index of whole tensors.

    shards-RANK.bin   little-endian float32. For each piece in turn: its weights, then `exp_avg`, then `exp_avg_sq`
    shards.json       {NAME: {"shape": SHAPE, "pieces": [[rank, offset, corner, size, start, length], ...]}, ...}

A piece is a shard without its padding (see parallel/shards.py). Nothing is gathered to save it. To load, a rank turns
both the stored pieces and its own shards into boxes (rectangular slices) of the whole tensor, and reads where they
overlap. So any parallel layout can load what any other saved.
"""

import hashlib
import json
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from megaplato.errors import UserError
from megaplato.model.weights import Shapes
from megaplato.parallel.shards import Box, Shard, boxes_of_run
from megaplato.storage.open_files import OpenFiles

Shards = Mapping[tuple[str, str], Shard]  # by parameter name and kind

KINDS = ("weight", "exp_avg", "exp_avg_sq")
INDEX = "shards.json"
SHARD_FILES = "shards-[0-9][0-9][0-9][0-9][0-9].bin"
READ_ELEMENTS = 2**22  # read at a time, so that loading needs little memory beside the shards that it fills
_FLOAT = np.dtype("<f4")


def shard_file(rank: int) -> str:
    return f"shards-{rank:05}.bin"


class StoredPiece(NamedTuple):
    """A contiguous range of a flattened box of a whole tensor, and its offset in a rank's file, all in elements."""

    offset: int  # where its weights begin in the file
    corner: tuple[int, ...]  # the box's corner in the whole tensor
    size: tuple[int, ...]  # the box's shape
    start: int  # where the range begins in the flattened box
    length: int

    def offset_of(self, kind: str) -> int:
        return self.offset + KINDS.index(kind) * self.length


@dataclass(frozen=True)
class ShardFilePlan:
    """The layout of one rank's file."""

    shapes: Shapes  # the shapes of the whole tensors that it has a piece of
    pieces: dict[str, StoredPiece]  # keyed by the same names
    length: int  # the file's length in elements. A rank with none writes no file


def plan_file(shards: Shards) -> ShardFilePlan:
    shapes: Shapes = {}
    pieces = {}
    offset = 0
    for (name, kind), shard in shards.items():
        if kind == "weight" and shard.length:
            shapes[name] = shard.placement.full_shape
            pieces[name] = StoredPiece(offset, shard.placement.corner, shard.placement.size, shard.start, shard.length)
            offset += len(KINDS) * shard.length
    return ShardFilePlan(shapes, pieces, offset)


class ShardFileContent:
    """The data that a rank is to write: its live shards, or a copy in host memory so that training can go on."""

    def __init__(self) -> None:
        self.plan = plan_file({})
        self._ranges: list[Tensor] = []  # in the order of the file
        self._copy = torch.empty(0, dtype=torch.float32)  # kept from one save to the next

    def take(self, shards: Shards) -> None:
        self.plan = plan_file(shards)
        pieces = self.plan.pieces.items()
        self._ranges = [shards[name, kind].values[: piece.length] for name, piece in pieces for kind in KINDS]

    @property
    def size(self) -> int:
        return self.plan.length * _FLOAT.itemsize

    def copy_to_host(self) -> None:
        """Copies the shards to host memory. The copies block, so the shards may change as soon as it returns."""
        self._copy.resize_(self.plan.length)
        for place, run in zip(self._copy.split([len(run) for run in self._ranges]), self._ranges, strict=True):
            place.copy_(run)
        self._ranges = [self._copy]

    def write(self, path: Path) -> str:
        """Writes and syncs the file, and returns its SHA-256. Both writing and hashing release the GIL."""
        checksum = hashlib.sha256()
        with path.open("xb") as file:
            for run in self._ranges:
                content = run.numpy(force=True).astype(_FLOAT, copy=False).data
                file.write(content)
                checksum.update(content)
            file.flush()
            os.fsync(file.fileno())
        return checksum.hexdigest()


def index_of(plans: Sequence[ShardFilePlan]) -> bytes:
    """Returns the content of shards.json, from every rank's plan in rank order."""
    index: dict[str, dict[str, Any]] = {}
    missing: dict[str, int] = {}  # each tensor's elements that no piece has had so far
    for rank, plan in enumerate(plans):
        for name, piece in plan.pieces.items():
            if name not in index:
                index[name] = {"shape": plan.shapes[name], "pieces": []}
                missing[name] = math.prod(plan.shapes[name])
            index[name]["pieces"].append((rank, *piece))
            missing[name] -= piece.length
    # A checkpoint with gaps would pass its checksums, and cause good ones to be pruned.
    if wrong := [name for name, count in missing.items() if count]:
        raise ValueError(f"The ranks' shards do not cover {wrong[0]} exactly once.")
    return json.dumps(index, separators=(",", ":"), sort_keys=True).encode()


class TensorReader:
    """Reads any part of a checkpoint's tensors, with no other rank. It opens a file when it first needs it."""

    def __init__(self, folder: Path) -> None:
        self._files = OpenFiles(folder)
        try:
            index = json.loads((folder / INDEX).read_bytes())
            self.shapes: Shapes = {name: tuple(entry["shape"]) for name, entry in index.items()}
            self._pieces = {
                name: [(rank, StoredPiece(*fields)) for rank, *fields in entry["pieces"]]
                for name, entry in index.items()
            }
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise UserError(f"{folder / INDEX} cannot be read: {error}.") from None

    def hold_files(self) -> None:
        """Opens all the files now, so that they can be read even once they are deleted."""
        for rank in {rank for pieces in self._pieces.values() for rank, _ in pieces}:
            self._files.open(shard_file(rank))

    def load(self, shards: Shards) -> None:
        """Fills the shards in place, and their padding with zeros."""
        for (name, kind), shard in shards.items():
            shard.values[shard.length :].zero_()
            wanted = list(shard.boxes())
            for rank, piece in self._pieces[name]:
                for skipped, stored in boxes_of_run(piece.corner, piece.size, piece.start, piece.length):
                    for box, view in wanted:
                        self._copy_overlap(rank, piece.offset_of(kind) + skipped, stored, box, view)

    def _copy_overlap(self, rank: int, offset: int, stored: Box, wanted: Box, view: Tensor) -> None:
        """Copies what the boxes `stored` and `wanted` have in common into `view`, the memory of `wanted`.

        `stored` begins at `offset` in the file of `rank`.
        """
        both = stored.overlap(wanted)
        if not (both.rows and both.columns):
            return
        width = len(stored.columns)
        rows_at_once = max(1, READ_ELEMENTS // width)
        for first in both.rows[::rows_at_once]:
            rows = range(first, min(first + rows_at_once, both.rows.stop))
            # Whole stored rows are read, since those lie together in the file.
            values = self._read(rank, offset + (first - stored.rows.start) * width, len(rows) * width)
            part = Box(rows, both.columns)
            view[part.inside(wanted)].copy_(values.view(-1, width)[part.inside(Box(rows, stored.columns))])

    def _read(self, rank: int, offset: int, count: int) -> Tensor:
        file = self._files.open(shard_file(rank))
        values = np.empty(count, _FLOAT)
        unread = values.data.cast("B")
        end = (offset + count) * _FLOAT.itemsize
        while unread:
            received = os.preadv(file.fileno(), [unread], end - len(unread))
            if not received:
                raise OSError(f"{file.name} is cut short")
            unread = unread[received:]
        return torch.from_numpy(values.astype(np.float32, copy=False))
