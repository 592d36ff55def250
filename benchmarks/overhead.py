"""Measures what the engine adds to a step, and how fast batches are built. docs/performance.md has the method."""

import time
from itertools import islice
from pathlib import Path

import numpy as np
from stepping import StepSetup

from megaplato.engine.job import Job
from megaplato.training.compose import compose_runs

# The overrides of each model size, and its number of rounds.
SIZES = {
    "small": (["model=small", "train.batch_tokens=8192"], 20),
    "the quick start's size": (["+experiment=quickstart", "data.builtin=null"], 200),
}


def compare_with_a_plain_loop(corpus: Path, job: Job) -> None:
    print()
    for name, (overrides, rounds) in SIZES.items():
        setup = StepSetup(compose_runs([*overrides, f"data.path={corpus}", "train.precision=fp32"]).whole, job)
        sides = setup.engine_steps(), setup.plain_steps()
        seconds = np.zeros((2, 2 + rounds))
        for round_ in range(2 + rounds):
            for side in (0, 1) if round_ % 2 else (1, 0):
                started = time.perf_counter()
                next(sides[side])
                seconds[side, round_] = time.perf_counter() - started
        engine, plain = seconds[:, 2:]  # the first two warm up
        print(
            f"At {name}, the engine's step takes {np.median(engine / plain):.3f} times a plain loop's: "
            f"{1000 * np.median(engine):.1f} ms against {1000 * np.median(plain):.1f}"
        )


def time_the_loader(corpus: Path, job: Job) -> None:
    overrides = ["model=plato2_93m", "train.batch_tokens=65536", "train.micro_tokens=16384", f"data.path={corpus}"]
    steps = StepSetup(compose_runs(overrides).whole, job).loader.steps(0, None)
    started = time.perf_counter()
    tokens = sum(step.tokens for step in islice(steps, 30))
    print(f"One thread builds batches of {tokens / (time.perf_counter() - started):,.0f} tokens a second")
