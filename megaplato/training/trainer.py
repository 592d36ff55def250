"""The training loop."""

import logging
import math
import time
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
from megaplato.model.dropout import Dropout
from megaplato.objectives.latent import collapse
from megaplato.objectives.tally import Sums
from megaplato.storage.checkpoint import Progress, State, write_checkpoint
from megaplato.storage.series import CheckpointSeries
from megaplato.tracking.profiling import profiled
from megaplato.tracking.speed import Speed, peak_flops
from megaplato.tracking.tracker import Tracker
from megaplato.training.data import RunData
from megaplato.training.sample_replies import SampleReplies
from megaplato.training.schedules import learning_rate

log = logging.getLogger(__name__)

MAX_FAILURES = 5


@dataclass
class Trainer:
    config: Config
    job: Job
    engine: Engine
    data: RunData
    checkpoints: CheckpointSeries
    progress: Progress
    stop: StopRequest
    tracker: Tracker | None  # rank 0's
    _failures: int = 0  # steps in a row with a non-finite gradient
    _saved_at: float = field(default_factory=time.monotonic)

    def run(self) -> None:
        """Trains to the end, or until asked to stop. Either way the last step is saved."""
        config, progress = self.config, self.progress
        saved_step, is_owed = progress.step, False
        speed = Speed(self.job.device, peak_flops(self.job.device, self.engine.dtype))
        examples = SampleReplies(config, self.data.valid)
        steps = built_ahead(self.data.train.steps(progress.position, self.data.end))
        with closing(steps), profiled(self._trace_path()) as end_of_step:
            while not (self.data.is_done(self.progress) or self._asked_to_stop()):
                started = time.perf_counter()
                step = next(steps, None)
                if step is None:  # the last epoch ended in samples that are skipped
                    progress.position = self.data.end or 0
                    continue
                waited = time.perf_counter() - started
                metrics = self._train(step)
                speed.add(step.tokens, self.engine.flops(step), time.perf_counter() - started, waited)
                end_of_step()

                replies = []
                if self._is_due(config.valid.every):
                    metrics, replies = metrics | self._validate(), examples.write(self.engine)
                    self._warn_of_collapse(metrics)
                losses = metrics["train/loss"], metrics.get("valid/loss", 0.0)
                if self._is_due(config.log.every) or "valid/loss" in metrics or progress.step == 1:
                    metrics |= speed.read()
                else:
                    metrics = {}
                if self.tracker:
                    self.tracker.advance(progress.step, metrics, replies)
                self._stop_if_diverged(losses)
                # While steps fail, the weights may be ruined, and saving them would push out the good checkpoints.
                is_owed = is_owed or self._is_due(config.checkpoint.every) or self._is_long_unsaved()
                if (is_owed and not self._failures) or progress.best_step == progress.step:
                    saved_step, is_owed = self._save(), False
        if progress.step > saved_step:
            self._save()

    def _trace_path(self) -> Path | None:
        """The first rank of each pipeline stage is profiled."""
        layout, rank = self.engine.grid.layout, self.job.ranks.rank
        is_profiled = self.config.log.profile and rank % (layout.dp * layout.tp) == 0
        return Path(self.config.run.dir, "profile", f"rank-{rank}.json.gz") if is_profiled else None

    def _is_due(self, every: int) -> bool:
        return self.progress.step % every == 0 or self.data.is_done(self.progress)

    def _asked_to_stop(self) -> bool:
        return self._on_any_rank(bool(self.stop))

    def _is_long_unsaved(self) -> bool:
        minutes = self.config.checkpoint.minutes
        return minutes is not None and self._on_any_rank(time.monotonic() - self._saved_at >= 60 * minutes)

    def _on_any_rank(self, is_so: bool) -> bool:
        """A signal may reach one rank only, and their clocks differ."""
        found = torch.tensor(int(is_so), device=self.job.device)
        dist.all_reduce(found)
        return bool(found)

    def _train(self, step: Step) -> dict[str, float]:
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

    def _stop_if_diverged(self, losses: tuple[float, float]) -> None:
        if self._failures >= MAX_FAILURES:
            symptom = f"The gradient was not finite in {self._failures} steps in a row, up to step {self.progress.step}"
        elif self.data.is_done(self.progress) and not all(map(math.isfinite, losses)):
            symptom = "The loss is not finite at the last step"
        else:
            return
        raise UserError(
            f"{symptom}, so the run has stopped without saving. Lower train.lr and run it again. It goes on from the "
            f"newest checkpoint in {self.checkpoints.folder}, so delete any that was saved after the loss went wrong."
        )

    def _validate(self) -> dict[str, float]:
        sums: Sums = {}
        with closing(built_ahead(self.data.valid.steps(0, self.data.valid_samples))) as steps:
            for step in steps:
                sums = {name: sums.get(name, 0) + value for name, value in self.engine.evaluate(step).items()}
        if not sums:
            return {}
        metrics, progress = self.engine.objective.metrics(sums), self.progress
        if metrics["loss"] < (math.inf if progress.best_loss is None else progress.best_loss):
            progress.best_step, progress.best_loss = progress.step, metrics["loss"]
        return {f"valid/{name}": value for name, value in metrics.items()}

    def _warn_of_collapse(self, metrics: dict[str, float]) -> None:
        split, objective = "valid/" if "valid/loss" in metrics else "train/", self.config.objective
        found = {key.removeprefix(split): value for key, value in metrics.items()}
        if objective.has_latent and (symptom := collapse(found, objective.latents)):
            log.warning("The latent has collapsed, so replies will not vary with z: %s.", symptom)

    def _save(self) -> int:
        corpus, ranks, step = self.data.corpus, self.job.ranks, self.progress.step
        state = State(
            self.engine.model.spec, corpus.fingerprint, asdict(self.config), self.progress, self.engine.counters()
        )
        if self.tracker:
            self.tracker.metrics.sync()
        shards = self.engine.shards(copies=False)
        self.checkpoints.add(step, lambda folder: write_checkpoint(folder, state, shards, corpus.tokenizer, ranks))
        if not self._failures:
            ranks.first(lambda: self.checkpoints.prune(self.config.checkpoint.keep, self.progress.best_step))
        log.info("Saved step %d.", step)  # launchers/pretrain.sbatch looks for these words
        self._saved_at = time.monotonic()
        return step
