"""Splits a step's samples into micro-batches, from their lengths alone."""

import heapq
import math
from bisect import bisect_left
from collections.abc import Sequence
from itertools import pairwise


def split_into_micro_batches(lengths: Sequence[int], budget: int, multiple: int) -> list[list[int]]:
    """Returns indices into `lengths`, in few and evenly filled groups of at most `budget` tokens, longest first.

    It tries the fewest groups that could hold the tokens, and more only if it cannot make those fit. Their number is a
    multiple of `multiple`, so some may be empty. A sample that is over the budget is a group by itself.
    """
    lengths = [min(length, budget) for length in lengths]
    order = sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True)
    count = max(1, math.ceil(sum(lengths) / budget))
    while True:
        count = math.ceil(count / multiple) * multiple
        groups, loads = _deal(lengths, order, count)
        if _trade_down(lengths, groups, loads, budget):
            return groups
        count += 1 + count // 32


def split_in_order(lengths: Sequence[int], shared: Sequence[int], budget: int, multiple: int) -> list[range]:
    """Splits samples into micro-batches without reordering them, since each has `shared` tokens of the one before.

    `budget` and `multiple` are as in `split_into_micro_batches`.
    """

    def starts(room: int) -> list[int]:
        found, load = [], math.inf
        for at, (length, common) in enumerate(zip(lengths, shared, strict=True)):
            load += length - common
            if load > room:
                found.append(at)
                load = length
        return found

    count = math.ceil(len(starts(budget)) / multiple) * multiple
    least_room = bisect_left(range(budget), True, key=lambda room: len(starts(room)) <= count)
    found = starts(least_room)
    return [range(*edges) for edges in pairwise([*found, *[len(lengths)] * (count + 1 - len(found))])]


def _deal(lengths: Sequence[int], order: list[int], count: int) -> tuple[list[list[int]], list[int]]:
    """Puts each sample, longest first, into the emptiest of `count` groups. Returns the groups and their tokens."""
    groups: list[list[int]] = [[] for _ in range(count)]
    heap = [(0, group) for group in range(count)]
    for index in order:
        load, emptiest = heap[0]
        groups[emptiest].append(index)
        heapq.heapreplace(heap, (load + lengths[index], emptiest))
    return groups, [load for load, _ in sorted(heap, key=lambda entry: entry[1])]


def _trade_down(lengths: Sequence[int], groups: list[list[int]], loads: list[int], budget: int) -> bool:
    """Swaps samples of each group that is over the budget for shorter ones. Returns whether all groups then fit."""
    roomy = [group for group, load in enumerate(loads) if load < budget]
    for full in (group for group, load in enumerate(loads) if load > budget):
        for other in roomy:
            while loads[full] > budget and (room := budget - loads[other]):
                gained = _trade(lengths, groups[full], groups[other], min(loads[full] - budget, room), room)
                if not gained:
                    break
                loads[full] -= gained
                loads[other] += gained
            if loads[full] <= budget:
                break
        else:
            return False
        roomy = [group for group in roomy if loads[group] < budget]
    return True


def _trade(lengths: Sequence[int], full: list[int], other: list[int], wanted: int, most: int) -> int:
    """Swaps a sample of `full` for one of `other` that is as near `wanted` tokens shorter as can be, up to `most`.

    Returns that difference, or 0 if there is no such pair.
    """
    given = {lengths[index]: index for index in full}
    taken = {lengths[index]: index for index in other}
    for difference in *range(wanted, 0, -1), *range(wanted + 1, most + 1):
        if matches := [length for length in given if length - difference in taken]:
            longer, shorter = given[matches[0]], taken[matches[0] - difference]
            for group, old, new in (full, longer, shorter), (other, shorter, longer):
                group[group.index(old)] = new
                group.sort(key=lengths.__getitem__, reverse=True)
            return difference
    return 0
