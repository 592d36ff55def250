import json
import re
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fixtures import compose_config
from jobs import Job
from megaplato.config import GB, SampleLayout
from megaplato.engine.rehearsal.recorder import Recorder
from megaplato.errors import UserError
from megaplato.model.spec import ModelSpec
from megaplato.parallel.layers import Placement
from megaplato.parallel.shards import Shard
from megaplato.planner import layouts
from megaplato.planner.gpus import GPUS
from megaplato.planner.layouts import Planner
from megaplato.planner.memory import estimate_memory
from megaplato.planner.speed import Cluster
from megaplato.planner.workload import Workload
from megaplato.training.allocator import mmap_threshold
from megaplato_kernels.attention import attention
from megaplato_kernels.attention.packing import Packing


@pytest.fixture
def plan(command):
    def plan(*overrides, gpus=1, memory=80, vocab_size=8001):
        code, output, _ = command(
            "plan", *overrides, "--gpus", gpus, "--gpu-memory", memory, "--vocab-size", vocab_size, "--json"
        )
        assert code == 0
        return json.loads(output)

    return plan


@pytest.mark.parametrize(
    ("size", "counts"),
    [
        ("plato2_93m", [91_999_041, 93_205_142, 92_591_171]),
        ("plato2_314m", [311_828_289, 313_958_038, 312_879_939]),
        ("plato2_1_6b", [1_632_591_681, 1_641_037_462, 1_636_792_131]),
    ],
)
def test_plato2_has_knovers_parameter_counts(plan, size, counts):
    stages = "stage1", "stage2_generation", "stage2_evaluation"
    assert [plan(f"+experiment=plato2_{stage}", f"model={size}")["parameters"] for stage in stages] == counts


def test_plato_and_chinese_plato2_have_theirs(plan):
    assert plan("+experiment=plato", vocab_size=30522)["parameters"] == 132_377_089
    assert plan("+experiment=plato", "objective.name=generation", vocab_size=30522)["parameters"] == 108_903_936
    assert plan("+experiment=plato2_stage2_generation", vocab_size=30001)["parameters"] == 336_530_038


@pytest.mark.parametrize(("gpus", "memory"), [(256, 32), (8, 80)])
def test_plato_xl_fits(plan, gpus, memory):
    found = plan("+experiment=plato_xl", gpus=gpus, memory=memory)
    best = found["recommended"]
    assert found["parameters"] == 10_912_541_505
    assert (
        best["tp"] * best["pp"] * best["dp"] == gpus
        and 18 * found["parameters"] / gpus / GB < best["memory_gb"] <= memory
    )


def test_the_recommended_layout_is_the_fastest_that_leaves_headroom(plan):
    found = plan("+experiment=plato_xl", gpus=64, memory=40)
    fitting = [row for row in found["layouts"] if row["fits"]]
    assert found["recommended"] == min(fitting, key=lambda row: row["step_seconds"])
    assert all(row["fits"] == (row["memory_gb"] <= 36) for row in found["layouts"])
    assert 0 < len(fitting) < len(found["layouts"]) and all(0 < row["mfu"] < 0.63 for row in fitting)


def test_when_nothing_fits_it_says_how_many_gpus_would_do(command, plan):
    output = command("plan", "+experiment=plato_xl", "train.micro_tokens=4096", "--gpus", 2)[1]
    assert "No layout fits" in output and "would fit on 3 of these GPUs" in output
    assert "micro_tokens=" not in output, "the state alone is too large"
    assert plan("+experiment=plato_xl", gpus=3)["recommended"]
    assert (
        "set train.recompute=null"
        in command("plan", "model=plato_xl", "train.micro_tokens=65536", "train.batch_tokens=524288", "--gpus", 4)[1]
    )


