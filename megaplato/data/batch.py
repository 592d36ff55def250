"""Samples end to end, as tensors. There is no padding."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from megaplato.data.layout import Sample
from megaplato_kernels.attention.packing import Packing


@dataclass(frozen=True)
class Batch:
    ids: Tensor  # [4, tokens]: token, type, position and role
    packing: Packing
    read_rows: Tensor  # the rows whose final state a head reads
    read_packing: Packing  # the last layer's, which has queries for those rows only
    targets: Tensor  # the token that each of them predicts

    @classmethod
    def of(cls, samples: Sequence[Sample]) -> Self:
        lengths = [len(sample.tokens) - 1 for sample in samples]
        prefixes = [sample.prefix for sample in samples]
        ids: list[list[int]] = [[], [], [], []]
        read_rows: list[int] = []
        targets: list[int] = []
        for sample, length in zip(samples, lengths, strict=True):
            read_rows += range(len(ids[0]) + sample.prefix, len(ids[0]) + length)
            targets += sample.tokens[sample.prefix + 1 :]
            for row, values in zip(ids, (sample.tokens, sample.types, sample.positions, sample.roles), strict=True):
                row += values[:length]
        reads = [length - prefix for length, prefix in zip(lengths, prefixes, strict=True)]
        whole, trimmed = Packing.of(lengths, prefixes), Packing.of(lengths, prefixes, reads)
        return cls(_tensor(ids), whole, _tensor(read_rows), trimmed, _tensor(targets))

    @property
    def tokens(self) -> int:
        return self.ids.size(1)

    def to(self, device: torch.device) -> Self:
        moved = {each.name: getattr(self, each.name).to(device, non_blocking=True) for each in fields(self)}
        return replace(self, **moved)


def _tensor(values: Sequence[object]) -> Tensor:
    return torch.from_numpy(np.array(values, np.int64))  # several times faster than torch.tensor on lists
