"""Times megaplato's training steps against transformers' GPT-2 of the same shape. See docs/performance.md.

python benchmarks/training.py [CORPUS | FILE]
"""

import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import count, islice
from pathlib import Path

import gpt2
import numpy as np
import torch
from epoch import compare_epochs
from replying import compare_replying
from stepping import Steps, StepSetup

from megaplato.cli.failures import reporting_failures
from megaplato.config import Config, ObjectiveConfig
from megaplato.data.corpus import CORPUS, Corpus
from megaplato.data.loader import Loader, ReplicaShare
from megaplato.data.mixture import Mixture
from megaplato.data.sample import Sample
from megaplato.engine.hardware import choose_dtype
from megaplato.engine.job import Job, joined_job
from megaplato.host import frozen_gc
from megaplato.ingest.files import DialogueFiles
from megaplato.ingest.preparing.prepare import prepare, prepare_chitchat
from megaplato.model.spec import ModelSpec
from megaplato.objectives import objective_of
from megaplato.tracking.speed import matmul_flops
from megaplato.training.compose import compose_runs
from megaplato_kernels.linear import linear

ROUNDS = 5
OURS, LATENT = "megaplato", "megaplato, stage 2.1"
GROUPED = {f"GPT-2, length-grouped batches of {batch_size}": batch_size for batch_size in (16, 32, 64, 128)}
SQUARE = torch.randn(2048, 2048).to(choose_dtype("auto", torch.device("cpu")))
POOL = 50  # batches that are sorted together, as in transformers' LengthGroupedSampler


def gpt2_batches(config: Config, corpus: Corpus, batch_size: int) -> Iterator[list[Sample]]:
    """Yields length-grouped batches of the samples that megaplato reads. The first is the largest possible."""
    layout, random = config.data.sample_layout, np.random.default_rng(0)
    objective = objective_of(ModelSpec.of(config.model, layout, corpus.tokenizer.size, config.objective))
    loader = Loader(Mixture([[corpus]]), "train", layout, config.seed, objective, 0, 0, ReplicaShare())
    for start in count(0, POOL * batch_size):
        replies, lengths = loader.at(np.arange(start, start + POOL * batch_size))
        order = np.argsort(-lengths)[: np.count_nonzero(lengths)]
        batches = [order[:batch_size]] if start == 0 else []
        batches += [order[at : at + batch_size] for at in random.permutation(range(0, len(order), batch_size))]
        for batch in batches:
            yield [sample for reply in replies[batch] if (sample := corpus.sample(reply, layout))]


def gpt2_steps(config: Config, batch_size: int) -> Steps:
    corpus = Corpus(Path(config.data.path))
    batches = gpt2_batches(config, corpus, batch_size)
    return gpt2.steps(
        config, corpus, ([gpt2.TokenSequence(each.tokens, each.prefix + 1) for each in batch] for batch in batches)
    )


def compare(config: Config, job: Job) -> None:
    sides = {OURS: StepSetup(config, job).engine_steps()}
    sides[LATENT] = StepSetup(replace(config, objective=ObjectiveConfig("latent")), job).engine_steps()
    sides |= {name: gpt2_steps(config, batch_size) for name, batch_size in GROUPED.items()}
    for steps in sides.values():
        next(steps)  # warms the allocator
    tokens, flops, seconds = np.zeros((3, len(sides), ROUNDS))
    matmuls = []
    for round_ in range(ROUNDS):
        matmuls.append(matmul_flops(SQUARE, linear))
        for side, steps in enumerate(sides.values()):
            started = time.perf_counter()
            tokens[side, round_], flops[side, round_] = next(steps)
            seconds[side, round_] = time.perf_counter() - started

    speeds = dict(zip(sides, tokens.sum(1) / seconds.sum(1), strict=True))
    print(f"{'real tokens a second':>60}   slowest and fastest round")
    for (name, speed), rounds in zip(speeds.items(), tokens / seconds, strict=True):
        print(f"{name:40}{speed:20,.0f}   {rounds.min():,.0f} to {rounds.max():,.0f}")
    print(f"{speeds[OURS] / max(speeds[name] for name in GROUPED):.2f} times the best length-grouped GPT-2")
    print(f"A stage 2.1 step costs {speeds[OURS] / speeds[LATENT]:.2f} stage 1 steps on the same samples")
    reached, rate = flops[0].sum() / seconds[0].sum(), np.median(matmuls)
    print(f"A step reaches {reached / 1e9:.0f} GFLOP/s: {reached / rate:.0%} of a matmul's {rate / 1e9:.0f}")


def time_the_loader(corpus: Path, job: Job) -> None:
    overrides = ["model=plato2_93m", "train.batch_tokens=65536", "train.micro_tokens=16384", f"data.path={corpus}"]
    steps = StepSetup(compose_runs(overrides).whole, job).loader.steps(0, None)
    started = time.perf_counter()
    tokens = sum(step.tokens for step in islice(steps, 30))
    print(f"One thread builds batches of {tokens / (time.perf_counter() - started):,.0f} tokens a second")


def main(data: str | None = None) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        corpus = Path(scratch, "corpus")
        if data is None:
            prepare_chitchat(corpus)
        elif CORPUS.holds(Path(data)):
            corpus = Path(data)
        else:
            prepare({"train": DialogueFiles([Path(data)])}, corpus, None)
        config = compose_runs(
            ["model=small", "model.dropout=0.1", "train.batch_tokens=8192", f"data.path={corpus}"]
        ).whole
        with joined_job(config.parallel.timeout) as job, frozen_gc():
            torch.set_num_threads(2)
            compare_epochs(corpus, job)
            time_the_loader(corpus, job)
            compare(config, job)
    compare_replying()


if __name__ == "__main__":
    with reporting_failures():
        main(*sys.argv[1:])
