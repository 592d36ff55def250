"""Reports a run's progress to metrics.jsonl, W&B and a progress bar. In a log file, periodic lines replace the bar."""

import logging
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Self

from rich import progress

from megaplato.config import Config
from megaplato.storage.metrics_file import MetricsFile
from megaplato.storage.run_folder import RunFolder
from megaplato.terminal import console
from megaplato.tracking.curves import draw_curves
from megaplato.tracking.incidents import IncidentLog
from megaplato.tracking.wandb_log import WandbLog

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 10
_SECONDS_BETWEEN_PICTURES = 900
_SHOWN_CHARACTERS = 80


class Tracker:
    def __init__(self, config: Config, run_id: str, step: int, steps: int, began: float) -> None:
        """Starts tracking on rank 0, for a job that starts after `step` in a run of about `steps` steps.

        `began` is when the job began to set the run up, by `time.monotonic`.
        """
        self._folder = RunFolder(Path(config.run.dir))
        self._metrics = MetricsFile(self._folder.metrics)
        self.rewind(step)
        self._wandb = WandbLog(config, run_id)
        self.incidents = IncidentLog(self._folder, self._wandb, began)
        self._steps = steps
        self._last_line = self._last_picture = time.monotonic()
        self._status = ""
        columns = progress.BarColumn(None), progress.TextColumn("{task.description}", markup=False)
        self._bar = progress.Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
        self._task = self._bar.add_task("", total=steps, completed=step)

    def rewind(self, step: int) -> None:
        """Discards the metrics logged after `step`, from which the run continues."""
        self._metrics.rewind(step)
        self._first_step, self._started = step, time.monotonic()

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        self._draw()
        self.close(failed=kind is not None)

    def close(self, *, failed: bool) -> None:
        if console.is_terminal:
            self._bar.stop()
        with suppress(OSError):  # which must not hide the error that ended the run
            self.incidents.write()
        self._wandb.close(failed)

    def _draw(self) -> None:
        try:
            draw_curves(self._metrics, self._folder.curves)
        except Exception as error:  # a failed plot must not end the run
            log.warning("The curves could not be drawn: %s", error)
        self._last_picture = time.monotonic()

    def advance(self, step: int, metrics: Mapping[str, float], replies: Sequence[tuple[str, str]]) -> None:
        """Reports a step. `metrics` is empty unless the step is logged, and `replies` are (prompt, reply) pairs."""
        now = time.monotonic()
        steps = max(self._steps, step)  # a run that is counted in epochs has only an estimate
        seconds_left = (now - self._started) / (step - self._first_step) * (steps - step)
        left = timedelta(seconds=round(min(seconds_left, timedelta.max.days * 86_400)))
        if metrics:
            self._status = f"loss {metrics['train/loss']:.3f}, {metrics['perf/tokens_per_s']:,.0f} tokens/s, "
        line = f"step {step}/{steps}: {self._status}{left} left"
        self._bar.update(self._task, completed=step, description=line)
        if metrics and not console.is_terminal and now - self._last_line > _SECONDS_BETWEEN_LINES:
            log.info("%s", line)
            self._last_line = now
        if metrics:
            self.add(step, metrics, replies)
        if now - self._last_picture > _SECONDS_BETWEEN_PICTURES:
            self._draw()

    def add(self, step: int, metrics: Mapping[str, float], replies: Sequence[tuple[str, str]]) -> None:
        self._metrics.add({"step": step, **metrics})
        self._wandb.add({"step": step, **metrics}, replies)
        valid = [(key.removeprefix("valid/"), value) for key, value in metrics.items() if key.startswith("valid/")]
        if valid:
            log.info("step %d, validation: %s", step, ", ".join(f"{k.replace('_', ' ')} {v:.4g}" for k, v in valid))
        for prompt, reply in replies:
            log.info("  %r -> %r", prompt[-_SHOWN_CHARACTERS:], reply)
