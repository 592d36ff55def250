"""Measures what a loss spike costs each of PLATO's objectives, with spikes.skip and without. See docs/health.md.

python benchmarks/spikes.py FOLDER

FOLDER gets the runs, and a picture of their curves. The same command resumes where it stopped.
"""

import multiprocessing
import os
import shutil
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure

from megaplato.cli import main
from megaplato.data.loader import Step
from megaplato.data.sample import Sample
from megaplato.data.sample_set import SampleSet
from megaplato.engine.engine import Engine, StepResult
from megaplato.ingest.preparing.prepare import prepare_chitchat
from megaplato.storage.metrics_file import MetricsFile
from megaplato.storage.run_folder import RunFolder
from megaplato.tracking.history import MetricHistory

SHARED_STEPS, STEPS = 450, 600  # An objective's runs resume from copies of one that has taken the first steps.
KEYS = ["+experiment=quickstart", "train.lr=1e-3", "train.schedule=noam", "checkpoint.every=100", "log.every=1"]
KEYS += ["valid.every=25", "valid.samples=1000", "valid.replies=0", "wandb.mode=disabled"]
OBJECTIVES = {
    "generation": [],
    "latent": ["objective.name=latent"],
    "coherence": ["objective.name=coherence"],
    "plato": ["objective.name=plato", "model.architecture=plato", "data.style=plato", "train.batch_tokens=2048"],
}
BURST = range(42_000, 44_000)  # data positions: about 25 steps, from about step 535


def poison_samples() -> None:
    """Patches the data so that each reply in the burst is random tokens, as if read in a wrong encoding."""
    samples = SampleSet.samples

    def garbled(sample: Sample, position: int, ids: int) -> Sample:
        tokens, words = [*sample.tokens], slice(sample.prefix + 1, -1)
        tokens[words] = np.random.default_rng(position).integers(ids, size=len(tokens[words])).tolist()
        return sample._replace(tokens=tokens)

    def poisoned(chosen: SampleSet) -> list[Sample]:
        ids, is_training = chosen.corpus.tokenizer.size, chosen.split == "train"
        pairs = zip(samples(chosen), chosen.positions.tolist(), strict=True)
        return [garbled(sample, at, ids) if is_training and at in BURST else sample for sample, at in pairs]

    SampleSet.samples = poisoned  # type: ignore[method-assign, assignment]


def corrupt_update() -> None:
    """Patches the step at the burst's start to add noise to each tensor, at twice its standard deviation."""
    train = Engine.train

    def corrupted(engine: Engine, step: Step, *rest: Any) -> StepResult:
        update = train(engine, step, *rest)
        if step.samples.positions[0] <= BURST.start < step.position:
            noise = torch.Generator().manual_seed(0)
            for (_, kind), shard in engine.shards(with_replicas=True).items():
                if kind == "weight" and len(shard.values) > 1:
                    shard.values.add_(2 * shard.values.std() * torch.randn(len(shard.values), generator=noise))
            engine.restore(engine.counters())
        return update

    Engine.train = corrupted  # type: ignore[method-assign, assignment]


FAULTS = {"poisoned samples": [poison_samples], "corrupted update": [corrupt_update]}
FAULTS["both"] = [poison_samples, corrupt_update]


def train(folder: Path, objective: str, fault: str, skips: bool, steps: int = STEPS) -> MetricHistory:
    """Trains one run with a fault planted, and returns its metrics. It needs a process of its own."""
    shared = folder / objective
    run = RunFolder(folder / f"{objective}-{fault.split()[0]}-{skips}".lower() if steps > SHARED_STEPS else shared)
    if shared.exists() and not run.path.exists():
        shutil.copytree(shared, run.path)
    for plant in FAULTS.get(fault, ()):
        plant()
    own = f"data.path={folder / 'corpus'}", f"run.dir={run}", f"spikes.skip={skips}", f"train.steps={steps}"
    sys.argv = ["megaplato", "train", *KEYS, *OBJECTIVES[objective], *own]
    try:
        main()
    except SystemExit as end:
        if end.code:
            raise
    return MetricHistory.read(MetricsFile(run.metrics))


def draw(runs: dict[tuple[str, str, bool], MetricHistory], picture: Path) -> None:
    figure = Figure(figsize=(12, 7.5), layout="constrained")
    charts = figure.subplots(len(FAULTS), len(OBJECTIVES), sharex=True)
    for chart, (fault, objective) in zip(np.ravel(charts), product(FAULTS, OBJECTIVES), strict=True):
        lines = {"clean": ("clean", True, "k:"), "spikes.skip=false": (fault, False, "C3")}
        for label, (own_fault, skips, style) in (lines | {"spikes.skip=true": (fault, True, "C0")}).items():
            losses = runs[objective, own_fault, skips].series["valid/loss"]
            steps = [step for step in losses if step >= SHARED_STEPS]
            chart.plot(steps, [losses[step] for step in steps], style, label=label)
        chart.set(title=f"{objective}: {fault}", xlabel="step", ylabel="validation loss")
    figure.axes[0].legend()
    figure.savefig(picture, dpi=80)


def compare(folder: Path) -> None:
    if not (folder / "corpus").exists():
        prepare_chitchat(folder / "corpus")
    os.environ.update(OMP_NUM_THREADS="1", DS_ACCELERATOR="cpu")
    cases = [(objective, "clean", True) for objective in OBJECTIVES] + [*product(OBJECTIVES, FAULTS, (False, True))]
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        list(pool.map(partial(train, folder, fault="clean", skips=True, steps=SHARED_STEPS), OBJECTIVES))
        futures = {case: pool.submit(train, folder, *case) for case in cases}
        runs = {case: future.result() for case, future in futures.items()}

    print(f"{'objective':12}{'fault':18}{'skips':7}{'final loss':>11}{'over clean':>12}{'skipped':>9}{'rollbacks':>11}")
    for (objective, fault, skips), history in runs.items():
        keys = "valid/loss", "train/skipped_steps", "train/rollbacks"
        loss, skipped, rollbacks = (history.series[key][STEPS] for key in keys)
        excess = loss / runs[objective, "clean", True].series["valid/loss"][STEPS] - 1
        print(f"{objective:12}{fault:18}{skips!s:7}{loss:11.3f}{excess:+12.1%}{skipped:9}{rollbacks:11}")
    draw(runs, folder / "spikes.png")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    compare(Path(sys.argv[1]))
