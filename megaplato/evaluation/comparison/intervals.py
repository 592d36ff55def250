"""Estimates with 95% confidence intervals."""

import math
from collections.abc import Hashable, Sequence
from typing import TypedDict

import numpy as np
from numpy.typing import ArrayLike

LEAST_CONVERSATIONS = 5  # with fewer, the variance between conversations is too uncertain for an interval

_Z = 1.96
# The 97.5th percentile of Student's t, by degrees of freedom. Interpolating in their inverse errs on the wide side.
_T = {math.inf: _Z, 30: 2.042, 15: 2.131, 10: 2.228, 7: 2.365, 5: 2.571, 4: 2.776, 3: 3.182, 2: 4.303, 1: 12.706}


class Estimate(TypedDict):
    value: float
    interval: list[float] | None  # the low and the high end, or None if there is too little data


def ratio(numerators: ArrayLike, denominators: ArrayLike, conversations: Sequence[Hashable]) -> Estimate:
    """Estimates the ratio of two sums over replies. The replies of one conversation are not taken as independent.

    The interval is a jackknife that leaves out one conversation at a time. A bootstrap would be too narrow with fewer
    than some dozens of conversations. The degrees of freedom come from the effective sample size, so many small
    conversations add little if a few large ones hold most of the text.
    """
    numbers = {name: number for number, name in enumerate(dict.fromkeys(conversations))}
    groups = [numbers[name] for name in conversations]
    tops, bottoms = (np.bincount(groups, np.asarray(each, float)) for each in (numerators, denominators))
    tops, bottoms = tops[bottoms > 0], bottoms[bottoms > 0]
    value, count = float(tops.sum() / bottoms.sum()), len(tops)
    effective_count = bottoms.sum() ** 2 / (bottoms**2).sum()  # Kish's effective sample size
    if count < LEAST_CONVERSATIONS or effective_count < 2:
        return Estimate(value=value, interval=None)
    without_each = (tops.sum() - tops) / (bottoms.sum() - bottoms)
    error = math.sqrt((count - 1) / count * ((without_each - value) ** 2).sum())
    margin = error * float(np.interp(1 / (effective_count - 1), [1 / each for each in _T], [*_T.values()]))
    return Estimate(value=value, interval=[value - margin, value + margin])


def mean(values: ArrayLike, conversations: Sequence[Hashable]) -> Estimate:
    return ratio(values, np.ones(len(conversations)), conversations)


def cross_validated_mean(values: ArrayLike, conversations: Sequence[Hashable]) -> Estimate:
    """Estimates a change in the accuracy of a cross-validated classifier.

    Each reply both trains and tests the classifier, which doubles the variance. If all values happen to be equal, the
    rule of three keeps the interval from having zero width.
    """
    found = mean(values, conversations)
    if found["interval"]:
        value = found["value"]
        margin = max(math.sqrt(2) * (found["interval"][1] - value), 3 / len(conversations))
        found["interval"] = [max(-1, value - margin), min(1, value + margin)]
    return found


def share(count: int, total: int) -> Estimate:
    """Estimates a proportion, with Wilson's interval, which is also sound near 0 and 1."""
    middle = (count + _Z**2 / 2) / (total + _Z**2)
    margin = _Z * math.sqrt(count * (total - count) / total + _Z**2 / 4) / (total + _Z**2)
    return Estimate(value=count / total, interval=[max(0, middle - margin), min(1, middle + margin)])


def change_in_share(gained: int, lost: int, total: int) -> Estimate:
    """Estimates the change in a proportion of the same items, from before to after.

    The interval is Agresti and Min's, which adds a half to the count of each outcome.
    """
    padded = total + 2
    middle = (gained - lost) / padded
    margin = _Z * math.sqrt(gained + lost + 1 - (gained - lost) ** 2 / padded) / padded
    return Estimate(value=(gained - lost) / total, interval=[max(-1, middle - margin), min(1, middle + margin)])
