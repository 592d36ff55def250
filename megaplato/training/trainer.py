"""The training loop.

Each turn takes a step, and then validates, logs and saves, as far as those are due. All ranks must make the same
choices, or some would wait in a collective for ever. So whatever only one rank may know (a signal, its clock, damage in
its own samples, a save that has failed in the background) is first shared with all.
"""

import logging
import math
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch
import torch.distributed as dist

from megaplato.config import Config
from megaplato.data.loader import Step, built_ahead
from megaplato.engine.engine import Engine
from megaplato.engine.job import Job
from megaplato.engine.signals import StopRequest
from megaplato.errors import UserError
from megaplato.host import collecting_only_new_objects
from megaplato.model.dropout import Dropout
from megaplato.objectives.tally import Sums, added
from megaplato.storage.checkpoint import Progress, State
from megaplato.storage.run_folder import RunFolder
from megaplato.tracking.profiling import profiled
from megaplato.tracking.speed import Speed, peak_flops
from megaplato.tracking.tracker import Tracker
from megaplato.training.data import RunData
from megaplato.training.sample_replies import SampleReplies
from megaplato.training.saving import Saver, saving
from megaplato.training.schedules import learning_rate

log = logging.getLogger(__name__)

MAX_FAILURES = 5

Metrics = dict[str, float]


class DivergedRunError(UserError):
    """Every rank raises it at the same step, so the job can go on to another run."""


class _UnreadableDataError(UserError):
    """Every rank raises it together, between steps, so the run can still be saved."""


@dataclass
class Trainer:
    config: Config
    job: Job
    engine: Engine
    data: RunData
    folder: RunFolder
    progress: Progress  # updated in place
    stop: StopRequest
    tracker: Tracker | None  # rank 0's
    _failures: int = 0  # steps in a row with a non-finite gradient
    _is_save_owed: bool = False
    _saver: Saver = field(init=False)  # while it runs
    _saved_step: int = 0  # of the last save that was started
    _saved_at: float = field(default_factory=time.monotonic)

    def run(self) -> None:
        """Trains to the end, or until asked to stop. Either way the last step is saved."""
        self._saved_step = self.progress.step
        saves = saving(
            self.folder, self.data.corpus.tokenizer, self.job, in_background=self.config.checkpoint.background
        )
        with self.stop.deferred(), saves as saver:
            self._saver = saver
            try:
                self._loop()
            except _UnreadableDataError:
                self._save()
                raise
            self._save()

    def _loop(self) -> None:
        speed = Speed(self.job.device, peak_flops(self.job.device, self.engine.dtype))
        replies = SampleReplies(self.config.valid, self.data.valid, self.engine)
        steps = built_ahead(self.data.train.steps(self.progress.position, self.data.end))
        with collecting_only_new_objects(), closing(steps), profiled(self._trace_path()) as end_of_step:
            if self.config.valid.at_start and not self.progress.step:
                self._validate_at_start()
            while not (self.data.is_done(self.progress) or self._must_stop()):
                started = time.perf_counter()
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
        """If the reason is a save that has failed, the next wait for it raises its error."""
        return self._on_any_rank(bool(self.stop) or self._saver.has_failed)

    def _after_step(self, metrics: Metrics, speed: Speed, sample_replies: SampleReplies) -> None:
        try:
            metrics = self._validate_and_log(metrics, speed, sample_replies)
        except Exception:
            # The weights are sound. But a save needs every rank, and any others are waiting in some other collective.
            if self.job.ranks.size == 1 and not self._failures:
                self._save()
            raise
        self._stop_if_diverged(metrics)

        if self._is_due(self.config.checkpoint.every) or self._is_long_unsaved():
            self._is_save_owed = True
        # While steps fail, the weights may be ruined, and saving them would push out the good checkpoints.
        if (self._is_save_owed and not self._failures) or self.progress.best_step == self.progress.step:
            self._save()

    def _validate_and_log(self, metrics: Metrics, speed: Speed, sample_replies: SampleReplies) -> Metrics:
        """Does what is due. Returns the step's metrics, with those of any validation."""
        config, progress = self.config, self.progress
        replies = []
        if self._is_due(config.valid.every):
            validation = self._validate()
            replies = sample_replies.write()
            if warning := self.engine.objective.warning(validation or _without_prefix(metrics)):
                log.warning("%s", warning)
            metrics |= {f"valid/{name}": value for name, value in validation.items()}

        is_logged = self._is_due(config.log.every) or "valid/loss" in metrics or progress.step == 1
        logged = metrics | speed.read() if is_logged else {}
        if self.tracker:
            self.tracker.advance(progress.step, logged, replies)
        return metrics

    def _next(self, steps: Iterator[Step]) -> tuple[Step | None, float]:
        """The next step, if there is one, and the seconds that this rank waited for it."""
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
        """The first rank of each pipeline stage is profiled."""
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
        return bool(found)

    def _train(self, step: Step) -> Metrics:
        config, progress = self.config, self.progress
        progress.step += 1
        progress.position = step.position
        progress.tokens += step.tokens
        # Counted in epochs, the schedule follows the position, so that it survives a change of batch size.
        steps = progress.step * self.data.end / step.position if self.data.end else self.data.steps
        lr = learning_rate(config.train, progress.step, steps)
        update = self.engine.train(step, lr, Dropout(config.model.dropout, config.seed).at(progress.step))
        metrics = self.engine.objective.metrics(update.sums)
        # While fp16's loss scale can still fall, an overflow in the gradient alone is part of finding it.
        failed = update.skipped and not (update.scale_can_fall and math.isfinite(metrics["loss"]))
        self._failures = self._failures + 1 if failed else 0
        if failed:
            log.warning("Step %d is skipped: its gradient is not finite.", progress.step)
        return {
            **{f"train/{name}": value for name, value in metrics.items()},
            "train/grad_norm": update.grad_norm,
            "train/lr": lr,
            "train/loss_scale": update.loss_scale,
            "train/tokens": progress.tokens,
            "train/epoch": progress.position / self.data.train.epoch_size,
        }

    def _stop_if_diverged(self, metrics: Metrics) -> None:
        is_finite = math.isfinite(metrics["train/loss"]) and math.isfinite(metrics.get("valid/loss", 0))
        if self._failures >= MAX_FAILURES:
            symptom = f"The gradient was not finite in {self._failures} steps in a row, up to step {self.progress.step}"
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
        """The objective's metrics, or none if the corpus has no validation samples."""
        sums: Sums = {}
        with closing(built_ahead(self.data.valid.steps(0, self.data.valid_samples))) as steps:
            while step := self._next(steps)[0]:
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

    def _save(self) -> None:
        """Starts to save the current step, unless that has been done."""
        progress, corpus = self.progress, self.data.corpus
        if progress.step == self._saved_step:
            return
        state = State(self.engine.model.spec, corpus.fingerprint, asdict(self.config), progress, self.engine.counters())
        keep = None if self._failures else self.config.checkpoint.keep
        self._saver.start(state, self.engine.shards(copies=False), keep, is_last=self.data.is_done(progress))
        self._saved_step = progress.step
        self._saved_at = time.monotonic()
        self._is_save_owed = False


def _without_prefix(metrics: Metrics) -> Metrics:
    return {name.removeprefix("train/"): value for name, value in metrics.items()}
