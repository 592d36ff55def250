"""A rehearsal counts what real ranks do, and PLATO-XL's counts stay within the bounds that its speed rests on."""

import os
import subprocess
import sys

import pytest

from jobs import HOLDING, Job, planned, rehearsal
from probes import counted_steps, report_collectives

pytestmark = pytest.mark.parallel


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (4, "parallel.shard=2"),
        (4, "parallel.shard=2 parallel.tp=2 train.recompute=true objective.name=latent"),
        (4, f"parallel.shard=2 parallel.pp=2 {HOLDING}"),
    ],
    ids=["copies", "tensor", "pipeline"],
)
def test_the_counts_equal_those_of_real_ranks(new_run, ranks, layout):
    settings = *layout.split(), "train.precision=fp32", "train.steps=3", "valid.every=9"
    run = new_run().train(*settings, ranks=ranks, patch=same_step_every_time)
    real, found = counted_steps(run)[-1], rehearsal(*run.arguments, *settings, gpus=ranks)
    collectives = {f"{row['group']} {row['kind']}": [row["count"], row["bytes"]] for row in found["collectives"]}
    assert collectives == real["collectives"] and len(collectives) >= 4
    assert (found["fetches"], found["micro_batches"]) == (real["fetches"], real["micro_batches"])


def same_step_every_time(monkeypatch, rank):
    """A rehearsal counts the run's first step, once DeepSpeed has learnt what to prefetch."""
    from megaplato.data.loader import Loader

    steps = Loader.steps
    monkeypatch.setattr(Loader, "steps", lambda loader, *span: iter([next(steps(loader, *span))] * 3))
    report_collectives(monkeypatch, rank)


def test_a_rehearsal_leaves_a_gpu_alone(new_run):
    command = sys.executable, "-m", "megaplato", "plan", *new_run().arguments, "--gpus=1", "--rehearse"
    subprocess.run(command, env=os.environ | {"DS_ACCELERATOR": "cuda"}, check=True, timeout=120)


# On 8 GPUs a step of the experiment is 64 micro-batches a rank, all alike. Two of them keep the test short.
@pytest.mark.parametrize(("gpus", "step"), [(8, ["train.batch_tokens=65536"]), (256, [])])
def test_plato_xl(gpus, step):
    plan = planned("+experiment=plato_xl", *step, "--gpus", gpus)
    layout, found = plan["configured"], plan["rehearsal"]
    assert layout == plan["recommended"]
    assert [layout[key] for key in ("tp", "pp", "shard", "recomputed")] == [1, 1, 8, 0]
    assert found["micro_batches"] == 2 and found["syncs"]["in_micro_batches"] == 0
    assert found["a_layer"]["fetches"] <= 2 and found["a_layer"]["pointwise"] <= 10
    assert 1000 < found["a_layer"]["python_calls"] <= 22_000 / 4
    assert 0 < found["copied_bytes_a_parameter"] <= 7
    assert (5 < found["between_nodes_gb"] <= 6e9 / 2**30) if gpus > 8 else found["between_nodes_gb"] == 0
    assert found["mfu"] >= 0.45
    # The planner's formulas follow the recording.
    assert layout["memory_gb"] - layout["runtime_gb"] == pytest.approx(found["peak_memory_gb"], rel=0.05)
    assert layout["step_seconds"] == pytest.approx(found["step_seconds"], rel=0.08)


def test_the_report_labels_what_is_counted_and_what_is_estimated(corpus_path):
    job = Job(["plan", "model=tiny", f"data.path={corpus_path}", "--gpus", 16, "parallel.shard=8", "--rehearse"])
    assert job.wait() == [0], job.output
    for words in "Counted in a step", "replicas      all_reduce", "Estimated from those", "samples from data.path":
        assert words in job.output


def test_the_overflow_check_of_fp16_is_rehearsed_as_it_is_planned():
    settings = "model=plato2_314m", "model.layers=4", "train.precision=fp16", "train.batch_tokens=512"
    plan = planned(*settings, "train.micro_tokens=512", "--gpus", 1)
    estimate = plan["configured"]["memory_gb"] - plan["configured"]["runtime_gb"]
    assert estimate == pytest.approx(plan["rehearsal"]["peak_memory_gb"], rel=0.05)
