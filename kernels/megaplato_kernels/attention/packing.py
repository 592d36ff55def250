"""Where each sample lies in a micro-batch, and what its rows may see."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import torch
from torch import Tensor


class Span(NamedTuple):
    """One sample's rows. Its token i sees its first max(prefix, i + 1) keys, and its queries are its last tokens."""

    query_start: int  # its first row in q
    queries: int  # how many rows it has there
    key_start: int  # its first row in k and v
    keys: int  # how many rows it has there: one for each of its tokens
    prefix: int  # how many of its first tokens are seen by all its tokens. 0 is causal, and `keys` is bidirectional


@dataclass(frozen=True)
class Packing:
    """The spans of a micro-batch's samples, in order.

    They are held twice. The host plans launches from `spans`, with no wait for the device, and kernels read `table`.
    """

    spans: tuple[Span, ...]
    table: Tensor  # [samples, 5] in int32, with the columns in the order of Span's fields

    @classmethod
    def of(cls, lengths: Sequence[int], prefixes: Sequence[int], queries: Sequence[int] | None = None) -> Self:
        """Lays samples end to end, given each one's length, prefix and number of queries (by default, its length)."""
        spans = []
        query_start = 0
        key_start = 0
        for length, prefix, count in zip(lengths, prefixes, lengths if queries is None else queries, strict=True):
            if not (length > 0 and 0 <= prefix <= length and 0 <= count <= length):
                raise ValueError(f"a sample of {length} tokens cannot have a prefix of {prefix} and {count} queries")
            spans.append(Span(query_start, count, key_start, length, prefix))
            query_start += count
            key_start += length
        return cls(tuple(spans), torch.tensor(spans, dtype=torch.int32).view(len(spans), len(Span._fields)))

    def to(self, device: torch.device, non_blocking: bool = False) -> Self:
        if device == self.table.device:
            return self  # with its cached biases
        return type(self)(self.spans, self.table.to(device, non_blocking=non_blocking))

    @cached_property
    def cpu_biases(self) -> list[Tensor]:
        """Each sample's mask, [queries, keys]: 0 where the query sees the key, else -inf. All layers share them."""
        longest = max(span.keys for span in self.spans)
        causal = torch.full((longest, longest), -torch.inf).triu(1)
        biases = [causal[span.keys - span.queries : span.keys, : span.keys].clone() for span in self.spans]
        for span, bias in zip(self.spans, biases, strict=True):
            bias[:, : span.prefix] = 0
        return biases
