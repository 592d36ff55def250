"""Samples end to end, as tensors. There is no padding."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from megaplato.data.layout import Sample
from megaplato_kernels.attention.packing import Packing
from megaplato_kernels.bow.bags import Bags


@dataclass(frozen=True)
class Pass:
    """What one lap through the layers reads."""

    ids: Tensor  # [5, tokens]: token, type, position, role and turn
    packing: Packing
    read_rows: Tensor  # the rows whose final state a head reads
    read_packing: Packing  # the last layer's, which has queries for those rows only
    # Among the read rows: each sample's first, where that stands for the whole sample (z, [M] or <s>); and the rest.
    summaries: Tensor
    predictors: Tensor

    @classmethod
    def of(cls, samples: Sequence[Sample], reads: Sequence[Sequence[int]], *, full: bool, summarised: bool) -> Self:
        """Unless attention is `full`, a sample's `reads` must be its last rows."""
        ids: list[list[int]] = [[], [], [], [], []]
        read_rows: list[int] = []
        summaries = []
        for sample, rows in zip(samples, reads, strict=True):
            summaries += [len(read_rows)] * summarised
            read_rows += [len(ids[0]) + row for row in rows]
            for row, values in zip(ids, sample.rows, strict=True):
                row += values
        lengths = [len(sample.tokens) for sample in samples]
        prefixes = lengths if full else [sample.prefix for sample in samples]
        whole, trimmed = Packing.of(lengths, prefixes), Packing.of(lengths, prefixes, [len(rows) for rows in reads])
        predictors = np.delete(np.arange(len(read_rows)), summaries)
        return cls(_tensor(ids), whole, _tensor(read_rows), trimmed, _tensor(summaries), _tensor(predictors))

    @property
    def tokens(self) -> int:
        return self.ids.size(1)

    def to(self, device: torch.device) -> Self:
        moved = {each.name: getattr(self, each.name).to(device, non_blocking=True) for each in fields(self)}
        return replace(self, **moved)


@dataclass(frozen=True)
class Batch:
    passes: tuple[Pass, ...]
    targets: Bags  # for each sample of the last pass, the tokens that its predictors predict
    uniform: Tensor | None = None  # Gumbel-softmax's noise. With none, z is the posterior's likeliest value
    labels: Tensor | None = None  # 1 for a true pair and 0 for a false one
    z: Tensor | None = None  # to write from, in place of the posterior's

    def to(self, device: torch.device) -> Self:
        targets = self.targets.to(device, non_blocking=True)
        rest = (x if x is None else x.to(device, non_blocking=True) for x in (self.uniform, self.labels, self.z))
        return type(self)(tuple(each.to(device) for each in self.passes), targets, *rest)


def generation_batch(samples: Sequence[Sample]) -> Batch:
    return Batch((_writing([sample.without_last() for sample in samples], slotted=False),), _targets(samples))


def latent_batch(samples: Sequence[Sample], pairs: Sequence[Sample], uniform: np.ndarray | None, mask: int) -> Batch:
    """`pairs` are what recognition reads: first the samples as it should see them, then any false pairs."""
    pairs = [pair.with_slot(mask) for pair in pairs]
    reading = Pass.of(pairs, [[pair.prefix - 1] for pair in pairs], full=True, summarised=True)
    writing = _writing([sample.without_last().with_slot(mask) for sample in samples], slotted=True)
    labels = _tensor([number < len(samples) for number in range(len(pairs))])
    return Batch((reading, writing), _targets(samples), None if uniform is None else torch.from_numpy(uniform), labels)


def coherence_batch(pairs: Sequence[Sample], labels: Sequence[int], corruptions: Sequence[dict[int, int]]) -> Batch:
    """A pair's corruption gives, for each place that masked language modelling chose, the token shown there."""
    shown, targets = [], []
    for pair, corruption in zip(pairs, corruptions, strict=True):
        shown.append(pair._replace(tokens=[corruption.get(at, token) for at, token in enumerate(pair.tokens)]))
        targets.append([pair.tokens[at] for at in corruption])
    reading = Pass.of(shown, [[0, *corruption] for corruption in corruptions], full=True, summarised=True)
    return Batch((reading,), Bags.of(targets), labels=_tensor(labels))


def _writing(fed: list[Sample], slotted: bool) -> Pass:
    reads = [range(sample.prefix - slotted, len(sample.tokens)) for sample in fed]
    return Pass.of(fed, reads, full=False, summarised=slotted)


def _targets(samples: Sequence[Sample]) -> Bags:
    return Bags.of([sample.targets for sample in samples])


def _tensor(values: Sequence[object] | np.ndarray) -> Tensor:
    return torch.from_numpy(np.array(values, np.int64))  # several times faster than torch.tensor on lists
