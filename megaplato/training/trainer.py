"""The training loop.

Each iteration takes a step, and then validates, logs and saves, as far as those are due. All ranks must make the same
choices, or some would wait in a collective for ever. So whatever only one rank may know (a signal, its clock, damage in
its own samples, a save that has failed in the background) is first shared with all.

monitor.py checks each step, and rollbacks.py rolls the run back if its loss stays high.
"""

import logging
import math
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from copy import deepcopy
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

from megaplato.config import Config
from megaplato.data.loader import Step, built_ahead
from megaplato.engine.engine import Engine
from megaplato.engine.job import Job, has_lost_peer
from megaplato.engine.signals import StopRequest
from megaplato.engine.slurm import report_fault
from megaplato.errors import UserError, describe_failure
from megaplato.host import frozen_gc
from megaplato.model.dropout import Dropout
from megaplato.objectives.metric_sums import Sums, added
from megaplato.storage.checkpoint import CheckpointState, RunProgress
from megaplato.storage.run_folder import RunFolder
from megaplato.tracking.profiling import profiled
from megaplato.tracking.speed import ThroughputMeter, peak_flops
from megaplato.tracking.tracker import Tracker
from megaplato.training.data import RunData
from megaplato.training.monitor import StepMonitor
from megaplato.training.replicas import ReplicaMismatchError
from megaplato.training.rollbacks import DivergedRunError, RollbackPlanner
from megaplato.training.sample_replies import SampleReplies
from megaplato.training.saving import CheckpointSaver, saving
from megaplato.training.schedules import learning_rate

log = logging.getLogger(__name__)

MAX_FAILURES = 5

Metrics = dict[str, float]


class _UnreadableDataError(UserError):
    """A rank could not read its samples. All raise it together, between steps, so the run can still be saved."""


