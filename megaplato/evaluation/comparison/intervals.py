"""Estimates with 95% confidence intervals."""

import math
from collections.abc import Hashable, Sequence
from typing import TypedDict

import numpy as np
from numpy.typing import ArrayLike

LEAST_CONVERSATIONS = 5  # from fewer, the spread between them is too uncertain to be of use

_Z = 1.96
# The 97.5th percentile of Student's t, by degrees of freedom. Interpolating in their inverse errs on the wide side.
_T = {math.inf: _Z, 30: 2.042, 15: 2.131, 10: 2.228, 7: 2.365, 5: 2.571, 4: 2.776, 3: 3.182, 2: 4.303, 1: 12.706}


class Estimate(TypedDict):
    value: float
    interval: list[float] | None  # the low and the high end, or None if there is too little to tell


def ratio(numerators: ArrayLike, denominators: ArrayLike, conversations: Sequence[Hashable]) -> Estimate:
    """Estimates the ratio of two sums over replies, of which those of one conversation are not independent.

    The interval is the jackknife's, which leaves out a conversation at a time. The bootstrap's would be too narrow
    below some dozens. A few conversations that hold most of the text count as a few, however many small ones there are.
    """
    numbers = {name: number for number, name in enumerate(dict.fromkeys(conversations))}
    groups = [numbers[name] for name in conversations]
    tops, bottoms = (np.bincount(groups, np.asarray(each, float)) for each in (numerators, denominators))
    tops, bottoms = tops[bottoms > 0], bottoms[bottoms > 0]
    value, count = float(tops.sum() / bottoms.sum()), len(tops)
    effective_count = bottoms.sum() ** 2 / (bottoms**2).sum()  # Kish's
    if count < LEAST_CONVERSATIONS or effective_count < 2:
        return Estimate(value=value, interval=None)
    without_each = (tops.sum() - tops) / (bottoms.sum() - bottoms)
    error = math.sqrt((count - 1) / count * ((without_each - value) ** 2).sum())
    margin = error * float(np.interp(1 / (effective_count - 1), [1 / each for each in _T], [*_T.values()]))
    return Estimate(value=value, interval=[value - margin, value + margin])


def mean(values: ArrayLike, conversations: Sequence[Hashable]) -> Estimate:
    return ratio(values, np.ones(len(conversations)), conversations)


def cross_validated_mean(values: ArrayLike, conversations: Sequence[Hashable]) -> Estimate:
    """For a change in the accuracy of a classifier that each reply both teaches and tests, which doubles the variance.

    If the verdicts happen to be all alike, the rule of three keeps the interval from closing.
    """
    found = mean(values, conversations)
    if found["interval"]:
        value = found["value"]
        margin = max(math.sqrt(2) * (found["interval"][1] - value), 3 / len(conversations))
        found["interval"] = [max(-1, value - margin), min(1, value + margin)]
    return found


def share(count: int, total: int) -> Estimate:
    """The interval is Wilson's, which is sound near 0 and 1 too."""
    middle = (count + _Z**2 / 2) / (total + _Z**2)
    margin = _Z * math.sqrt(count * (total - count) / total + _Z**2 / 4) / (total + _Z**2)
    return Estimate(value=count / total, interval=[max(0, middle - margin), min(1, middle + margin)])


def change_in_share(gained: int, lost: int, total: int) -> Estimate:
    """For the same items before and after. The interval is Agresti and Min's, which adds a half to each outcome."""
    padded = total + 2
    middle = (gained - lost) / padded
    margin = _Z * math.sqrt(gained + lost + 1 - (gained - lost) ** 2 / padded) / padded
    return Estimate(value=(gained - lost) / total, interval=[max(-1, middle - margin), min(1, middle + margin)])
