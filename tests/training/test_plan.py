import json
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fixtures import compose_config
from jobs import Job
from megaplato.config import GB
from megaplato.model.spec import ModelSpec
from megaplato.parallel.layers import Placement
from megaplato.parallel.ranks import Ranks
from megaplato.parallel.shards import Shard
from megaplato.planner import layouts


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


def test_plato_xl_does_not_fit_on_one_gpu(command):
    assert "No layout fits" in command("plan", "+experiment=plato_xl", "--gpus", 1, "--gpu-memory", 80)[1]


def test_the_model_is_split_only_when_it_must_be(monkeypatch):
    config = compose_config(["+experiment=plato_xl", "parallel.zero=1"])
    spec = ModelSpec.of(config.model, config.data.sample_layout, 8001, config.objective)

    def chosen(memory):
        monkeypatch.setattr(layouts, "_memory_per_rank", lambda *_: memory * GB)
        job = SimpleNamespace(ranks=Ranks(0, 64), device=torch.device("cuda"), on_host=8, per_node=8)
        layout = layouts.choose_layout(config, spec, job, torch.bfloat16)
        return layout.tp * layout.pp

    assert 1 == chosen(140) < chosen(80) < chosen(32)


def test_plato_xl_says_what_it_needs_before_allocating(corpus_path, tmp_path):
    arguments = ["train", "+experiment=plato_xl", f"data.path={corpus_path}", f"run.dir={tmp_path / 'run'}"]
    job = Job(arguments, patch=with_16_gb)
    assert job.wait() == [1] and "It would fit on 4 GPU(s) of 80 GB" in job.output and not (tmp_path / "run").exists()
    job = Job([*arguments, "model=tiny", "train.epochs=0.01", "valid.samples=4", "wandb.mode=disabled"], ranks=2)
    assert job.wait() == [0, 0] and "tp1 x pp1 x dp2" in job.output, job.output


def with_16_gb(monkeypatch, rank):
    monkeypatch.setattr(layouts, "_memory_per_rank", lambda *_: 16 * GB)


@given(size=st.lists(st.integers(1, 7), min_size=1, max_size=2), start=st.integers(0, 50), length=st.integers(1, 50))
def test_a_shard_is_a_flat_run_of_its_box(size, start, length):
    whole = torch.arange(1.0, 10 ** len(size) + 1).view([10] * len(size))
    shard = Shard(Placement(whole.shape, (2,) * len(size), tuple(size), True), start, torch.full([length], -1.0))
    shard.copy_from(whole)
    run = whole[tuple(slice(2, 2 + n) for n in size)].flatten()[start : start + length].tolist()
    assert shard.values.tolist() == run + [0] * (length - len(run))
