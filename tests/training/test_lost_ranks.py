"""Ranks that die, freeze, get stuck, fail, slow down or drift: each is named, and the run can go on."""

import os
import signal
import sys
import time
import weakref
from dataclasses import replace
from functools import partial
from pathlib import Path

import psutil
import pytest
import torch
from test_tracking import history, wandb_records

from fixtures import ROOT
from jobs import assert_identical, free_port, is_alive, wait_until
from megaplato.engine.engine import Engine
from megaplato.engine.watchdog.reports import RankStatus, main_thread_location
from megaplato.engine.watchdog.verdicts import judge
from megaplato.parallel.hosts import Host, named
from megaplato.parallel.ranks import ALONE
from megaplato.storage.tensors import KINDS, ShardFileContent
from megaplato.tracking import stragglers
from megaplato.tracking.tracker import Tracker
from megaplato.training.trainer import Trainer
from probes import after, all_of, flip_a_bit, in_mid_step, signal_self, watch_first_layer

HOSTS = [Host(name) for name in "aabbcc"]
PIPELINE = "parallel.pp=2", "parallel.timeout=10"


def test_ranks_are_named_with_their_hosts():
    assert named([5, 0, 1], HOSTS) == "Ranks 0-1 on a and rank 5 on c"
    assert named([0, 2, 3, 4], capital=False) == "ranks 0, 2-4"
    assert named([0], [Host("login", "n1")]) == "Rank 0 on login (node n1)"


@pytest.mark.parametrize(
    ("dead", "silent", "changes", "ranks", "words"),
    [
        ([3], [], {2: {"state": "left"}}, [3], "Rank 3 on b died while training step 7."),
        ([], [3], {3: {"is_saving": True}}, [3], "silent while training step 7 with a save in flight. The process"),
        ([], [4, 5], {}, [4, 5], "the network between it and a is cut"),
        ([], [2, 3, 4, 5], {}, [0, 1], "Ranks 0-1 on a lost touch with every other host"),
        ([], [], {4: {"state": "left"}}, [4], "Rank 4 on c left the job"),
        ([], [], {4: {"busy_in": "read"}}, [4], "Rank 4 on c got stuck while training step 7, in read."),
        ([], [], {4: {"busy_in": "read", "activity_count": 10}}, [], "All ranks are alive"),
        ([], [], {3: {"state": "left"}, 4: {"state": "left", "failure": "CUDA error."}}, [4], "7. CUDA error."),
        ([], [], {rank: {"busy_in": "item"} for rank in range(6)}, [], "All ranks are alive"),
        ([], [], {}, [], "All ranks are alive"),
    ],
)
def test_the_verdict_names_the_cause_and_not_those_who_wait_for_it(dead, silent, changes, ranks, words):
    reports = [replace(RankStatus(rank, "training step 7", 9), **changes.get(rank, {})) for rank in range(6)]
    verdict = judge(reports, dead, silent, HOSTS, coordinator=0)
    assert [*verdict.ranks] == ranks and words in verdict.text


def test_looking_at_a_thread_keeps_none_of_its_tensors():
    def work():
        tensor = torch.zeros(1)
        return weakref.ref(tensor), main_thread_location()

    tensor, place = work()
    assert tensor() is None and place


@pytest.mark.parametrize(("factor", "windows", "slow"), [(1, 9, []), (1.5, 4, []), (1.5, 5, [2]), (1.5, 9, [2])])
def test_a_rank_is_named_once_and_only_if_it_is_steadily_slow(monkeypatch, factor, windows, slow):
    """Rank 1 has a bad moment, and rank 4 has no layer to time."""
    paces = iter([[1, 3 if window == 2 else 1, factor, 1, 0] for window in range(windows)])
    monkeypatch.setattr(stragglers, "sum_over", lambda *_: torch.tensor(next(paces)))
    watch = stragglers.StragglerDetector(replace(ALONE, size=5), torch.device("cpu"))
    assert [rank for _ in range(windows * stragglers.WINDOW) for rank in watch.add(1)] == slow
    assert not slow or watch.metrics() == {"perf/slowdown": 1.5, "perf/slowest_rank": 2}


@pytest.fixture(scope="module")
def uninterrupted(new_run):
    return new_run().train(*PIPELINE, ranks=4)


def the_others_end(job, culprit):
    try:
        wait_until(lambda: all(each.exitcode for rank, each in enumerate(job.processes) if rank != culprit))
    finally:
        job.kill()
    assert "Traceback" not in job.output and job.output.count("error: ") == 1, job.output
    return job.output


def alerts(run):
    return [record["alert"] for record in wandb_records(run)[0] if record["type"] == "alert"]


