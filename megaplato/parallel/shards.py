"""A rank's shard of a whole tensor, after both tensor parallelism and ZeRO have split it.

Tensor parallelism gives a rank a box of the tensor: its placement. ZeRO flattens that box, and gives each replica one
run (a contiguous range) of its elements. To find what two layouts' runs have in common, `boxes_of_run` turns each back
into boxes of the whole tensor. Here the whole is [4, 8], the placement is its right half, and the run is the elements 2
to 12 of that half:

    . . . . | - - a a      a: the end of a row      corner (0, 6), shape [1, 2]
    . . . . | b b b b      b: whole rows            corner (1, 4), shape [2, 4]
    . . . . | b b b b
    . . . . | c - - -      c: the start of a row    corner (3, 4), shape [1, 1]

Every box has one or two dimensions. A vector counts as a matrix of one row.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self

from torch import Tensor

from megaplato.parallel.layers import Placement


class Box(NamedTuple):
    """Locates a rectangle of a whole tensor."""

    rows: range
    columns: range

    def overlap(self, other: "Box") -> "Box":
        """Returns the intersection of two boxes. It has no rows, or no columns, if they do not meet."""
        return Box(_overlap(self.rows, other.rows), _overlap(self.columns, other.columns))

    def inside(self, outer: "Box") -> tuple[slice, slice]:
        """Returns the index of this box in a matrix that holds `outer`."""
        return _inside(self.rows, outer.rows), _inside(self.columns, outer.columns)


def _overlap(one: range, other: range) -> range:
    return range(max(one.start, other.start), min(one.stop, other.stop))


def _inside(inner: range, outer: range) -> slice:
    return slice(inner.start - outer.start, inner.stop - outer.start)


def boxes_of_run(corner: tuple[int, ...], size: tuple[int, ...], start: int, length: int) -> Iterator[tuple[int, Box]]:
    """Splits a run of the flattened box of `size` at `corner` into up to three boxes. Yields each with its offset."""
    top = corner[0] if len(corner) == 2 else 0
    left = corner[-1]
    width = size[-1]
    offset = 0
    while offset < length:
        row, column = divmod(start + offset, width)
        remaining = length - offset
        # From the middle of a row, go to its end. From the start of a row, take all the whole rows that remain.
        rows = 1 if column else max(1, remaining // width)
        columns = min(width - column, remaining)
        yield offset, Box(range(top + row, top + row + rows), range(left + column, left + column + columns))
        offset += rows * columns


@dataclass(frozen=True)
class Shard:
    """Holds a run of the elements of a rank's box of a parameter, or of one of Adam's moments for that parameter."""

    placement: Placement
    start: int  # where the run begins in the flattened box
    values: Tensor  # [length]. A view: writing to it changes the owner's state. It may end in padding

    @classmethod
    def of_whole(cls, tensor: Tensor) -> Self:
        """Returns the shard that is all of a contiguous `tensor`, and shares its memory."""
        return cls(Placement.of_whole(tuple(tensor.shape)), 0, tensor.view(-1))

    @property
    def length(self) -> int:
        """Returns the length of `values` without its padding."""
        return max(0, min(len(self.values), math.prod(self.placement.size) - self.start))

    def boxes(self) -> Iterator[tuple[Box, Tensor]]:
        """Yields the run as up to three boxes, without padding, each with its view of `values` as [rows, columns]."""
        for offset, box in boxes_of_run(self.placement.corner, self.placement.size, self.start, self.length):
            rows, columns = len(box.rows), len(box.columns)
            yield box, self.values[offset : offset + rows * columns].view(rows, columns)

    def copy_from(self, whole: Tensor) -> None:
        """Fills `values` with this shard's elements of the `whole` tensor, and its padding with zeros."""
        self.values.zero_()
        matrix = whole.flatten(0, -2) if whole.ndim > 1 else whole.reshape(1, -1)
        for (rows, columns), view in self.boxes():
            view.copy_(matrix[rows.start : rows.stop, columns.start : columns.stop])


def shards_of_run(run: Tensor, start: int, tensors: dict[str, Placement]) -> Iterator[tuple[str, Shard]]:
    """Cuts a run of a parameter's elements, from `start`, at the borders of its tensors. The last gets any padding."""
    for number, (name, placement) in enumerate(tensors.items(), 1):
        size = math.prod(placement.size)
        length = len(run) if number == len(tensors) else max(0, size - start)
        if len(run[:length]):
            yield name, Shard(placement, start, run[:length])
        run = run[length:]
        start = max(0, start - size)
