"""Runs the real `megaplato` command as a job of several ranks.

The ranks are forked from a server that has done the slow imports once. Every wait has a time-out.
"""

import gc
import json
import multiprocessing
import os
import signal
import socket
import sys
import tempfile
import time
from multiprocessing import forkserver
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch

from megaplato.objectives import objective_of
from megaplato.parallel.shards import Shard
from megaplato.storage.checkpoint import load_shards, read_state
from megaplato.storage.health import read_incidents
from megaplato.storage.series import CheckpointSeries

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        "megaplato.cli.app",
        "megaplato.training.compose",
        "megaplato.training.run",
        "megaplato.storage.tensors_v1",
        "deepspeed.runtime.zero.muon.muon_optimizer",
        "transformers.utils.chat_template_utils",
        "transformers.models.auto.tokenization_auto",
        "transformers.tokenization_utils_tokenizers",
        "megaplato.ingest.privacy.pii",
        "transformers.modeling_utils",
        "pandas",  # which DuckDB loads if it is there
        "pytest",
    ]
)

# With its default thresholds, ZeRO-3 would keep so small a model gathered, and the tests would prove little.
RELEASING = [
    f"parallel.deepspeed.zero_optimization.{setting}"
    for setting in (
        "stage3_param_persistence_threshold=0",
        "stage3_max_reuse_distance=0",
        "stage3_prefetch_bucket_size=1000",
        "stage3_max_live_parameters=2000",
        "reduce_bucket_size=5000",
    )
]
# This takes that limit back, so that a pipeline gathers its weights once a step, as it does by default.
HOLDING = "parallel.deepspeed.zero_optimization.stage3_max_live_parameters=1000000000"
SMALL_RUN = [
    "train.precision=fp32",
    *("model.layers=4", "model.hidden=32", "model.heads=4", "model.roles=4", "model.dropout=0", "model.init_std=0.1"),
    *("data.max_context=64", "data.max_response=24", "train.batch_tokens=700", "train.micro_tokens=200"),
    # The key bias has a true gradient of 0, and with a smaller epsilon Adam would blow its rounding noise up.
    *("train.steps=6", "train.lr=3e-3", "train.warmup=2", "train.adam_eps=1e-5"),
    *(
        "log.every=1",
        "valid.every=3",
        "valid.samples=20",
        "valid.replies=0",
        "checkpoint.every=3",
        "wandb.mode=disabled",
    ),
    *("parallel.timeout=60", *RELEASING),
]


def free_port():
    """A closed connection lingers on the port, so that for a minute the system gives it to no other test."""
    with socket.create_server(("127.0.0.1", 0)) as probe, socket.create_connection(probe.getsockname()):
        probe.accept()[0].close()
        return probe.getsockname()[1]


def _rank(rank, ranks, port, log, arguments, patch):
    from megaplato.cli import main

    gc.freeze()  # or each collection would walk, and so copy, all that the server imported
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks), OMP_NUM_THREADS="1")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    torch.set_num_threads(1)
    sys.argv = ["megaplato", *arguments]
    pytest.MonkeyPatch().setattr("megaplato.tracking.tracker.draw_curves", lambda *_: None)  # a second for each job
    if patch:
        patch(pytest.MonkeyPatch(), rank)
    main()


class Job:
    """`patch(monkeypatch, rank)` runs in each rank first, to plant a fault or a probe."""

    def __init__(self, arguments, ranks=1, patch=None):
        self._log = tempfile.NamedTemporaryFile("r")  # noqa: SIM115
        shared = ranks, free_port(), self._log.name, [*map(str, arguments)], patch
        self.processes = [_CONTEXT.Process(target=_rank, args=(rank, *shared), daemon=True) for rank in range(ranks)]
        with mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES=""):  # these are CPU ranks, on any machine
            forkserver.ensure_running()
        for process in self.processes:
            process.start()

    @property
    def output(self):
        return Path(self._log.name).read_text()

    def wait(self, seconds=150):
        """The ranks' exit codes."""
        deadline = time.monotonic() + seconds
        for process in self.processes:
            process.join(max(0, deadline - time.monotonic()))
        codes = [process.exitcode for process in self.processes]
        self.kill()
        assert None not in codes, f"the job hung:\n{self.output}"
        return codes

    def is_running(self):
        return any(process.is_alive() for process in self.processes)

    def freeze_when(self, condition):
        """Stops the ranks at a moment when `condition` holds, however briefly it does."""

        def caught():
            if not condition():
                return False
            self._signal(signal.SIGSTOP)
            ranks = [psutil.Process(process.pid) for process in self.processes]
            wait_until(lambda: all(rank.status() == psutil.STATUS_STOPPED for rank in ranks))
            if not (holds := condition()):
                self._signal(signal.SIGCONT)
            return holds

        wait_until(caught)

    def _signal(self, number):
        for process in self.processes:
            os.kill(process.pid, number)

    def kill(self):
        for process in self.processes:
            process.kill()
        for process in self.processes:
            process.join()


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def finished(job, code=0):
    assert set(job.wait()) == {code} and "Traceback" not in job.output, job.output
    return job.output