@pytest.mark.parallel
@pytest.mark.parametrize(
    ("culprit", "action", "words"),
    [
        (3, partial(signal_self, signal.SIGSTOP), "fell silent while training step 5. The process is frozen."),
        (0, partial(signal_self, signal.SIGSTOP), "fell silent while training step 5. The process is frozen."),
        (2, partial(signal_self, signal.SIGKILL), "died while training step 5."),
        (0, partial(signal_self, signal.SIGKILL), "died while training step 5."),
        (1, partial(time.sleep, 100), "got stuck while training step 5, in act_once, at line"),
    ],
    ids=["frozen", "rank 0 frozen", "dead", "rank 0 dead", "stuck"],
)
def test_a_lost_rank_is_named_and_the_run_goes_on(new_run, uninterrupted, culprit, action, words):
    run = new_run()
    job = run.start(*PIPELINE, "wandb.mode=offline", ranks=4, patch=partial(in_mid_step, culprit, 5, action))
    assert f"error: Rank {culprit} on {Host.here()} {words}" in the_others_end(job, culprit), job.output
    assert [(each.kind, each.ranks) for each in run.incidents()] == [("lost", [culprit])]
    if culprit:
        assert [each["title"] for each in alerts(run)] == ["A rank is lost"]
    (first,) = run.folder.glob("wandb/offline-run-*")
    first.rename(run.folder / "first")
    assert_identical(run.train(*PIPELINE, "wandb.mode=offline", ranks=4), uninterrupted)
    (alert,) = alerts(run)
    assert f"At fault: rank {culprit}." in alert["text"] and Host.here().name not in alert["text"].split()
    assert history(run)[0][-1]["perf/lost_ranks"] == 1


def raise_error(text):
    raise RuntimeError(text)


def with_a_batch_script(folder, monkeypatch, rank):
    os.environ.update(SLURMD_NODENAME=f"n{rank}", MEGAPLATO_FAULT_FILE=str(folder / "faults"))


@pytest.mark.parallel
@pytest.mark.parametrize(
    ("text", "told"), [("CUDA error: uncorrectable ECC error", "retry\navoid n1\n"), ("a bug", "")]
)
def test_only_a_fault_of_the_device_counts_against_a_node(new_run, tmp_path, text, told):
    (tmp_path / "faults").touch()
    patches = partial(with_a_batch_script, tmp_path), partial(in_mid_step, 1, 2, partial(raise_error, text))
    run = new_run()
    assert run.start(ranks=2, patch=partial(all_of, patches)).wait() == [1, 1]
    assert (tmp_path / "faults").read_text() == told and text in run.incidents()[0].text


def die_while_loading(monkeypatch, rank):
    if rank == 1:
        after(monkeypatch, Engine, "set_weights", lambda *_: signal_self(signal.SIGKILL))


@pytest.mark.parallel
def test_a_rank_that_is_lost_before_the_first_step_is_recorded(new_run):
    run = new_run()
    assert "Rank 1 on" in the_others_end(run.start(ranks=2, patch=die_while_loading), culprit=1)
    assert [(each.kind, each.ranks) for each in run.incidents()] == [("lost", [1])]


def hang_in_a_write(monkeypatch, rank):
    if rank == 2:
        monkeypatch.setattr(ShardFileContent, "write", lambda *_: time.sleep(100))


@pytest.mark.parallel
def test_a_rank_whose_disk_hangs_is_named(new_run):
    job = new_run().start(*PIPELINE, ranks=4, patch=hang_in_a_write)
    assert job.wait() == [1] * 4 and "Rank 2 on" in job.output and "with a save in flight, in" in job.output


def fail_in_validation(culprits, monkeypatch, rank):
    def fail(*_):
        if rank in culprits and not torch.is_grad_enabled():
            raise MemoryError("planted")

    watch_first_layer(monkeypatch, fail)


def fail_in_logging(monkeypatch, rank):
    def fail(_, step, *__):
        if step == 3:
            raise OSError("planted")

    after(monkeypatch, Tracker, "advance", fail)


@pytest.mark.parallel
@pytest.mark.parametrize(
    ("patch", "words"),
    [
        (partial(fail_in_validation, [3]), "Rank 3 on {} failed while validating step 3: MemoryError: planted."),
        (partial(fail_in_validation, [0, 1]), "Ranks 0-1 on {} failed while validating step 3"),
        (fail_in_logging, "Logging failed at step 3: OSError: planted."),
    ],
    ids=["one rank's validation", "a stage's validation", "logging"],
)
def test_a_failure_after_a_step_does_not_cost_that_step(new_run, uninterrupted, patch, words):
    run = new_run()
    output = run.refusal(*PIPELINE, "parallel.timeout=60", "checkpoint.every=99", ranks=4, patch=patch)
    assert words.format(Host.here()) in output and "That step is saved" in output, output
    assert run.checkpoints.steps() == [3] and [each.kind for each in run.incidents()] == ["failure"]
    run.train(*PIPELINE, ranks=4)
    torch.testing.assert_close(run.tensors(KINDS), uninterrupted.tensors(KINDS), rtol=0, atol=0)


