"""A rank's piece of a whole tensor, after both tensor parallelism and ZeRO have cut it.

Tensor parallelism gives a rank a box of the tensor: its placement. ZeRO flattens that box, and gives each replica one
run of its elements. A checkpoint stores boxes of the whole tensor, so that any layout can load it. `Shard.boxes`
therefore turns the run back into boxes. Here the whole is [4, 8], the placement is its right half, and the run is the
elements 2 to 12 of that half:

    . . . . | - - a a      a: the end of a row      corner (0, 6), shape [1, 2]
    . . . . | b b b b      b: whole rows            corner (1, 4), shape [2, 4]
    . . . . | b b b b
    . . . . | c - - -      c: the start of a row    corner (3, 4), shape [1, 1]

Every parameter has one or two dimensions.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from torch import Tensor

from megaplato.parallel.layers import Placement


@dataclass(frozen=True)
class Shard:
    """A run of the elements of a rank's box of a parameter, or of one of Adam's moments for that parameter."""

    placement: Placement
    start: int  # where the run begins in the flattened box
    values: Tensor  # [length]. A view: writing to it changes the owner's state. It may end in padding

    @classmethod
    def of_whole(cls, tensor: Tensor) -> Self:
        """The shard that is all of a contiguous `tensor`, and shares its memory."""
        shape = tuple(tensor.shape)
        return cls(Placement(shape, (0,) * len(shape), shape, split=False), 0, tensor.view(-1))

    def boxes(self) -> Iterator[tuple[tuple[int, ...], Tensor]]:
        """The run as up to three boxes, without padding: each one's corner in the whole, and its view of `values`."""
        corner = self.placement.corner
        size = self.placement.size
        width = size[-1]
        position = self.start
        stop = min(self.start + len(self.values), math.prod(size))
        while position < stop:
            row, column = divmod(position, width)
            left = stop - position
            # From the middle of a row, go to its end. From the start of a row, take all the whole rows that are left.
            rows = 1 if column else max(1, left // width)
            columns = min(width - column, left)
            view = self.values[position - self.start :][: rows * columns]
            if len(size) == 1:
                yield (corner[0] + column,), view
            else:
                yield (corner[0] + row, corner[1] + column), view.view(rows, columns)
            position += rows * columns

    def copy_from(self, whole: Tensor) -> None:
        """Fills `values` with this shard's elements of the `whole` tensor, and its padding with zeros."""
        self.values.zero_()
        for corner, view in self.boxes():
            box = tuple(slice(start, start + length) for start, length in zip(corner, view.shape, strict=True))
            view.copy_(whole[box])
