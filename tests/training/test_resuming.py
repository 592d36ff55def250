"""Resuming does not change the result."""

import os
import shutil
import signal
from functools import partial

import pytest
import torch

from fixtures import knover_corpus, tensors_of
from jobs import assert_close, assert_follows, assert_identical, wait_until
from megaplato.engine.signals import STOPPED
from megaplato.objectives.building import build_network
from megaplato.storage.locate import open_model
from megaplato.storage.model_folder import read_model
from probes import all_of, allow_fp16, signal_last_rank, stop_after_step_4

pytestmark = pytest.mark.parallel


@pytest.fixture(scope="module")
def stopped_3d(new_run):
    run = new_run()
    job = run.start("parallel.tp=2", "parallel.pp=2", ranks=8, patch=stop_after_step_4)
    assert job.wait() == [STOPPED] * 8, job.output
    return run


def copy_of(run, new_run):
    copy = new_run()
    shutil.copytree(run.folder, copy.folder)
    return copy


@pytest.mark.parametrize(("ranks", "layout"), [(1, ""), (6, "parallel.pp=2 parallel.zero=1"), (3, "")])
def test_on_another_layout(new_run, single, stopped_3d, ranks, layout):
    run = copy_of(stopped_3d, new_run).train(*layout.split(), ranks=ranks)
    assert "Resuming after step 4" in run.output and "parallel.tp was 2 and is now 1" in run.output
    assert_close(run, single)


def test_between_shard_sizes(new_run, single):
    """Each job takes two steps. Only one copy of each shard is saved."""
    run = new_run()
    for step, ranks, shard in (2, 4, 2), (4, 3, 3):
        job = run.start(f"parallel.shard={shard}", ranks=ranks, patch=partial(signal_last_rank, signal.SIGTERM, step))
        assert job.wait() == [STOPPED] * ranks, job.output
        assert len(list(run.checkpoints.path(step).glob("shards-*.bin"))) == shard
    assert "Resuming after step 4" in run.train("parallel.shard=1", ranks=2).output
    assert_close(run, single)


def test_export_and_chat_need_no_finished_run(stopped_3d, command, tmp_path):
    assert command("export", stopped_3d.folder, "--out", tmp_path / "model")[0] == 0
    exported = {(name, "weight"): x for name, x in tensors_of(build_network(read_model(tmp_path / "model"))).items()}
    torch.testing.assert_close(exported, stopped_3d.tensors(), rtol=0, atol=0)


@pytest.mark.parametrize(("precision", "zero"), [("bf16", 3), ("bf16", 1), ("fp16", 3), ("fp32", 1)])
def test_bit_for_bit_on_the_same_layout(new_run, precision, zero):
    settings = ["model.dropout=0.1", "train.schedule=cosine", f"train.precision={precision}"]
    # In fp16 the scale starts too high and then moves up and down, so its state matters.
    settings += ["parallel.deepspeed.fp16.loss_scale_window=2", "parallel.deepspeed.fp16.initial_scale_power=19"]
    settings += ["parallel.pp=2", f"parallel.zero={zero}", "train.steps=8"]
    patches = [allow_fp16] * (precision == "fp16")
    expected, run = new_run().train(*settings, ranks=4, patch=partial(all_of, patches)), new_run()
    assert run.start(*settings, ranks=4, patch=partial(all_of, [*patches, stop_after_step_4])).wait() == [STOPPED] * 4
    assert_identical(run.train(*settings, ranks=4, patch=partial(all_of, patches)), expected)
    assert (len({line["train/loss_scale"] for line in run.metrics()}) > 1) == (precision == "fp16")


def on_cpus(with_bf16, monkeypatch, rank):
    monkeypatch.setattr("megaplato.engine.job.has_bf16_matmul", lambda: with_bf16[rank])


@pytest.mark.parametrize(
    ("first", "then", "precisions"),
    [([True], [False], ["bfloat16", "float32"]), ([True, False], [True], ["float32"]), ([True], [True], ["bfloat16"])],
)
def test_a_run_records_its_precision_and_goes_on_on_any_cpu(new_run, single, first, then, precisions):
    run, auto = new_run(), "train.precision=auto"
    job = run.start(auto, ranks=len(first), patch=partial(all_of, [partial(on_cpus, first), stop_after_step_4]))
    assert set(job.wait()) == {STOPPED}
    run.train(auto, patch=partial(on_cpus, then))
    assert open_model(run.folder).history[-1]["precisions"] == precisions
    assert ("and goes on in float32" in run.output) == (len(precisions) == 2)
    assert_close(run, single) if precisions == ["float32"] else assert_follows(run, single, "bf16")


def test_a_kill_inside_a_save_leaves_no_damage(new_run):
    settings = "model.dropout=0.1", "parallel.pp=2", "checkpoint.every=2", "train.steps=20"
    expected, run = new_run().train(*settings, ranks=2), new_run()
    job, partial_save = run.start(*settings, ranks=2), run.folder / "checkpoints/.partial"
    wait_until(run.checkpoints.steps)
    job.freeze_when(lambda: any(files for *_, files in os.walk(partial_save)))  # glob trips on its rename
    job.kill()
    assert partial_save.exists()
    assert_identical(run.train(*settings, ranks=2), expected)
    assert "damaged" not in run.output


def test_a_finished_run_stays_as_it_is_until_given_more_steps(new_run, single):
    run = copy_of(single, new_run).train()
    assert_identical(run, single)
    assert "train.steps was 6 and is now 8" in run.train("train.steps=8").output
    assert_identical(run, new_run().train("train.steps=8"))


def test_a_run_that_goes_on_does_not_answer_with_its_old_model(new_run, single):
    run = copy_of(single, new_run)
    assert run.start("train.steps=9", patch=partial(signal_last_rank, signal.SIGTERM, 7)).wait() == [STOPPED]
    assert torch.equal(open_model(run.folder).weights("head.bias"), run.tensors(step=7)["head.bias", "weight"])
    assert (run.folder / "earlier-model-1/config.json").exists()


def test_a_schedule_in_epochs_survives_a_larger_batch(new_run):
    run, settings = new_run(), ("train.steps=null", "train.epochs=0.2", "train.schedule=linear", "train.warmup=0")
    assert run.start(*settings, patch=partial(signal_last_rank, signal.SIGTERM, 10)).wait() == [STOPPED]
    for line in run.train(*settings, "train.batch_tokens=1400").metrics():
        assert line["train/lr"] / 3e-3 == pytest.approx(1 - line["train/epoch"] / 0.2, abs=0.1)


def test_another_model_or_corpus_is_refused(new_run, single, tmp_path):
    run = copy_of(single, new_run)
    assert "model.hidden was 32 and is now 64" in run.refusal("model.hidden=64", ranks=2)
    assert "data.position_style was continuous and is now relative" in run.refusal("data.position_style=relative")
    assert "it started from fresh weights" in run.refusal("init.path=mistyped")
    other = knover_corpus("stage1/input.tsv", tmp_path / "other")
    assert f"is now {other.folder} with {other.fingerprint}" in run.refusal(f"data.path={other.folder}")
    assert_identical(run, single)
    assert (run.folder / "config.yaml").read_text() == (single.folder / "config.yaml").read_text()


def test_the_last_few_and_the_best_are_kept(new_run):
    run = new_run().train("train.steps=2", "valid.every=1")
    run.train("train.steps=7", "valid.every=1", "checkpoint.every=1", "train.lr=3")  # which ruins the model
    losses = [line["valid/loss"] for line in run.metrics()]
    assert min(losses) == losses[1] and run.checkpoints.steps() == [2, 6, 7]
