"""Tells a loss spike from a run's usual noise, and tracks the last step at which the run was healthy.

    loss     ___________________/\\/\\/\\/\\/\\
                      ^ healthy  ^ skipped: a strike each, until spikes.patience
                      |<- LEAD ->|

A spike's cause comes a little before it shows, so a step counts as healthy only once LEAD more have been kept. All of
this follows from the steps' losses and gradient norms, and is saved in the checkpoint. So it is the same on every rank,
on any layout and after a resume.
"""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from megaplato.storage.checkpoint import SpikeState

LEAD = 10
_LEVEL_STEPS = 16  # the median of this many steps is the usual value. No step is judged before then
_NOISE_STEPS = 64
_DEVIATIONS = 6  # Healthy runs' losses have reached 4
# The minimum factors over the usual value. Gradient norms have a long tail: healthy runs have reached 12 times theirs.
_LOSS_FACTOR, _NORM_FACTOR = 1.1, 20
_LARGEST_LOGARITHM = math.log(sys.float_info.max)


class SpikeLimits(NamedTuple):
    """The thresholds for one step. It is a spike unless its loss and its gradient norm are below both."""

    loss: float = math.inf
    norm: float = math.inf

    def describe_excess(self, loss: float, norm: float) -> str | None:
        if not loss < self.loss:
            return f"its loss is {loss:.4g}" + f", and the limit is {self.loss:.4g}" * math.isfinite(loss)
        if self.norm <= norm < math.inf:
            return f"its gradient norm is {norm:.4g}, and the limit is {self.norm:.4g}"
        return None


def _limit(recent: Sequence[float], min_factor: float, share: float) -> float:
    """Returns the threshold above which a value is a spike, given the recent ones.

    The noise is estimated from the differences between steps, since a falling loss would inflate a plain deviation.
    """
    if len(recent) < _LEVEL_STEPS:
        return math.inf
    logarithms = np.log(np.maximum(recent, 1e-30))
    noise = math.sqrt(np.mean(np.diff(logarithms) ** 2) / 2)
    allowance = max(math.log(min_factor), _DEVIATIONS * noise) / math.sqrt(min(1, share))
    return math.exp(min(np.median(logarithms[-_LEVEL_STEPS:]) + allowance, _LARGEST_LOGARITHM))


@dataclass(frozen=True)
class SpikeGuard:
    state: SpikeState  # updated in place

    def limits(self, share: float) -> SpikeLimits:
        """Returns the thresholds for a step with this `share` of the usual tokens. A smaller step is noisier."""
        return SpikeLimits(
            _limit(self.state.losses, _LOSS_FACTOR, share), _limit(self.state.norms, _NORM_FACTOR, share)
        )

    def note_strike(self) -> None:
        """Counts a step whose loss was too high, or whose gradient was not finite."""
        self.state.strikes += 1

    def note_norm(self, norm: float) -> None:
        """Records a gradient norm, even of a step skipped for its norm, or a lasting rise would skip every step."""
        self.state.norms = [*self.state.norms, norm][-_NOISE_STEPS:]

    def note_kept(self, step: int, position: int, loss: float, norm: float) -> None:
        state = self.state
        self.note_norm(norm)
        state.losses = [*state.losses, loss][-_NOISE_STEPS:]
        state.kept = [*state.kept, [step, position]][-LEAD - 1 :]
        state.strikes = max(0, state.strikes - 1)
        if len(state.kept) > LEAD and not state.strikes:
            state.healthy = max(state.healthy, state.kept[0])
