"""Checks each step of a run, and reports incidents to the log, the run folder, W&B and the batch script."""

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from megaplato.config import Config
from megaplato.data.loader import Step
from megaplato.engine.engine import StepResult
from megaplato.engine.job import Job
from megaplato.engine.slurm import report_suspects
from megaplato.engine.watchdog.verdicts import Verdict
from megaplato.errors import UserError, describe_failure
from megaplato.parallel.hosts import named
from megaplato.storage.checkpoint import RunProgress
from megaplato.storage.health import Incident, IncidentKind
from megaplato.storage.run_folder import RunFolder
from megaplato.tracking.stragglers import StragglerDetector
from megaplato.tracking.tracker import Tracker
from megaplato.training.skipped_samples import write_samples
from megaplato.training.spikes import SpikeGuard, SpikeLimits

log = logging.getLogger(__name__)


@dataclass
class StepMonitor:
    config: Config
    job: Job
    folder: RunFolder
    progress: RunProgress  # updated in place
    tracker: Tracker | None  # rank 0's
    failures: int = 0  # steps in a row with a non-finite gradient
    logging_error: Exception | None = None  # set on rank 0. The loop saves before it raises this
    _guard: SpikeGuard = field(init=False)
    _stragglers: StragglerDetector = field(init=False)

    def __post_init__(self) -> None:
        self._guard = SpikeGuard(self.progress.spikes)
        self._stragglers = StragglerDetector(self.job.ranks, self.job.device)

    @property
    def is_in_doubt(self) -> bool:
        """Whether recent steps have spiked or had non-finite gradients, so that the weights may be ruined."""
        return bool(self.failures or self.progress.spikes.strikes)

    def limits(self, step: Step) -> SpikeLimits | None:
        """Returns the step's spike thresholds, if spikes are skipped. `progress` must already count this step."""
        usual_tokens = self.progress.tokens / self.progress.step
        return self._guard.limits(step.tokens / usual_tokens) if self.config.spikes.skip else None

    def note_step(
        self, step: Step, update: StepResult, loss: float, limits: SpikeLimits | None, seconds: float
    ) -> bool:
        """Records a step, on all ranks. Returns whether it was skipped, other than to find fp16's loss scale."""
        progress, norm = self.progress, update.grad_norm
        # While fp16's loss scale can still fall, an overflow in the gradient alone is part of finding it.
        has_failed = not math.isfinite(norm) and not (update.scale_can_fall and math.isfinite(loss))
        self.failures = self.failures + 1 if has_failed else 0
        cause = "its gradient is not finite" if has_failed else limits and limits.describe_excess(loss, norm)
        if limits and (has_failed or not loss < limits.loss):
            self._guard.note_strike()
        elif limits and cause:
            self._guard.note_norm(norm)
        elif limits and not update.skipped:
            self._guard.note_kept(progress.step, step.position, loss, norm)

        if cause:
            progress.skipped_steps += 1
            self._report_skipped(step, cause)
        elif not update.skipped:
            progress.kept_seconds += seconds
        for rank, slowdown in self._stragglers.add(update.forward_time).items():
            self._report_slow(rank, slowdown)
        return bool(cause)

    def _report_skipped(self, step: Step, cause: str) -> None:
        if self.tracker:
            start = int(step.samples.positions[0])
            path = self.folder.skipped_samples(self.progress.step, start)
            self.warn("skipped", f"Step {self.progress.step} is skipped: {cause}. Its samples are in {path}.")
            with self.deferring_errors():
                write_samples(step.samples, path)

    def _report_slow(self, rank: int, slowdown: float) -> None:
        if self.tracker:
            report_suspects([self.job.hosts[rank]])
            slow = f"{named([rank], self.job.hosts)} is steadily slower than the others"
            self.warn("slow", f"{slow}, and holds them up: its layers take {slowdown:.2f} times as long.", [rank])

    def metrics(self) -> dict[str, float]:
        """Returns the metrics on incidents and slow ranks. Only rank 0's are complete."""
        own = self.tracker.incidents.metrics(self.progress.kept_seconds) if self.tracker else {}
        return own | self._stragglers.metrics()

    @contextmanager
    def deferring_errors(self) -> Iterator[None]:
        """Defers a logging error. Only rank 0 can have one, and if it raised, the others would not know to save."""
        try:
            yield
        except Exception as error:
            self.logging_error = self.logging_error or error

    def raise_logging_error(self) -> None:
        """Raises any deferred logging error. All ranks call it, once the run has saved."""
        if failure := self.job.ranks.first(lambda: self.logging_error and describe_failure(self.logging_error)):
            text = f"Logging failed at step {self.progress.step}: {failure}"
            self.record("failure", text, [0])
            raise UserError(f"{text} That step is saved, so no work is lost. Run the same command to go on.")

    def warn(self, kind: IncidentKind, text: str, ranks: Sequence[int] = ()) -> None:
        log.warning("%s", text)
        self.record(kind, text, ranks)

    def record(self, kind: IncidentKind, text: str, ranks: Sequence[int] = ()) -> None:
        """Records an incident without logging it. A failure here is deferred, so that it cannot hide the incident."""
        if self.tracker:
            with self.deferring_errors():
                self.tracker.incidents.add(Incident(kind, self.progress.step, text, [*ranks]))

    def record_verdict(self, verdict: Verdict) -> None:
        """Records the watchdog's verdict. The watchdog calls it just before it ends the process."""
        if self.tracker:
            self.record(_kind_of(verdict), verdict.text, verdict.ranks)
            self.tracker.close(failed=True)
        else:
            note_verdict(self.folder, self.progress.step, verdict)


def note_verdict(folder: RunFolder, step: int, verdict: Verdict) -> None:
    """Appends a verdict to the run's incidents, on a rank that has no tracker. The next job sends it to W&B."""
    Incident(_kind_of(verdict), step, verdict.text, [*verdict.ranks]).append_to(folder.incidents)


def _kind_of(verdict: Verdict) -> IncidentKind:
    return "failure" if verdict.can_save else "lost"
