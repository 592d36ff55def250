"""Measured peak memory on CPUs beside the planner's figure, for two layers of PLATO-XL's width. It needs 16 GB."""

import json
import os
import socket
import subprocess
import sys
import tempfile
from itertools import islice
from pathlib import Path

import torch

from megaplato.config import GB
from megaplato.ingest.chitchat import read_chitchat
from megaplato.ingest.preparing.prepare import prepare
from megaplato.model.spec import ModelSpec
from megaplato.parallel.grid import ParallelLayout
from megaplato.planner.memory import estimate_memory
from megaplato.text.tokenizers.lossless import DEFAULT_SIZE
from megaplato.training.compose import compose_runs

LAYOUTS = [
    ParallelLayout(),
    ParallelLayout(tp=2),
    ParallelLayout(pp=2),
    ParallelLayout(dp=2),
    ParallelLayout(dp=2, zero=1),
    ParallelLayout(tp=2, pp=2),
    ParallelLayout(2, 2, 2),
]
# A step is logged before it is saved, so the second step's peak covers building, training, validating and saving.
RUN = [
    *("+experiment=plato_xl", "model.layers=2", "train.steps=2", "train.batch_tokens=1024", "train.micro_tokens=1024"),
    *("valid.every=1", "valid.samples=2", "valid.replies=0", "checkpoint.every=1", "checkpoint.keep=1"),
    "wandb.mode=disabled",
]
MEGAPLATO = [sys.executable, "-m", "megaplato"]


def peak_of(command: list[str]) -> float:
    """The peak resident memory of a command, in GB. It must succeed."""
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            log.seek(0)
            sys.exit(log.read())
    return usage.ru_maxrss * 1024 / GB


def measure(layout: ParallelLayout, corpus: Path, run: Path) -> None:
    overrides = [*RUN, f"data.path={corpus}", f"run.dir={run}"]
    overrides += [f"parallel.{key}={getattr(layout, key)}" for key in ("tp", "pp", "zero")]
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = [str(Path(sys.executable).with_name("deepspeed")), f"--num_gpus={layout.tp * layout.pp * layout.dp}"]
    peak_of([*launcher, f"--master_port={port}", "--module", "megaplato", "train", *overrides])
    measured = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])["perf/peak_memory_gb"]
    config = compose_runs(overrides).whole
    spec = ModelSpec.of(config.model, config.data.sample_layout, DEFAULT_SIZE, config.objective)
    planned = estimate_memory(config, spec, layout, "cpu", torch.float32).total / GB
    print(f"{layout!s:28}{measured:6.2f} GB measured{planned:6.2f} planned ({planned / measured - 1:+.0%})", flush=True)


def main() -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as scratch:
        corpus = Path(scratch, "corpus")
        prepare({"train": islice(read_chitchat(), 30_000)}, corpus, None)
        for layout in LAYOUTS:
            with tempfile.TemporaryDirectory() as run:
                measure(layout, corpus, Path(run))
                if layout == LAYOUTS[-1]:
                    peak = peak_of([*MEGAPLATO, "export", run, "--out", f"{run}/exported"])
                    size = sum(path.stat().st_size for path in Path(run, "exported").iterdir()) / GB
                    print(f"Exporting the last, {size:.2f} GB of weights: {peak:.2f} GB")


if __name__ == "__main__":
    main()
