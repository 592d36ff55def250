import os
import pickle
import resource
import shutil
import signal
import sys
from functools import partial
from pathlib import Path

import psutil
import pytest
import torch

from fixtures import ROOT
from jobs import assert_identical, free_port, is_alive, wait_until
from megaplato.engine.signals import STOPPED
from megaplato.errors import UserError
from megaplato.storage.checkpoint import load_shards
from megaplato.training.trainer import Trainer
from probes import after, all_of, allow_fp16, poison_gradient, signal_last_rank

pytestmark = pytest.mark.parallel


@pytest.fixture
def finished(new_run, single):
    run = new_run()
    shutil.copytree(single.folder, run.folder)
    return run


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("name", "harm"),
    [
        ("shards-00000.bin", flip_a_bit),
        ("shards-00000.bin", partial(os.truncate, length=1000)),
        ("shards.json", Path.unlink),
        ("state.json", flip_a_bit),
        ("checkpoint.json", partial(os.truncate, length=20)),
    ],
)
def test_a_damaged_checkpoint_falls_back_to_the_one_before(finished, single, name, harm):
    harm(finished.checkpoints.path(6) / name)
    finished.train()
    assert f"is damaged, and is skipped: {name}" in finished.output and "Resuming after step 3" in finished.output
    assert_identical(finished, single)
    assert len([*finished.folder.glob("checkpoints/damaged-*")]) == 1


def test_with_every_checkpoint_damaged_the_run_does_not_start_over(finished, single):
    for step in 3, 6:
        flip_a_bit(finished.checkpoints.path(step) / "shards-00000.bin")
    assert "Every checkpoint" in finished.refusal()
    assert finished.metrics() == single.metrics() and finished.checkpoints.steps() == [3, 6]


def test_a_checkpoint_from_a_later_version_is_not_taken_for_damage(finished):
    manifest = finished.checkpoints.path(6) / "checkpoint.json"
    manifest.write_text(manifest.read_text().replace('"version": 3', '"version": 99'))
    assert "Upgrade megaplato" in finished.refusal() and finished.checkpoints.steps() == [3, 6]


def test_a_version_1_checkpoints_index_can_name_no_other_class(tmp_path):
    (tmp_path / ".metadata").write_bytes(pickle.dumps(range(3)))
    with pytest.raises(UserError, match="range has no place"):
        load_shards(tmp_path, {})


def fill_the_disk_at_step_5(monkeypatch, rank):
    """On the last rank alone, writes beyond 20 kB fail as they would on a full disk. Step 7 outlasts that failure."""

    def limit(trainer, _):
        if trainer.progress.step == 5 and rank == 1:
            trainer._saver.wait()
            resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
        if trainer.progress.step == 7 and rank == 1:
            wait_until(lambda: trainer._saver.has_failed)

    after(monkeypatch, Trainer, "_train", limit)


def test_a_full_disk_stops_the_run_within_a_step_and_leaves_the_earlier_checkpoints(new_run):
    run = new_run()
    output = run.refusal("checkpoint.keep=1", "train.steps=20", ranks=2, patch=fill_the_disk_at_step_5)
    assert "Step 6 could not be saved" in output and "File too large" in output and run.logged_steps() in (6, 7)
    assert [path.name for path in (run.folder / "checkpoints").iterdir()] == ["step-00000003"]
    assert_identical(run.train(ranks=2), new_run().train(ranks=2))


@pytest.mark.parametrize(("zero", "precision"), [(3, "fp32"), (3, "bf16"), (1, "fp32"), (1, "bf16")])
def test_a_non_finite_gradient_on_one_rank_skips_the_step_on_all(new_run, zero, precision):
    settings = f"parallel.zero={zero}", f"train.precision={precision}", "parallel.pp=2", "checkpoint.every=1"
    run = new_run().train(*settings, "train.steps=4", ranks=4, patch=partial(poison_gradient, {2, 4}))
    assert [line["train/grad_norm"] is None for line in run.metrics()] == [False, True, False, True]
    assert "Step 2 is skipped" in run.output and run.checkpoints.steps() == [1, 3, 4]
    kinds = "weight", "exp_avg"
    torch.testing.assert_close(run.tensors(kinds, step=4), run.tensors(kinds, step=3), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("patches", "last"), [([], 8), ([allow_fp16], 10)], ids=["fp32", "fp16 lowers its scale first"]
)
def test_several_in_a_row_stop_the_run_and_push_out_no_checkpoint(new_run, patches, last):
    run, patch = new_run(), partial(all_of, [*patches, partial(poison_gradient, range(4, 99))])
    scale = (
        f"parallel.deepspeed.fp16.{each}" for each in ("initial_scale_power=4", "min_loss_scale=4", "hysteresis=1")
    )
    assert f"5 steps in a row, up to step {last}," in run.refusal("train.steps=20", *scale, patch=patch)
    assert run.checkpoints.steps() == [3]


def test_a_run_that_ends_diverged_is_not_called_finished(new_run):
    run = new_run()
    assert "not finite at the last step" in run.refusal("train.lr=1e12", "train.steps=3")
    assert not (run.folder / "model").exists()


def test_a_model_whose_checkpoints_were_deleted_is_not_overwritten(finished, single):
    shutil.rmtree(finished.folder / "checkpoints")
    assert "would start over" in finished.refusal() and finished.metrics() == single.metrics()


def test_a_linked_checkpoint_is_unlinked_and_its_files_stay(finished, tmp_path):
    finished.checkpoints.path(3).symlink_to(finished.checkpoints.path(3).rename(tmp_path / "archived"))
    finished.checkpoints.prune(keep=1, best=None)
    assert [path.name for path in finished.checkpoints.folder.iterdir()] == ["step-00000006"]
    assert (tmp_path / "archived/state.json").exists()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT])
def test_a_signal_to_one_rank_saves_and_exits_on_all(new_run, number):
    run = new_run()
    job = run.start(ranks=2, patch=partial(signal_last_rank, number, 2))
    assert job.wait() == [STOPPED] * 2 and "saved step 2" in job.output and run.checkpoints.steps() == [2]


def test_a_second_job_on_a_live_run_is_refused(new_run):
    run = new_run()
    first = run.start("train.steps=100000")
    try:
        wait_until(run.logged_steps)
        assert "Another job is training" in run.refusal()
        first.processes[0].terminate()
        assert first.wait() == [STOPPED]
    finally:
        first.kill()


@pytest.mark.parametrize("fault", ["a rank dies", "the launcher dies", "the command is killed", "ctrl-c"])
def test_under_the_launcher_no_process_is_left(new_run, fault):
    run = new_run()
    launcher = [Path(sys.executable).with_name("deepspeed"), "--num_gpus=2", f"--master_port={free_port()}"]
    endless = "train.steps=100000", "checkpoint.every=100000", "valid.every=100000", "wandb.mode=offline"
    job = psutil.Popen([*launcher, ROOT / "launchers/pretrain.py", *run.arguments, *endless], start_new_session=True)
    family = [job]
    try:
        wait_until(run.logged_steps)
        family += job.children(recursive=True)
        rank = next(process for process in family if "--local_rank=1" in process.cmdline())
        if fault == "ctrl-c":
            os.killpg(job.pid, signal.SIGINT)
        elif fault == "the command is killed":
            job.terminate()
        else:
            (rank if fault == "a rank dies" else rank.parent()).kill()
        wait_until(lambda: not any(map(is_alive, family)))
    finally:
        for process in filter(is_alive, family):
            process.kill()
    job.wait()
    assert run.checkpoints.steps() == ([] if fault == "a rank dies" else [run.logged_steps()])
