"""Measures peak memory on CPUs, against the planner's estimate. It needs 16 GB of memory, and 17 GB of disk.

`plato` trains two layers of PLATO-XL's width in several layouts. `1B`, `3B` and `8B` fine-tune a random model of a
Llama's shape, with LoRA on a 4-bit base. With no arguments, it runs them all.
"""

import json
import os
import random
import socket
import string
import subprocess
import sys
import tempfile
from itertools import islice
from pathlib import Path

import torch
from random_models import CONFIGS, write_random_model

from megaplato.config import GB
from megaplato.data.mixture import Mixture
from megaplato.engine.hardware import choose_dtype
from megaplato.host import host_memory
from megaplato.ingest.chitchat import read_chitchat
from megaplato.ingest.preparing.prepare import prepare
from megaplato.model.spec import ModelSpec
from megaplato.planner.gpus import GPUS
from megaplato.planner.layouts import Planner
from megaplato.planner.measuring import measure_samples
from megaplato.planner.speed import Cluster
from megaplato.planner.workload import Workload
from megaplato.storage.locate import stored_spec
from megaplato.text.tokenizers.lossless import DEFAULT_SIZE
from megaplato.training.compose import compose_runs

# The number of ranks and the overrides of each parallel layout.
LAYOUTS = [
    (1, []),
    (2, ["parallel.tp=2"]),
    (2, ["parallel.pp=2"]),
    (2, []),
    (2, ["parallel.zero=1"]),
    (4, ["parallel.tp=2", "parallel.pp=2"]),
    (8, ["parallel.tp=2", "parallel.pp=2"]),
]
# The plan leaves out a background save's copy, which a run makes only if there is room for it.
RUN = [
    *("+experiment=plato_xl", "model.layers=2", "train.steps=2", "train.batch_tokens=1024", "train.micro_tokens=1024"),
    *("valid.samples=2", "valid.replies=0", "checkpoint.keep=1", "checkpoint.background=false"),
    *("train.precision=fp32", "train.recompute=true", "parallel.tp=1", "parallel.pp=1", "wandb.mode=disabled"),
]
# A step is one conversation, of 1,024 tokens: its two messages, and 20 of the template's.
PROMPT, REPLY = 24, 980
FINETUNE = [
    *("lora.rank=16", "lora.base=nf4", "train.steps=2", f"train.batch_tokens={REPLY + 1}", "train.micro_tokens=1024"),
    *("train.recompute=true", "valid.at_start=false", "valid.every=2", "valid.samples=1", "wandb.mode=disabled"),
    "data.replay=0",
]
MEGAPLATO = [sys.executable, "-m", "megaplato"]


def peak_of(command: list[str]) -> float:
    """Runs a command, which must succeed, and returns its peak resident memory in GB."""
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
    compare(str(layout), measured, memory.total / GB)


def compare(label: str, measured: float, planned: float) -> None:
    print(f"{label:48}{measured:6.2f} GB measured{planned:6.2f} planned ({planned / measured - 1:+.0%})", flush=True)


def write_chats(path: Path) -> None:
    draw = random.Random(0)
    with path.open("w") as file:
        for _ in range(20):
            texts = ("".join(draw.choices(string.ascii_lowercase, k=length)) for length in (PROMPT, REPLY))
            turns = [{"role": role, "content": text} for role, text in zip(("user", "assistant"), texts, strict=True)]
            print(json.dumps({"messages": turns}), file=file)


def measure_finetune(name: str, scratch: Path) -> None:
    """Measures the peak memory of a whole `finetune` command, from the import to the report."""
    model, chats, run = scratch / "model", scratch / "chats.jsonl", scratch / "run"
    write_random_model(CONFIGS[name], model)
    write_chats(chats)
    measured = peak_of(
        [*MEGAPLATO, "finetune", str(chats), f"--from={model}", f"--out={run}", "--no-redact", *FINETUNE]
    )

    paths = f"init.path={run}/start", f"data.path={run}/corpus", f"run.dir={run}"
    config, spec = compose_runs(["+experiment=finetune", *paths, *FINETUNE]).whole, stored_spec(run)
    assert spec
    measure_samples(config, Mixture.open(config.data.path))
    work = Workload(config, spec, choose_dtype("auto", torch.device("cpu")), "cpu")
    memory = Planner(work, Cluster(GPUS["H100"], 1), 1, host_memory()).configured().memory
    compare(f"{name}, nf4, {work.dtype}", measured, memory.total / GB)


def measure_plato() -> None:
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


def main() -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    llamas = {name.split()[-1]: name for name in CONFIGS}
    for part in sys.argv[1:] or ["plato", *llamas]:
        if part == "plato":
            measure_plato()
            continue
        with tempfile.TemporaryDirectory() as scratch:
            measure_finetune(llamas[part], Path(scratch))


if __name__ == "__main__":
    main()
