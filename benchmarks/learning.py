"""Measures validation perplexity against training time, for three ways to train. docs/threads.md has the method.

python benchmarks/learning.py CORPUS FOLDER [plato | threads | threads-first]...

It takes over an hour. FOLDER keeps the runs, so the same command resumes where it stopped. Only its first minutes,
which time the steps, need an idle machine.
"""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from filelock import FileLock
from stepping import StepSetup

from megaplato.cli.failures import reporting_failures
from megaplato.engine.job import joined_job
from megaplato.host import frozen_gc
from megaplato.training.compose import compose_runs

LAYOUTS = {"plato": ["model.roles=2"], "threads": ["model.roles=2", "data.style=thread", "data.max_context=384"]}
BATCHES = 512, 1024, 2048
MINUTES = 1, 2, 4, 8  # training times on one core. The settings are tuned on the first
ROUNDS = 8


class Hyperparameters(NamedTuple):
    batch: int
    lr: float

    def neighbours(self) -> list["Hyperparameters"]:
        by_lr = [self._replace(lr=self.lr * factor) for factor in (0.5, 2)]
        return by_lr + [self._replace(batch=size) for size in (self.batch // 2, self.batch * 2) if size in BATCHES]


def time_steps(corpus: str, layouts: list[str]) -> dict[str, float]:
    """Returns the seconds of an average step on one core, for each layout and batch size, with steps interleaved."""
    with joined_job(600) as job, frozen_gc():
        torch.set_num_threads(1)
        sides, epochs = {}, {}
        for layout in layouts:
            for batch in BATCHES:
                config = compose_runs([f"data.path={corpus}", f"train.batch_tokens={batch}", *LAYOUTS[layout]]).whole
                setup, name = StepSetup(config, job), f"{layout} {batch}"
                sides[name], epochs[name] = setup.engine_steps(), setup.loader.epoch()
                next(sides[name])  # warms the allocator
        seconds, tokens = dict.fromkeys(sides, 0.0), dict.fromkeys(sides, 0)
        for _ in range(ROUNDS):
            for name, steps in sides.items():
                started = time.perf_counter()
                tokens[name] += next(steps)[0]
                seconds[name] += time.perf_counter() - started
    return {name: seconds[name] / tokens[name] * epoch.tokens / epoch.steps for name, epoch in epochs.items()}


def tune(perplexity_of: Callable[[Hyperparameters], float], best: Hyperparameters) -> Hyperparameters:
    """Halves or doubles the learning rate or the batch size, for as long as that lowers the perplexity."""
    while better := next((each for each in best.neighbours() if perplexity_of(each) < perplexity_of(best)), None):
        best = better
    return best


@dataclass
class LearningCurves:
    corpus: str
    folder: Path
    step_seconds: dict[str, float]

    def train(self, layout: str, minutes: int, settings: Hyperparameters, start: Path | None = None) -> Path:
        run = self.folder / f"{'threads-then-' if start else ''}{layout}-{minutes}-{settings.batch}-{settings.lr:g}"
        steps = round(60 * minutes / self.step_seconds[f"{layout} {settings.batch}"])
        keys = [
            *(f"data.path={self.corpus}", f"run.dir={run}", *LAYOUTS[layout], f"init.path={start or 'null'}"),
            *(f"train.steps={steps}", f"train.warmup={steps // 10}", "train.schedule=linear"),
            *(f"train.batch_tokens={settings.batch}", f"train.lr={settings.lr}", "checkpoint.keep=1"),
            *(f"valid.every={steps}", "valid.samples=null", "valid.replies=0", "wandb.mode=disabled"),
        ]
        with FileLock(f"{run}.lock"):  # so that several of these commands can share the work
            if not (run / "model").exists():
                command = [sys.executable, "-m", "megaplato", "train", *keys]
                subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, check=True)
        return run

    def tuned(self, layout: str) -> Hyperparameters:
        return tune(lambda settings: perplexity(self.train(layout, MINUTES[0], settings)), Hyperparameters(1024, 5e-4))

    def alone(self, layout: str, minutes: int) -> Path:
        return self.train(layout, minutes, self.tuned(layout))

    def threads_first(self, minutes: int) -> Path:
        """Trains on threads for half of the time, and then in PLATO's layout for the other half."""
        shortest = self.alone("threads", MINUTES[0])
        best = tune(
            lambda settings: perplexity(self.train("plato", MINUTES[0], settings, shortest)), self.tuned("plato")
        )
        return self.train("plato", minutes // 2, best, self.alone("threads", minutes // 2))


def perplexity(run: Path) -> float:
    return json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])["valid/perplexity"]


def main(corpus: str, folder: str, *ways: str) -> None:
    timings = Path(folder, "step_seconds.json")
    if not timings.exists():
        timings.parent.mkdir(parents=True, exist_ok=True)
        timings.write_text(json.dumps(time_steps(corpus, list(LAYOUTS))))
    experiment = LearningCurves(corpus, Path(folder), json.loads(timings.read_text()))
    for way in ways or [*LAYOUTS, "threads-first"]:
        for minutes in MINUTES if way in LAYOUTS else MINUTES[1:]:
            run = experiment.alone(way, minutes) if way in LAYOUTS else experiment.threads_first(minutes)
            print(f"{way:14}{minutes:3} minutes   perplexity {perplexity(run):6.1f}   {run.name}", flush=True)


if __name__ == "__main__":
    with reporting_failures():
        main(*sys.argv[1:])