@pytest.mark.parallel
@pytest.mark.parametrize(
    ("layout", "ranks", "name", "words"),
    [
        ("parallel.shard=1", 3, "blocks.0.up.weight", "Rank 1 on {0} had other weights than ranks 0, 2 on {0} at"),
        ("parallel.pp=2", 2, "tokens.weight", "Ranks 0-1 on {} did not agree on their tied weights at"),
        ("parallel.tp=2", 2, "blocks.0.ffn_norm.weight", "Ranks 0-1 on {} did not agree on their weights at"),
    ],
    ids=["replicas", "tied", "tensor group"],
)
def test_a_flipped_bit_is_not_saved(new_run, layout, ranks, name, words):
    run = new_run()
    output = run.refusal(layout, ranks=ranks, patch=partial(flip_a_bit, 1, 6, name))
    assert words.format(Host.here()) + " step 6" in output, output
    assert run.checkpoints.steps() == [3] and [each.kind for each in run.incidents()] == ["mismatch"]
    assert_identical(run.train(layout, ranks=ranks), new_run().train(layout, ranks=ranks))


def round_otherwise_on_rank_1(monkeypatch, rank):
    """As a GPU's atomic sums may."""

    def plant(trainer):
        if rank == 1:
            trainer.engine.model.positions.weight.register_hook(lambda gradient: gradient * (1 + 1e-6))
        return run(trainer)

    run = Trainer.run
    monkeypatch.setattr(Trainer, "run", plant)


@pytest.mark.parallel
def test_a_tensor_groups_rounding_does_not_part_its_copies(new_run):
    new_run().train("parallel.tp=2", ranks=2, patch=round_otherwise_on_rank_1)


def count_time_by_calls(monkeypatch, rank):
    """The stopwatch's clock ticks at each reading, and so does not depend on the machine's load."""
    from megaplato.model.mixer import PackedMixer
    from megaplato.parallel import stopwatch

    clock = [0]
    monkeypatch.setattr(stopwatch, "time", type("Clock", (), {"perf_counter": lambda: clock[0]}))

    def tick(ticks, *_, **__):
        clock[0] += ticks

    after(monkeypatch, PackedMixer, "attend", partial(tick, 3 if rank == 3 else 1))
    after(monkeypatch, torch.distributed, "all_reduce", partial(tick, 100 if rank == 2 else 0))  # which waits for 3


@pytest.mark.parallel
def test_a_slow_rank_is_named_and_not_the_one_that_waits_for_it(new_run):
    settings = "parallel.tp=2", "train.steps=50", "valid.every=99", "checkpoint.every=99", "model.layers=2"
    run = new_run().train(*settings, "wandb.mode=offline", ranks=4, patch=count_time_by_calls)
    assert f"Rank 3 on {Host.here()} is steadily slower" in run.output
    assert [(each.kind, each.ranks) for each in run.incidents()] == [("slow", [3])]
    assert [each["title"] for each in alerts(run)] == ["A rank is slow"]
    assert history(run)[0][-1]["perf/slowest_rank"] == 3


SLOW_SAVE = """
import time
from megaplato.storage.tensors import ShardFileContent
write = ShardFileContent.write
ShardFileContent.write = lambda *given: time.sleep(40) or write(*given)
"""


@pytest.mark.parallel
def test_ctrl_c_under_the_launcher_outlasts_its_30_seconds(new_run, tmp_path):
    run, script = new_run(), tmp_path / "pretrain.py"
    script.write_text(SLOW_SAVE + (ROOT / "launchers/pretrain.py").read_text())
    launcher = [Path(sys.executable).with_name("deepspeed"), "--num_gpus=2", f"--master_port={free_port()}"]
    endless = "train.steps=100000", "checkpoint.every=100000", "valid.every=100000"
    job = psutil.Popen([*launcher, script, *run.arguments, *endless], start_new_session=True)
    family = [job]
    try:
        wait_until(run.logged_steps)
        family += job.children(recursive=True)
        os.killpg(job.pid, signal.SIGINT)
        wait_until(lambda: not any(map(is_alive, family)), pause=0.2)
    finally:
        for process in filter(is_alive, family):
            process.kill()
    job.wait()
    assert run.checkpoints.steps() == [run.logged_steps()]
