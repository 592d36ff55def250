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
from megaplato.host import host_memory
from megaplato.ingest.chitchat import read_chitchat
from megaplato.ingest.preparing.prepare import prepare
from megaplato.model.spec import ModelSpec
from megaplato.planner.gpus import GPUS
from megaplato.planner.layouts import Planner
from megaplato.planner.speed import Cluster
from megaplato.planner.workload import Workload
from megaplato.text.tokenizers.lossless import DEFAULT_SIZE
from megaplato.training.compose import compose_runs

# The ranks and the overrides of each.
LAYOUTS = [
    (1, []),
    (2, ["parallel.tp=2"]),
    (2, ["parallel.pp=2"]),
    (2, []),
    (2, ["parallel.zero=1"]),
    (4, ["parallel.tp=2", "parallel.pp=2"]),
    (8, ["parallel.tp=2", "parallel.pp=2"]),
]
# A step is logged before it is saved, so the peak covers building, training and validating, and not a save's copy.
RUN = [
    *("+experiment=plato_xl", "model.layers=2", "train.steps=2", "train.batch_tokens=1024", "train.micro_tokens=1024"),
    *("valid.samples=2", "valid.replies=0", "checkpoint.keep=1"),
    *("train.recompute=true", "parallel.tp=1", "parallel.pp=1", "wandb.mode=disabled"),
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


def measure(ranks: int, layout_overrides: list[str], corpus: Path, run: Path) -> None:
    overrides = [*RUN, *layout_overrides, f"data.path={corpus}", f"run.dir={run}"]
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = [str(Path(sys.executable).with_name("deepspeed")), f"--num_gpus={ranks}"]
    peak_of([*launcher, f"--master_port={port}", "--module", "megaplato", "train", *overrides])
    measured = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])["perf/peak_memory_gb"]
    config = compose_runs(overrides).whole
    spec = ModelSpec.of(config.model, config.data.sample_layout, DEFAULT_SIZE, config.objective)
    work = Workload(config, spec, torch.float32, "cpu")
    layout, memory, *_ = Planner(work, Cluster(GPUS["H100"], ranks), ranks, host_memory() / ranks).configured()
    planned = memory.total / GB
    print(f"{layout!s:48}{measured:6.2f} GB measured{planned:6.2f} planned ({planned / measured - 1:+.0%})", flush=True)


def main() -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as scratch:
        corpus = Path(scratch, "corpus")
        prepare({"train": islice(read_chitchat(), 30_000)}, corpus, None)
        for layout in LAYOUTS:
            with tempfile.TemporaryDirectory() as run:
                measure(*layout, corpus, Path(run))
                if layout == LAYOUTS[-1]:
                    peak = peak_of([*MEGAPLATO, "export", run, "--out", f"{run}/exported"])
                    size = sum(path.stat().st_size for path in Path(run, "exported").iterdir()) / GB
                    print(f"Exporting the last, {size:.2f} GB of weights: {peak:.2f} GB")


if __name__ == "__main__":
    main()