def test_an_epoch_is_counted_in_the_corpus(command, plan, corpus_path, corpus):
    found = plan("model=tiny", f"data.path={corpus_path}", gpus=2)
    lengths = corpus.lengths(corpus.replies["train"], SampleLayout())
    epoch, best = found["epoch"], found["recommended"]
    assert (epoch["samples"], epoch["tokens"]) == (len(lengths), lengths.sum())
    assert epoch["steps"] == pytest.approx(lengths.sum() / 8192, abs=2)
    assert best["epoch_gpu_hours"] == pytest.approx(2 * epoch["steps"] * best["step_seconds"] / 3600, abs=1e-4)
    output = command("plan", "model=tiny", f"data.path={corpus_path}", "--gpus", 2)[1]
    assert f"An epoch of {len(lengths):,} samples" in output and "GPU-hours" in output and "estimate" in output


def test_the_best_few_are_shown_and_the_rest_on_request(command, plan):
    few, every = (command("plan", "+experiment=plato_xl", "--gpus", 8, *more)[1] for more in ([], ["--all"]))
    assert len(every.splitlines()) - len(few.splitlines()) == len(plan("+experiment=plato_xl", gpus=8)["layouts"]) - 6


def test_the_card_is_named(command):
    def best(*options):
        return json.loads(command("plan", "+experiment=plato_xl", "--gpus", 8, "--json", *options)[1])["recommended"]

    assert (
        best() == best("--gpu", "h100") and best("--gpu", "A100-SXM4-80GB")["step_seconds"] > 2 * best()["step_seconds"]
    )
    code, _, errors = command("plan", "--gpus", 8, "--gpu", "K80")
    assert code == 1 and "H100, H200" in errors


def test_the_advice_on_a_steps_size_silences_its_own_warning(plan, corpus_path):
    for settings, gpus, words in (
        (["+experiment=plato2_stage1"], 8, "only 1,024 tokens"),
        (["model=tiny", f"data.path={corpus_path}", "train.batch_tokens=100000000"], 1, "more than the whole corpus"),
    ):
        (warning,) = plan(*settings, gpus=gpus)["warnings"]
        advice = re.findall(r"train\.batch_tokens=\d+", warning)[-1]
        assert words in warning and not plan(*settings, advice, gpus=gpus)["warnings"]


def test_the_recommended_overrides_can_be_used(command):
    settings = "plan", "+experiment=plato_xl", "--gpus", 8, "parallel.chunks=2"
    advice = re.search("Recommended: (.*)", command(*settings)[1])[1]
    code, output, _ = command(*settings, *advice.split())
    assert code == 0 and "Without those overrides" not in output


def test_shards_that_straddle_two_nodes_are_not_taken_for_inside_one(plan):
    rows = plan("+experiment=plato_xl", gpus=24)["layouts"]
    seconds = {row["shard"]: row["step_seconds"] for row in rows if (row["tp"], row["pp"], row["zero"]) == (1, 1, 3)}
    assert seconds[6] > 1.1 * seconds[8]
    assert {row["tp"] for row in plan("+experiment=plato_xl", gpus=12)["layouts"]} == {1, 2, 4}


def test_float32_and_odd_heads_are_not_promised_the_fast_kernels(plan):
    half, full = (plan("model=plato2_1_6b", f"train.precision={name}")["recommended"] for name in ("bf16", "fp32"))
    assert full["step_seconds"] > 5 * half["step_seconds"]
    assert "these have 48" in plan("model.hidden=240", "model.heads=5")["warnings"][-1]


def test_fp16_has_room_for_deepspeeds_overflow_check(plan):
    found = plan("model=plato2_1_6b", "train.precision=fp16", "train.batch_tokens=512")
    best = found["recommended"]
    assert (best["memory_gb"] - best["runtime_gb"]) * GB / found["parameters"] == pytest.approx(18 + 5, abs=0.05)


@pytest.mark.parametrize("rate", [0.0, 0.1])
def test_the_plan_has_room_for_the_fall_back_attention(plan, rate):
    settings = (
        "model.layers=1",
        "model.hidden=128",
        "model.heads=16",
        "data.max_context=1920",
        "train.micro_tokens=4096",
    )
    planned = plan(*settings)["configured"]["activations_gb"] * GB
    meta = torch.device("meta")
    q, k, v = (torch.empty(4096, 16, 8, dtype=torch.float16, device=meta, requires_grad=True) for _ in range(3))
    with Recorder() as recorder:
        attention(q, k, v, Packing.of([2048, 2048], [0, 0]).to(meta), rate, backend="batched").sum().backward()
    assert 0.5 * planned < recorder.peak_bytes <= planned


