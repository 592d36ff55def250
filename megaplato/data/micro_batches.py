"""Shares a step's samples out among micro-batches, from their lengths alone."""

import heapq
import math
from collections.abc import Sequence


def split_into_micro_batches(lengths: Sequence[int], budget: int, multiple: int) -> list[list[int]]:
    """Indices into `lengths`, in evenly filled groups of at most `budget` rows. Each group is longest first.

    The rule is longest-processing-time-first: the longest sample left goes to the emptiest group. If a group overflows,
    it starts again with more groups. Their number is a multiple of `multiple`, so some may be empty.
    """
    if max(lengths, default=0) > budget:
        raise ValueError(f"a sample of {max(lengths)} tokens does not fit in {budget}")
    order = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    count = max(1, math.ceil(sum(lengths) / budget))
    while True:
        count = math.ceil(count / multiple) * multiple
        groups: list[list[int]] = [[] for _ in range(count)]
        loads = [(0, group) for group in range(count)]  # a heap
        for index in order:
            load, emptiest = loads[0]
            groups[emptiest].append(index)
            heapq.heapreplace(loads, (load + lengths[index], emptiest))
        heaviest, _ = max(loads)
        if heaviest <= budget:
            return groups
        count += 1 + count // 32
