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


def slowdowns(forward_times: Sequence[float]) -> np.ndarray:
    """Returns each rank's time divided by the median, which for two ranks is the lower. An untimed rank gets 0."""
    timed = [each for each in forward_times if each]
    return np.array(forward_times) / (statistics.median_low(timed) if timed else 1.0)


@dataclass
class StragglerDetector:
    """Reports a rank once it has been slower than the median in several consecutive windows of steps."""

    ranks: Ranks
    device: torch.device
    _forward_times: list[float] = field(default_factory=list)  # of this rank, in the current window
    _windows: list[np.ndarray] = field(default_factory=list)  # all ranks' slowdowns in the last few windows
    _reported: set[int] = field(default_factory=set)

    def add(self, forward_time: float) -> dict[int, float]:
        """Records a step on every rank, and returns the slowdown of each rank that has newly been found slow."""
        if self.ranks.size == 1:
            return {}
        self._forward_times.append(forward_time)
        if len(self._forward_times) < WINDOW:
            return {}
        forward_times = torch.zeros(self.ranks.size, dtype=torch.float64)
        forward_times[self.ranks.rank] = sum(self._forward_times) / max(1, sum(map(bool, self._forward_times)))
        self._forward_times.clear()
        self._windows = [*self._windows, slowdowns(sum_over(None, forward_times.to(self.device)).tolist())][-STEADY:]
        slow = set(np.flatnonzero(self._steady() >= SLOW).tolist()) - self._reported
        self._reported |= slow
        return {rank: float(np.median(self._windows, 0)[rank]) for rank in sorted(slow)}

    def _steady(self) -> np.ndarray:
        """Returns each rank's lowest slowdown in the last `STEADY` windows."""
        return np.min(self._windows, 0) if len(self._windows) == STEADY else np.ones(1)

    def metrics(self) -> dict[str, float]:
        steady = self._steady()
        return {"perf/slowdown": max(1, float(steady.max())), "perf/slowest_rank": int(steady.argmax())}
