"""A micro-batch as tensors. Its samples are packed end to end with no padding, so there is no batch axis.

For the samples `<s> a </s> | <s> b` and `<s> c d </s> | <s>`, where | ends the prefix, a generation pass has:

    index           0   1   2    3   4    5   6  7   8    9
    token          <s>  a  </s> <s>  b   <s>  c  d  </s> <s>
    output_tokens                3   4                    9     the tokens whose final hidden states are needed
    targets                      b  </s>                 </s>   what those predict
"""

import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from megaplato.data.sample import Sample
from megaplato.data.threads.excerpts import Excerpt
from megaplato.data.trees import Indices
from megaplato_kernels.attention.packing import Packing
from megaplato_kernels.bow.bags import Bags


def long_tensor(values: Sequence[object] | np.ndarray) -> Tensor:
    return torch.from_numpy(np.array(values, np.int64))  # several times faster than torch.tensor on lists


@dataclass(frozen=True)
class Pass:
    """Holds the input of one forward pass. Its final hidden states are [len(output_tokens), hidden]."""

    ids: Tensor  # [5, tokens]: token id, type, position, role and turn
    packing: Packing  # where each sample lies, and what each token may attend to
    output_tokens: Tensor  # indices of the tokens whose final hidden state a head needs. The last layer skips others
    output_packing: Packing  # the last layer's, which has queries for those tokens only
    summaries: Tensor  # indices into the final hidden states: each sample's pooled state, if it has one
    predictors: Tensor  # indices into the final hidden states: for each target token, the one that predicts it

    @classmethod
    def of(cls, samples: Sequence[Sample], reads: Sequence[Sequence[int]], *, full: bool, summarised: bool) -> Self:
        """Packs `samples`, every token of which is an input. `reads` has the indices of each one's output tokens.

        With `full`, every token attends to its whole sample. Otherwise the response is causal, and a sample's reads
        must be in order. With `summarised`, each sample's first read is its summary: the state that stands for all of
        it.
        """
        ids = [bytearray() for _ in range(5)]
        output_tokens: list[int] = []
        summaries = []
        offset = 0
        for sample, places in zip(samples, reads, strict=True):
            if summarised:
                summaries.append(len(output_tokens))
            output_tokens += [offset + place for place in places]
            offset += len(sample.tokens)
            form = f"{len(sample.tokens)}q"
            for packed, own in zip(ids, sample.ids, strict=True):
                packed += struct.pack(form, *own)  # several times faster than NumPy's own way from a list
        lengths = [len(sample.tokens) for sample in samples]
        prefixes = lengths if full else [0 if sample.is_causal else sample.prefix for sample in samples]
        packing = Packing.of(lengths, prefixes)
        return cls(
            ids=torch.from_numpy(np.stack([np.frombuffer(packed, np.int64) for packed in ids])),
            packing=packing,
            output_tokens=long_tensor(output_tokens),
            output_packing=packing.for_queries(np.array(output_tokens, np.int64)),
            summaries=long_tensor(summaries),
            predictors=long_tensor(np.delete(np.arange(len(output_tokens)), summaries)),
        )

    @classmethod
    def of_excerpts(cls, excerpts: Sequence[Excerpt]) -> Self:
        """Packs excerpts of threads under the tree mask. An output token may predict several targets."""
        ids, ends, reads = [np.empty((5, 0), np.int64)], [np.empty(0, np.int64)], []
        offset = 0
        for excerpt in excerpts:
            ids.append(excerpt.ids)
            ends.append(offset + excerpt.ends)
            reads.append(offset + excerpt.output_tokens)
            offset += len(excerpt.ends)
        return cls.of_trees(np.concatenate(ids, 1), np.concatenate(ends), reads)

    @classmethod
    def of_trees(
        cls,
        ids: Indices,
        ends: Indices,
        predictors: Sequence[Indices],
        summaries: Sequence[Indices] = (),
        firsts: Indices | None = None,
    ) -> Self:
        """Packs tokens that already lie depth first. `ends` and `firsts` are as `Packing.of_trees` takes them.

        `predictors` and `summaries` are lists of arrays of token indices.
        """
        packing, summary_count = Packing.of_trees(ends, firsts), sum(map(len, summaries))
        output_tokens, reads = np.unique(np.concatenate([ends[:0], *summaries, *predictors]), return_inverse=True)
        return cls(
            ids=torch.from_numpy(ids),
            packing=packing,
            output_tokens=long_tensor(output_tokens),
            output_packing=packing.for_queries(output_tokens),
            summaries=long_tensor(reads[:summary_count]),
            predictors=long_tensor(reads[summary_count:]),
        )

    @property
    def num_tokens(self) -> int:
        return self.ids.size(1)

    @property
    def positions(self) -> Tensor:
        return self.ids[2]

    def to(self, device: torch.device) -> Self:
        moved = {each.name: getattr(self, each.name).to(device, non_blocking=True) for each in fields(self)}
        return replace(self, **moved)


@dataclass(frozen=True)
class Batch:
    """Holds one micro-batch: the input of each forward pass, and what the loss needs."""

    passes: tuple[Pass, ...]
    # A bag for each sample of the last pass, with the tokens that its predictors predict. It may be empty.
    targets: Bags
    # Whatever else the objective's loss needs, such as labels or noise, under names of its own choice.
    extras: Mapping[str, Tensor] = field(default_factory=dict)

    def to(self, device: torch.device) -> Self:
        return type(self)(
            tuple(each.to(device) for each in self.passes),
            self.targets.to(device, non_blocking=True),
            {name: tensor.to(device, non_blocking=True) for name, tensor in self.extras.items()},
        )