def layout_on(memory, *overrides, ranks=64, device="cuda"):
    config = compose_config(["+experiment=plato_xl", *overrides])
    spec = ModelSpec.of(config.model, config.data.sample_layout, 8001, config.objective)
    planner = Planner(Workload(config, spec, torch.bfloat16, device), Cluster(GPUS["H100"], 8), ranks, memory * GB)
    return planner, planner.configured().layout


def test_only_as_many_layers_are_recomputed_as_memory_requires():
    counts = []
    for memory in 80, 56, 40:
        planner, layout = layout_on(memory, "train.micro_tokens=4096", "parallel.tp=1", "parallel.pp=1", ranks=8)
        fewer = replace(layout, recomputed=layout.recomputed - 1)
        assert estimate_memory(planner.work, layout).total <= 0.9 * memory * GB
        assert not layout.recomputed or estimate_memory(planner.work, fewer).total > 0.9 * memory * GB
        counts.append(layout.recomputed)
    assert 0 == counts[0] < counts[1] < counts[2] < 72


def test_a_cpu_keeps_all_freed_memory_only_if_the_holes_would_fit():
    planner, layout = layout_on(80, "model.layers=2", "train.recompute=false", ranks=1, device="cpu")
    planned = estimate_memory(planner.work, layout).total
    assert mmap_threshold(planner.work, layout, 2 * planned) is None
    assert mmap_threshold(planner.work, layout, 1.25 * planned)
    assert mmap_threshold(planner.work, replace(layout, recomputed=1), 2 * planned)


@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_shards_leave_the_node_only_for_memory(device):
    settings = "parallel.tp=1", "parallel.pp=1", "train.micro_tokens=2048", "train.recompute=true"
    assert layout_on(80, *settings, device=device)[1].shard <= 8 < layout_on(20, *settings, device=device)[1].shard


def test_a_pipeline_holds_its_weights_wherever_the_stage_fits():
    assert layout_on(80, "parallel.pp=4", "parallel.tp=1")[1].held
    assert not layout_on(16, "parallel.pp=4", "parallel.tp=1", "parallel.shard=16")[1].held


def test_a_shard_must_divide_the_replicas():
    with pytest.raises(UserError, match="shard=3 must divide the job's 64 replica"):
        layout_on(80, "parallel.shard=3")


def test_plato_xl_says_what_it_needs_before_allocating(corpus_path, tmp_path):
    arguments = ["train", "+experiment=plato_xl", f"data.path={corpus_path}", f"run.dir={tmp_path / 'run'}"]
    job = Job(arguments, patch=with_16_gb)
    assert job.wait() == [1] and "It would fit on 3 GPU(s) of 80 GB" in job.output and not (tmp_path / "run").exists()
    job = Job([*arguments, "model=tiny", "train.epochs=0.01", "valid.samples=4", "wandb.mode=disabled"], ranks=2)
    assert job.wait() == [0, 0] and "tp1 x pp1 x dp2" in job.output, job.output
    assert "An epoch has" in job.output and "more than the whole corpus" in job.output


def with_16_gb(monkeypatch, rank):
    monkeypatch.setattr(layouts, "device_memory", lambda *_: 16 * GB)


@given(size=st.lists(st.integers(1, 7), min_size=1, max_size=2), start=st.integers(0, 50), length=st.integers(1, 50))
def test_a_shard_is_a_flat_run_of_its_box(size, start, length):
    whole = torch.arange(1.0, 10 ** len(size) + 1).view([10] * len(size))
    shard = Shard(Placement(whole.shape, (2,) * len(size), tuple(size), True), start, torch.full([length], -1.0))
    shard.copy_from(whole)
    run = whole[tuple(slice(2, 2 + n) for n in size)].flatten()[start : start + length].tolist()
    assert shard.values.tolist() == run + [0] * (length - len(run))
