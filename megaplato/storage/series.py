"""Manages a run's checkpoints: adds one atomically, finds the newest undamaged one, and deletes old ones."""

import logging
import math
import re
import shutil
import time
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from megaplato.errors import UserError
from megaplato.folders import sync
from megaplato.parallel.ranks import ALONE, Ranks
from megaplato.storage.checkpoint import CHECKPOINT, CheckpointState, find_damage, has_intact_state, read_state

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CheckpointSeries:
    """The checkpoints in one folder. With several `ranks`, all must call `newest`, `newest_intact` and `add`."""

    folder: Path
    ranks: Ranks = ALONE

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step:08}"

    def steps(self) -> list[int]:
        """Returns the steps of all checkpoints, damaged or not, oldest first."""
        matches = (re.fullmatch(r"step-(\d{8,})", path.name) for path in self.folder.glob("step-*"))
        return sorted(int(match[1]) for match in matches if match)

    def newest(self) -> int | None:
        """Returns the step of the newest undamaged checkpoint, or None if there are no checkpoints at all."""
        step = self.newest_intact()
        if step is None and self.ranks.first(self.steps):
            raise UserError(
                f"Every checkpoint in {self.folder} is damaged. Restore one from a copy, or train in another run.dir."
            )
        return step

    def newest_intact(self, up_to: float = math.inf) -> int | None:
        for step in reversed([each for each in self.ranks.first(self.steps) if each <= up_to]):
            problem = find_damage(self.path(step), self.ranks)
            if problem is None:
                return step
            if step not in self.ranks.first(self.steps):  # a live run has pruned it meanwhile, and has a newer one
                return self.newest_intact(up_to)
            log.warning("The checkpoint %s is damaged, and is skipped: %s.", self.path(step), problem)
        return None

    def newest_state(self) -> CheckpointState | None:
        """Returns the newest readable state of a stopped run. It verifies no tensor, so one rank does it quickly."""
        intact = [step for step in self.steps() if has_intact_state(self.path(step))]
        step = intact[-1] if intact else self.newest()  # this reports each one's damage, if there are any
        return None if step is None else read_state(self.path(step))

    def set_aside_after(self, step: int, label: str) -> None:
        """Renames the later checkpoints, since the run will reach their steps again. `label` says what is wrong."""
        for later in self.steps():
            if later > step:
                self.path(later).rename(self.folder / f"{label}-{later:08}-{time.time_ns()}")

    def add(self, step: int, write: Callable[[Path], None]) -> None:
        """Adds a checkpoint atomically: all ranks `write` into a temporary folder, which is then renamed."""
        partial = self.folder / ".partial"

        def begin() -> None:
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir(parents=True)

        def finish() -> None:
            partial.rename(self.path(step))
            sync(self.folder)

        try:
            self.ranks.first(begin)
            write(partial)
            self.ranks.first(finish)
        except OSError as error:
            self.ranks.first(lambda: shutil.rmtree(partial, ignore_errors=True))
            raise UserError(
                f"Step {step} could not be saved in {self.folder}: {error}. Earlier checkpoints are intact. Fix that, "
                "and run the same command to go on from the newest."
            ) from None

    def prune(self, keep: int, best: int | None, healthy: int | None = None) -> None:
        """Deletes all but the newest `keep` and the step `best`. One that holds a file of the user's stays.

        So do those that the run may roll back to: the newest up to the step `healthy`, and the oldest after it, which
        is the next to count as healthy. Each needs the one that was best in its time.
        """
        steps, retained = self.steps(), {best}
        if healthy is not None:
            later = bisect_right(steps, healthy)
            for step in steps[max(0, later - 1) : later + 1]:
                path = self.path(step)
                retained |= {step, read_state(path).progress.best_step if has_intact_state(path) else None}
        for step in steps[:-keep]:
            if step not in retained:
                try:
                    if not self.path(step).is_symlink():  # for a symlink, only the link is deleted
                        CHECKPOINT.check_replaceable(self.path(step))
                    # It is renamed first, so that no half-deleted one is ever seen.
                    self.path(step).rename(self.folder / f".doomed-{step}-{time.time_ns()}")
                except (OSError, UserError) as error:
                    log.warning("An old checkpoint is not deleted: %s", error)
        for doomed in self.folder.glob(".doomed-*"):
            if doomed.is_symlink():
                doomed.unlink()
            shutil.rmtree(doomed, ignore_errors=True)
