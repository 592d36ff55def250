"""The training loop."""

import logging
import math
import time
from contextlib import closing
from dataclasses import asdict, dataclass

import torch
import torch.distributed as dist

from megaplato.checkpoints.checkpoint import Progress, State, write_checkpoint
from megaplato.checkpoints.series import Series
from megaplato.config import Config
from megaplato.data.loader import Step, built_ahead
from megaplato.engine.engine import Engine, Update
from megaplato.engine.job import Job
from megaplato.errors import UserError
from megaplato.model.dropout import Dropout
from megaplato.training.data import RunData
from megaplato.training.hardware import peak_memory
from megaplato.training.memory import GB
from megaplato.training.schedules import learning_rate
from megaplato.training.signals import StopRequest
from megaplato.training.tracking import Tracker

log = logging.getLogger(__name__)

MAX_FAILURES = 5


class _Speed:
    """Over the steps since it was last read, leaving out validation and saving."""

    def __init__(self) -> None:
        self.tokens, self.seconds, self.waited = 0, 0.0, 0.0

    def add(self, tokens: int, seconds: float, waited: float) -> None:
        self.tokens, self.seconds, self.waited = self.tokens + tokens, self.seconds + seconds, self.waited + waited

    def metrics(self) -> dict[str, float]:
        return {"perf/tokens_per_s": self.tokens / self.seconds, "perf/data_wait": self.waited / self.seconds}


@dataclass
class Trainer:
    config: Config
    job: Job
    engine: Engine
    data: RunData
    checkpoints: Series
    progress: Progress
    stop: StopRequest
    tracker: Tracker | None  # rank 0's

    def run(self) -> bool:
        """Trains to the end, or until asked to stop. Either way the last step is saved. True at the end."""
        config, progress = self.config, self.progress
        speed, saved_step = _Speed(), progress.step
        with closing(built_ahead(self.data.train.steps(progress.position, self.data.end))) as steps:
            while not (self._is_done() or self._asked_to_stop()):
                started = time.perf_counter()
                step = next(steps, None)
                if step is None:  # the last epoch ended in samples that are skipped
                    progress.position = self.data.end or 0
                    continue
                waited = time.perf_counter() - started
                metrics = self._train(step)
                speed.add(step.tokens, time.perf_counter() - started, waited)

                if self._is_due(config.valid.every):
                    metrics |= self._validate()
                if self._is_due(config.log.every) or "valid/loss" in metrics or progress.step == 1:
                    metrics, speed = metrics | speed.metrics() | {"perf/peak_memory_gb": self._peak_memory()}, _Speed()
                else:
                    metrics = {}
                if self.tracker:
                    self.tracker.advance(progress.step, metrics)
                if self._is_due(config.checkpoint.every) or progress.best_step == progress.step:
                    saved_step = self._save()
        if progress.step > saved_step:
            self._save()
        return self._is_done()

    def _is_done(self) -> bool:
        if self.data.end is None:
            return self.progress.step >= self.data.steps
        return self.progress.position >= self.data.end

    def _is_due(self, every: int) -> bool:
        return self.progress.step % every == 0 or self._is_done()

    def _asked_to_stop(self) -> bool:
        """A signal may reach one rank only, or reach them in different steps."""
        asked = torch.tensor(int(bool(self.stop)), device=self.job.device)
        dist.all_reduce(asked)
        return bool(asked)

    def _peak_memory(self) -> float:
        """Of the fullest rank, since the job began."""
        peak = torch.tensor(peak_memory(self.job.device) / GB, device=self.job.device)
        dist.all_reduce(peak, dist.ReduceOp.MAX)
        return float(peak)

    def _train(self, step: Step) -> dict[str, float]:
        config, progress = self.config, self.progress
        progress.step += 1
        progress.position = step.position
        progress.tokens += step.tokens
        lr = learning_rate(config.train, progress.step, self.data.steps)
        update = self.engine.train(step, lr, Dropout(config.model.dropout, config.seed).at(progress.step))
        self._count_failure(update)
        return {
            "train/loss": update.loss,
            "train/grad_norm": update.grad_norm,
            "train/lr": lr,
            "train/loss_scale": update.loss_scale,
            "train/tokens": progress.tokens,
            "train/epoch": progress.position / self.data.train.epoch_size,
        }

    def _count_failure(self, update: Update) -> None:
        progress = self.progress
        # While fp16's loss scale can still fall, an overflow is part of finding it.
        if not update.skipped or update.loss_scale > 1:
            progress.failures = 0
            return
        progress.failures += 1
        log.warning("Step %d is skipped: its gradient is not finite.", progress.step)
        if progress.failures >= MAX_FAILURES:
            raise UserError(
                f"The gradient was not finite in {progress.failures} steps in a row, up to step {progress.step}, so "
                "the run has stopped. Lower train.lr, and run it again to go on from the newest checkpoint."
            )

    def _validate(self) -> dict[str, float]:
        total, targets = 0.0, 0
        with closing(built_ahead(self.data.valid.steps(0, self.data.valid_samples))) as steps:
            for step in steps:
                total += self.engine.evaluate(step) * step.targets
                targets += step.targets
        if not targets:
            return {}
        loss, progress = total / targets, self.progress
        if loss < (math.inf if progress.best_loss is None else progress.best_loss):
            progress.best_step, progress.best_loss = progress.step, loss
        return {"valid/loss": loss, "valid/perplexity": math.inf if loss > 700 else math.exp(loss)}

    def _save(self) -> int:
        corpus, ranks, step = self.data.corpus, self.job.ranks, self.progress.step
        state = State(
            self.engine.model.spec, corpus.fingerprint, asdict(self.config), self.progress, self.engine.counters()
        )
        if self.tracker:
            self.tracker.metrics.sync()
        shards = self.engine.shards(copies=False)
        self.checkpoints.add(step, lambda folder: write_checkpoint(folder, state, shards, corpus.tokenizer, ranks))
        ranks.first(lambda: self.checkpoints.prune(self.config.checkpoint.keep, self.progress.best_step))
        return step
