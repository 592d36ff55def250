"""A rank's piece of a whole tensor. ZeRO cuts a flat run out of the box that tensor parallelism gave the rank."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from torch import Tensor

from megaplato.parallel.layers import Placement


@dataclass(frozen=True)
class Shard:
    placement: Placement
    start: int  # in the flattened box
    values: Tensor  # flat, and a view: writing to it changes the owner's state. It may end in padding.

    @classmethod
    def of_whole(cls, tensor: Tensor) -> Self:
        shape = tuple(tensor.shape)
        return cls(Placement(shape, (0,) * len(shape), shape, split=False), 0, tensor.view(-1))

    def boxes(self) -> Iterator[tuple[tuple[int, ...], Tensor]]:
        """The run as up to three boxes (the end of a row, whole rows, the start of a row): each corner and view."""
        corner, size = self.placement.corner, self.placement.size
        at, stop, width = self.start, min(self.start + len(self.values), math.prod(size)), size[-1]
        while at < stop:
            row, column = divmod(at, width)
            rows = 1 if column else max(1, (stop - at) // width)
            columns = min(width - column, stop - at)
            view = self.values[at - self.start :][: rows * columns]
            if len(size) == 1:
                yield (corner[0] + column,), view
            else:
                yield (corner[0] + row, corner[1] + column), view.view(rows, columns)
            at += rows * columns

    def copy_from(self, whole: Tensor) -> None:
        self.values.zero_()
        for corner, view in self.boxes():
            view.copy_(whole[tuple(slice(at, at + length) for at, length in zip(corner, view.shape, strict=True))])
