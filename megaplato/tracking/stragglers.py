"""Finds ranks that are consistently slower than the others, from each rank's forward time for an output element."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from megaplato.parallel.grid import sum_over
from megaplato.parallel.ranks import Ranks

WINDOW = 10  # steps
STEADY = 5  # windows in a row
SLOW = 1.25  # times the ranks' median


def slowdowns(paces: Sequence[float]) -> np.ndarray:
    """Returns each rank's time divided by the median, which for two ranks is the lower. An untimed rank gets 0."""
    timed = [each for each in paces if each]
    return np.array(paces) / (statistics.median_low(timed) if timed else 1.0)


@dataclass
class Stragglers:
    """Reports a rank once it has been slower than the median in several consecutive windows of steps."""

    ranks: Ranks
    device: torch.device
    _paces: list[float] = field(default_factory=list)  # of this rank, in the current window
    _windows: list[np.ndarray] = field(default_factory=list)  # all ranks' slowdowns in the last few windows
    _named: set[int] = field(default_factory=set)

    def add(self, pace: float) -> dict[int, float]:
        """Records a step on every rank, and returns the slowdown of each rank that has newly been found slow."""
        if self.ranks.size == 1:
            return {}
        self._paces.append(pace)
        if len(self._paces) < WINDOW:
            return {}
        paces = torch.zeros(self.ranks.size, dtype=torch.float64)
        paces[self.ranks.rank] = sum(self._paces) / max(1, sum(map(bool, self._paces)))
        self._paces.clear()
        self._windows = [*self._windows, slowdowns(sum_over(None, paces.to(self.device)).tolist())][-STEADY:]
        slow = set(np.flatnonzero(self._steady() >= SLOW).tolist()) - self._named
        self._named |= slow
        return {rank: float(np.median(self._windows, 0)[rank]) for rank in sorted(slow)}

    def _steady(self) -> np.ndarray:
        """Returns each rank's lowest slowdown in the last `STEADY` windows."""
        return np.min(self._windows, 0) if len(self._windows) == STEADY else np.ones(1)

    def metrics(self) -> dict[str, float]:
        steady = self._steady()
        return {"perf/slowdown": max(1, float(steady.max())), "perf/slowest_rank": int(steady.argmax())}
