"""Rolls a run back to its last healthy step, and skips the data that came after it.

The run resumes from the newest checkpoint up to that step, and repeats the steps between. So the result does not
depend on which checkpoints there happen to be: it is that of a run which never saw the skipped data.

    data   |-------------- repeated --------------|----- skipped -----|------------ ...
           ^ checkpoint                           ^ healthy step      ^ where the run had got to
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from megaplato.config import Config
from megaplato.data.loader import Step
from megaplato.errors import UserError
from megaplato.parallel.ranks import Ranks
from megaplato.storage.checkpoint import RunProgress
from megaplato.storage.health import Rollback
from megaplato.storage.run_folder import RunFolder
from megaplato.training.data import RunData
from megaplato.training.monitor import StepMonitor

_RECOVERY_STEPS = 100  # after this many healthy steps past a rollback, attempts are counted from 1 again


class DivergedRunError(UserError):
    """The run has diverged. Every rank raises it at the same step, so the job can go on to another run."""


@dataclass
class RollbackPlanner:
    """Plans and applies the rollbacks of one run. It is identical on all ranks."""

    config: Config
    data: RunData
    made: list[Rollback]

    def __post_init__(self) -> None:
        self.made = [each for each in self.made if each.order == self._order]

    @property
    def _order(self) -> str:
        return f"{self.data.corpus.fingerprint}, seed {self.config.seed}"

    def _in_order(self) -> list[Rollback]:
        return sorted(self.made, key=lambda each: each.start)

    def steps(self, position: int) -> Iterator[Step]:
        """Yields the training steps from a data position on, without the data that rollbacks skip."""
        end = self.data.end
        for each in self._in_order():
            yield from self.data.train.steps(position, min(each.start, end or each.start))
            position = max(position, each.stop)
        yield from self.data.train.steps(position, end)

    def resume(self, progress: RunProgress) -> None:
        """Applies the rollbacks to resumed progress. A checkpoint that was rolled back to is marked as healthy."""
        if any(progress.position <= each.start for each in self.made) and not progress.spikes.strikes:
            progress.spikes.healthy = [progress.step, progress.position]
        self.skip_data(progress)

    def skip_data(self, progress: RunProgress) -> None:
        """Advances the data position past any skipped range that it has reached. No later rollback goes before that."""
        for each in self._in_order():
            if each.start <= progress.position < each.stop:
                progress.spikes.healthy = [progress.step, each.start]
                progress.position = each.stop

    def count_before(self, position: int) -> int:
        return sum(each.stop <= position for each in self.made)

    def roll_back(self, progress: RunProgress, folder: RunFolder, ranks: Ranks, monitor: StepMonitor) -> None:
        """Leaves the folder ready to resume from a healthy checkpoint, or to start over if it is too early to have one.

        A kill at any point here is safe: without the record, the run sees the same data and rolls back again.
        """
        rollback, checkpoints = self._plan(progress), folder.checkpoints(ranks)
        symptom = f"The loss has stayed high up to step {progress.step}"
        resumed = checkpoints.newest_intact(up_to=rollback.step)
        if resumed is None and rollback.step >= (progress.spikes.first_saved or math.inf):
            raise DivergedRunError(
                f"{symptom}, and {checkpoints.folder} has no sound checkpoint up to step {rollback.step}, the last "
                "healthy one. Restore one from a copy, or go on with spikes.skip=false."
            )
        ranks.first(lambda: checkpoints.set_aside_after(resumed or 0, "spiked"))
        is_hopeless = self._is_hopeless(rollback)
        if is_hopeless:  # skipping that data has not helped, so it is not skipped any more
            self.made = [each for each in self.made if each.start < rollback.start]
        else:
            self.made.append(rollback)
        ranks.first(lambda: monitor.tracker.incidents.keep_rollbacks(self.made) if monitor.tracker else None)
        origin = f"the checkpoint of step {resumed}" if resumed else "its start"
        if is_hopeless:
            raise DivergedRunError(
                f"{symptom}, after {rollback.attempt - 1} rollback(s), so the run has stopped without saving. Lower "
                f"train.lr or, if {folder.skipped} shows a long stretch of bad data, raise spikes.tries. The same "
                f"command then goes on from {origin}."
            )
        monitor.warn(
            "rollback",
            f"{symptom}, so the run goes back to {origin} (try {rollback.attempt} of {self.config.spikes.tries}). "
            f"After step {rollback.step}, the last healthy one, it will skip the samples at positions "
            f"{rollback.start} to {rollback.stop - 1}.",
        )

    def _plan(self, progress: RunProgress) -> Rollback:
        """Returns the next rollback. Each further attempt skips twice as much data."""
        step, start = progress.spikes.healthy
        last = self.made[-1] if self.made else None
        if last is None or step >= last.step + _RECOVERY_STEPS:
            return Rollback(step, start, progress.position, 1, self._order)
        return Rollback(step, start, start + 2 * (progress.position - start), last.attempt + 1, self._order)

    def _is_hopeless(self, rollback: Rollback) -> bool:
        """Returns whether to give up. One late spike may make a run a little shorter, but several must not."""
        reaches_the_end = self.data.end is not None and rollback.stop >= self.data.end
        is_cut_short = reaches_the_end and (rollback.attempt > 1 or rollback.step == 0)
        return is_cut_short or rollback.attempt > self.config.spikes.tries