def planned(*arguments, patch=None):
    """What `plan --rehearse --json` prints, which needs a process of its own."""
    job = Job(["plan", *arguments, "--rehearse", "--json"], patch=patch)
    assert job.wait() == [0], job.output
    return json.loads(job.output[job.output.index("{\n") :])


def rehearsal(*arguments, gpus=8, patch=None):
    return planned(*arguments, "--gpus", gpus, patch=patch)["rehearsal"]


def wait_until(condition, seconds=120, pause=0.002):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(pause)


class Run:
    """A run folder, and the jobs that train in it."""

    def __init__(self, corpus, folder):
        self.folder = folder
        self.arguments = [*SMALL_RUN, f"data.path={corpus}", f"run.dir={folder}"]
        self.checkpoints = CheckpointSeries(folder / "checkpoints")

    def start(self, *overrides, ranks=1, patch=None):
        return Job(["train", *self.arguments, *overrides], ranks, patch)

    def train(self, *overrides, ranks=1, patch=None):
        job = self.start(*overrides, ranks=ranks, patch=patch)
        assert job.wait() == [0] * ranks, job.output
        self.output = job.output
        return self

    def refusal(self, *overrides, ranks=1, patch=None):
        job = self.start(*overrides, ranks=ranks, patch=patch)
        assert job.wait() == [1] * ranks and "Traceback" not in job.output, job.output
        return job.output

    def metrics(self):
        """Without the timings."""
        return [{key: value for key, value in line.items() if not key.startswith("perf/")} for line in self.timings()]

    def timings(self):
        return [*map(json.loads, (self.folder / "metrics.jsonl").read_text().splitlines())]

    def incidents(self):
        return read_incidents(self.folder / "incidents.jsonl")

    def logged_steps(self):
        path = self.folder / "metrics.jsonl"
        return path.read_text().count("\n") if path.exists() else 0

    def tensors(self, kinds=("weight",), step=None):
        folder = self.checkpoints.path(step or self.checkpoints.steps()[-1])
        shapes = objective_of(read_state(folder).spec).parameter_shapes()
        tensors = {(name, kind): torch.empty(shape) for name, shape in shapes.items() for kind in kinds}
        load_shards(folder, {key: Shard.of_whole(tensor) for key, tensor in tensors.items()})
        return tensors


def differences(run, expected):
    """The largest relative difference in the losses, the gradient norms and the final weights."""
    assert [line.keys() for line in run.metrics()] == [line.keys() for line in expected.metrics()]
    pairs = [*zip(run.metrics(), expected.metrics(), strict=True)]
    found = {
        key: max(abs(ours[key] / theirs[key] - 1) for ours, theirs in pairs if key in ours)
        for key in ("train/loss", "valid/loss", "train/grad_norm")
    }
    ours, theirs = run.tensors(), expected.tensors()
    layers = {}
    for key in theirs:
        # A bias is judged with its layer's weight: alone, one that starts at 0 has no size to be relative to.
        layers.setdefault(key[0].removesuffix(".bias").removesuffix(".weight"), []).append(key)
    found["weights"] = max(
        float(max((ours[key] - theirs[key]).abs().max() for key in keys) / max(theirs[key].abs().max() for key in keys))
        for keys in layers.values()
    )
    return found


def assert_close(run, expected, tolerance=1e-5):
    found = differences(run, expected)
    print(found)
    assert all(difference < tolerance for difference in found.values()), found


def assert_follows(run, expected, precision):
    """A run in half precision, against one in float32."""
    tolerance, found = {"bf16": 3e-2, "fp16": 3e-3}[precision], differences(run, expected)
    print(found)
    assert 0 < found["train/loss"] < tolerance / 30 and found["train/grad_norm"] < tolerance, found


def assert_identical(run, expected):
    assert run.metrics() == expected.metrics()
    kinds = "weight", "exp_avg", "exp_avg_sq"
    torch.testing.assert_close(run.tensors(kinds), expected.tensors(kinds), rtol=0, atol=0)