@dataclass
class Trainer:
    config: Config
    job: Job
    engine: Engine
    data: RunData
    folder: RunFolder
    progress: RunProgress  # updated in place
    stop: StopRequest
    tracker: Tracker | None  # rank 0's
    rollbacks: RollbackPlanner
    _monitor: StepMonitor = field(init=False)
    _was_skipped: bool = False  # whether the last step was skipped
    _is_save_owed: bool = False
    _saver: CheckpointSaver = field(init=False)  # set while the loop runs
    _saved_step: int = 0  # the step of the last save that was started
    _saved_at: float = field(default_factory=time.monotonic)

    def run(self) -> bool:
        """Trains to the end, or until asked to stop. Either way the last step is saved.

        Returns True if instead the loss has stayed high, and the run must resume from an earlier checkpoint.
        """
        self._saved_step = self.progress.step
        self._monitor = monitor = StepMonitor(self.config, self.job, self.folder, self.progress, self.tracker)
        watchdog = self.job.watchdog
        with (
            self.stop.deferred(),
            watchdog.recording(monitor.record_verdict),
            watchdog.expecting_progress(),
            self.job.naming_lost_ranks(),
        ):
            try:
                self._train_and_save()
                if must_roll_back := self._must_roll_back():
                    self.rollbacks.roll_back(self.progress, self.folder, self.job.ranks, monitor)
                else:
                    monitor.raise_logging_error()
            except ReplicaMismatchError as error:
                monitor.record("mismatch", str(error), error.ranks)
                self.job.ranks.first(partial(report_fault, [self.job.hosts[rank] for rank in error.ranks]))
                raise
            except DivergedRunError as error:
                monitor.record("diverged", str(error))
                raise
        return must_roll_back

    def _train_and_save(self) -> None:
        in_background = self.config.checkpoint.background
        with saving(self.folder, self.data.corpus.tokenizer, self.job, in_background=in_background) as self._saver:
            try:
                self._loop()
            except _UnreadableDataError:
                self._save()
                raise
            if not self._must_roll_back():
                self._save()

    def _loop(self) -> None:
        speed = ThroughputMeter(self.job.device, peak_flops(self.job.device, self.engine.dtype))
        replies = SampleReplies(self.config.valid, self.data.valid, self.engine)
        self.rollbacks.resume(self.progress)
        steps = built_ahead(self.rollbacks.steps(self.progress.position))
        with frozen_gc(), closing(steps), profiled(self._trace_path()) as end_of_step:
            if self.config.valid.at_start and not self.progress.step:
                self._validate_at_start()
            while not (self._must_roll_back() or self.data.is_done(self.progress) or self._must_stop()):
                started = time.perf_counter()
                self.job.watchdog.note(f"reading the samples of step {self.progress.step + 1}")
                step, waited = self._next(steps)
                if step is None:  # the last epoch ended in samples that are skipped
                    self.progress.position = self.data.end or 0
                    break
                metrics = self._train(step)
                speed.add(step, self.engine.flops(step), time.perf_counter() - started, waited)
                end_of_step()
                self._after_step(metrics, speed, replies)

    def _validate_at_start(self) -> None:
        metrics = self._validation_metrics()
        self.progress.facts["before"] = metrics
        if self.tracker and metrics:
            self.tracker.add(0, {f"valid/{name}": value for name, value in metrics.items()}, [])

    def _must_stop(self) -> bool:
        """Returns whether any rank wants to stop. If that is for a failed save, the next wait for it raises."""
        return self._on_any_rank(bool(self.stop or self._saver.has_failed or self._monitor.logging_error))

    def _must_roll_back(self) -> bool:
        """Returns whether to roll back. At the end one strike is enough, since the final model might be ruined."""
        return self.progress.spikes.strikes >= (1 if self.data.is_done(self.progress) else self.config.spikes.patience)

    def _after_step(self, metrics: Metrics, speed: ThroughputMeter, sample_replies: SampleReplies) -> None:
        replies: list[tuple[str, str]] = []
        if self._is_due(self.config.valid.every) and not self._must_roll_back():
            with self._saving_if_it_fails():
                validation, replies = self._validate(), sample_replies.write()
            if warning := self.engine.objective.warning(validation or _without_prefix(metrics)):
                log.warning("%s", warning)
            metrics |= {f"valid/{name}": value for name, value in validation.items()}
        self._log(metrics, speed, replies)
        if self._must_roll_back():
            return
        self._stop_if_diverged(metrics)

        if self._is_due(self.config.checkpoint.every) or self._is_long_unsaved():
            self._is_save_owed = True
        # Saving weights that may be ruined would cause the good checkpoints to be pruned.
        if (self._is_save_owed and not self._monitor.is_in_doubt) or self.progress.best_step == self.progress.step:
            self._save()

    @contextmanager
    def _saving_if_it_fails(self) -> Iterator[None]:
        """Saves the step if the block fails. It is for validation, which leaves the weights unchanged.

        When it fails on one rank of several, the others are waiting in a collective. So their watchdogs' threads save.
        A GPU may be blocked by then, so the part of a save that needs it comes first.
        """
        job, step, state = self.job, self.progress.step, deepcopy(self._state())
        is_alone, is_sound = job.ranks.size == 1, not self._monitor.failures

        def save() -> None:
            self._saver.prepare(step, self.engine, is_last=True)
            self._saver.start(state, keep=None)
            self._saver.wait()

        job.watchdog.note(f"validating step {step}")
        if not is_alone:
            self._saver.prepare(step, self.engine)
        with job.watchdog.rescuing(save):
            try:
                yield
            except Exception as error:
                if isinstance(error, _UnreadableDataError) or has_lost_peer(error) or not is_sound:
                    raise
                if not is_alone:
                    job.watchdog.fail(describe_failure(error))
                save()
                self._monitor.record("failure", f"Validating step {step} failed: {describe_failure(error)}")
                raise
            self._on_any_rank(False)  # so that no rank goes on while another may yet fail

    def _log(self, metrics: Metrics, speed: ThroughputMeter, replies: list[tuple[str, str]]) -> None:
        step = self.progress.step
        self.job.watchdog.note(f"logging step {step}")
        is_logged = self._is_due(self.config.log.every) or "valid/loss" in metrics or step == 1 or self._was_skipped
        logged = metrics | speed.read() if is_logged else {}
        if self.tracker:
            with self._monitor.deferring_errors():
                self.tracker.advance(step, logged and logged | self._monitor.metrics(), replies)

    def _next(self, steps: Iterator[Step]) -> tuple[Step | None, float]:
        """Returns the next step, if there is one, and the seconds that this rank waited for it."""
        started = time.perf_counter()
        step = problem = None
        try:
            step = next(steps, None)
        except UserError as error:
            problem = str(error)
        waited = time.perf_counter() - started
        if self._on_any_rank(problem is not None):
            raise _UnreadableDataError(next(filter(None, self.job.ranks.each(lambda: problem))))
        return step, waited

    def _trace_path(self) -> Path | None:
        """Returns where this rank writes its profile, if it does. The first rank of each pipeline stage is profiled."""
        layout, rank = self.engine.grid.layout, self.job.ranks.rank
        is_profiled = self.config.log.profile and rank % (layout.dp * layout.tp) == 0
        return self.folder.profile(rank) if is_profiled else None

    def _is_due(self, every: int) -> bool:
        return self.progress.step % every == 0 or self.data.is_done(self.progress)

    def _is_long_unsaved(self) -> bool:
        minutes = self.config.checkpoint.minutes
        return minutes is not None and self._on_any_rank(time.monotonic() - self._saved_at >= 60 * minutes)

    def _on_any_rank(self, is_so: bool) -> bool:
        found = torch.tensor(int(is_so), device=self.job.device)
        dist.all_reduce(found)
        return bool(found.item())

    def _train(self, step: Step) -> Metrics:
        config, progress, objective = self.config, self.progress, self.engine.objective
        started, rollbacks = time.perf_counter(), self.rollbacks.count_before(progress.position)
        progress.step += 1
        progress.position = step.position
        progress.tokens += step.tokens
        self.job.watchdog.note(f"training step {progress.step}", on_gpu=self.job.device.type == "cuda")
        # Counted in epochs, the schedule follows the position, so that it survives a change of batch size.
        steps = progress.step * self.data.end / step.position if self.data.end else self.data.steps
        lr = learning_rate(config.train, progress.step, steps)
        limits = self._monitor.limits(step)

        def is_spike(sums: Sums, norm: float) -> bool:
            return bool(limits and limits.describe_excess(objective.watched_loss(sums), norm))

        dropout = Dropout(config.model.dropout, config.seed).at(progress.step)
        update = self.engine.train(step, lr, dropout, is_spike if limits else None)
        loss, seconds = objective.watched_loss(update.sums), time.perf_counter() - started
        self._was_skipped = self._monitor.note_step(step, update, loss, limits, seconds)
        self.rollbacks.skip_data(progress)
        return {
            **{f"train/{name}": value for name, value in objective.metrics(update.sums).items()},
            "train/grad_norm": update.grad_norm,
            "train/lr": lr,
            "train/loss_scale": update.loss_scale,
            "train/tokens": progress.tokens,
            "train/epoch": step.position / self.data.train.epoch_size,
            "train/skipped_steps": progress.skipped_steps,
            "train/rollbacks": rollbacks,
        }

    def _stop_if_diverged(self, metrics: Metrics) -> None:
        is_finite = math.isfinite(metrics["train/loss"]) and math.isfinite(metrics.get("valid/loss", 0))
        if (failures := self._monitor.failures) >= MAX_FAILURES and not self.config.spikes.skip:
            symptom = f"The gradient was not finite in {failures} steps in a row, up to step {self.progress.step}"
        elif self.data.is_done(self.progress) and not is_finite:
            symptom = "The loss is not finite at the last step"
        else:
            return
        raise DivergedRunError(
            f"{symptom}, so the run has stopped without saving. Lower train.lr and run it again. It goes on from the "
            f"newest checkpoint in {self.folder.checkpoints().folder}, so delete any that was saved after the loss "
            "went wrong."
        )

    def _validation_metrics(self) -> Metrics:
        """Returns the objective's metrics, or none if the corpus has no validation samples."""
        sums: Sums = {}
        with closing(built_ahead(self.data.valid.steps(0, self.data.valid_samples))) as steps:
            while step := self._next(steps)[0]:
                self.job.watchdog.note(f"validating step {self.progress.step}", on_gpu=self.job.device.type == "cuda")
                sums = added(sums, self.engine.evaluate(step))
        return self.engine.objective.metrics(sums) if sums else {}

    def _validate(self) -> Metrics:
        metrics, progress = self._validation_metrics(), self.progress
        if not metrics:
            return {}
        progress.facts |= {"after": metrics, "validated_step": progress.step}
        if metrics["loss"] < (math.inf if progress.best_loss is None else progress.best_loss):
            progress.best_step = progress.step
            progress.best_loss = metrics["loss"]
        return metrics

    def _state(self) -> CheckpointState:
        fingerprint = self.data.corpus.fingerprint
        return CheckpointState(
            self.engine.model.spec, fingerprint, asdict(self.config), self.progress, self.engine.counters()
        )

    def _save(self) -> None:
        """Starts to save the current step, unless that has been done."""
        progress = self.progress
        if progress.step == self._saved_step:
            return
        progress.spikes.first_saved = progress.spikes.first_saved or progress.step
        self.job.watchdog.note(f"saving step {progress.step}")
        self._saver.prepare(progress.step, self.engine, is_last=self.data.is_done(progress))
        self._saver.start(self._state(), None if self._monitor.failures else self.config.checkpoint.keep)
        self._saved_step = progress.step
        self._saved_at = time.monotonic()
        self._is_save_owed = False


def _without_prefix(metrics: Metrics) -> Metrics:
    return {name.removeprefix("train/"): value for name, value in metrics.items()}
