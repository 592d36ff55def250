"""Where each sample lies in a packed batch, and what its rows may see."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import torch
from torch import Tensor


class Span(NamedTuple):
    """One sample. Its row i sees keys [0, max(prefix, i + 1)), and its queries stand for its last rows."""

    query_start: int
    queries: int
    key_start: int
    keys: int
    prefix: int


@dataclass(frozen=True)
class Packing:
    """The spans twice: on the host to plan launches without a sync, and as a table for the device."""

    spans: tuple[Span, ...]
    table: Tensor

    @classmethod
    def of(cls, lengths: Sequence[int], prefixes: Sequence[int], queries: Sequence[int] | None = None) -> Self:
        spans = []
        query_start = key_start = 0
        for length, prefix, count in zip(lengths, prefixes, lengths if queries is None else queries, strict=True):
            if not (length > 0 and 0 <= prefix <= length and 0 <= count <= length):
                raise ValueError(f"a sample of {length} tokens cannot have a prefix of {prefix} and {count} queries")
            spans.append(Span(query_start, count, key_start, length, prefix))
            query_start += count
            key_start += length
        return cls(tuple(spans), torch.tensor(spans, dtype=torch.int32).view(len(spans), len(Span._fields)))

    def to(self, device: torch.device, non_blocking: bool = False) -> Self:
        if device == self.table.device:  # and keeps its cached biases
            return self
        return type(self)(self.spans, self.table.to(device, non_blocking=non_blocking))

    @cached_property
    def cpu_biases(self) -> list[Tensor]:
        """Per sample, 0 where a query sees a key and -inf elsewhere. Every layer uses the same ones."""
        longest = max(span.keys for span in self.spans)
        causal = torch.full((longest, longest), -torch.inf).triu(1)
        biases = [causal[span.keys - span.queries : span.keys, : span.keys].clone() for span in self.spans]
        for span, bias in zip(self.spans, biases, strict=True):
            bias[:, : span.prefix] = 0
        return biases
