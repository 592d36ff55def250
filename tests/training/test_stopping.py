"""No signal and no closed pipe costs a finished step."""

import os
import pty
import signal
import subprocess
import sys
import threading
import time
from functools import partial

import pytest
import torch

from jobs import wait_until
from megaplato.engine.signals import STOPPED
from megaplato.errors import UserError
from megaplato.storage.checkpoint import read_state
from megaplato.storage.tensors import KINDS, ShardFileContent
from megaplato.training.saving import CheckpointSaver
from megaplato.training.trainer import Trainer
from probes import after, all_of, signal_last_rank


def lose_output(kind, monkeypatch, rank):
    """After step 2, both standard streams lead nowhere."""

    def lose(trainer, _):
        if trainer.progress.step == 2:
            if kind == "full disk":
                writing = os.open("/dev/full", os.O_WRONLY)
            else:
                reading, writing = os.pipe() if kind == "pipe" else pty.openpty()
                os.close(reading)
            os.dup2(writing, 1)
            os.dup2(writing, 2)

    after(monkeypatch, Trainer, "_train", lose)


@pytest.mark.parametrize("name", ["SIGHUP", "SIGQUIT", "SIGUSR2", "SIGXCPU"])
def test_other_signals_save_too(new_run, name):
    run = new_run()
    assert run.start(patch=partial(signal_last_rank, signal.Signals[name], 2)).wait() == [STOPPED]
    assert run.checkpoints.steps() == [2]


@pytest.mark.parametrize(("kind", "name"), [("pipe", "SIGINT"), ("terminal", "SIGHUP")])
def test_a_signal_that_also_ends_the_reader_of_the_log(new_run, kind, name):
    run, patches = new_run(), [partial(lose_output, kind), partial(signal_last_rank, signal.Signals[name], 2)]
    assert run.start(patch=partial(all_of, patches)).wait() == [STOPPED] and run.checkpoints.steps() == [2]


@pytest.mark.parametrize("kind", ["pipe", "terminal", "full disk"])
def test_a_run_goes_on_without_its_log(new_run, single, kind):
    assert new_run().train(patch=partial(lose_output, kind)).metrics() == single.metrics()


def run_out_of_memory_in_validation(monkeypatch, rank):
    def fail(*_):
        raise MemoryError

    monkeypatch.setattr(Trainer, "_validate", fail)


def test_an_error_in_validation_costs_a_single_rank_no_step(new_run):
    run = new_run()
    assert run.start("valid.every=2", patch=run_out_of_memory_in_validation).wait() == [1]
    assert run.checkpoints.steps() == [2]


def hold_saves_until_waited_for(monkeypatch, rank):
    """No shard is written until the trainer waits for it. Prints how far training had got by then."""
    is_waiting, trainers = threading.Event(), []
    wait, write = CheckpointSaver.wait, ShardFileContent.write

    def waiting(saver):
        is_waiting.set()
        wait(saver)
        is_waiting.clear()

    def held(copy, path):
        assert is_waiting.wait(60)
        os.write(1, f"writing during step {trainers[0].progress.step}\n".encode())
        return write(copy, path)

    after(monkeypatch, Trainer, "_train", lambda trainer, _: trainers.append(trainer))
    monkeypatch.setattr(CheckpointSaver, "wait", waiting)
    monkeypatch.setattr(ShardFileContent, "write", held)


def fail_in_step_5(monkeypatch, rank):
    def fail(trainer, _):
        if trainer.progress.step == 5:
            raise UserError("planted")

    after(monkeypatch, Trainer, "_train", fail)


@pytest.mark.parametrize(
    ("ending", "code", "steps"),
    [(partial(signal_last_rank, signal.SIGTERM, 5), STOPPED, [3, 5]), (fail_in_step_5, 1, [3])],
    ids=["a stop", "an error"],
)
def test_training_goes_on_during_a_save_and_its_end_waits_for_it(new_run, single, ending, code, steps):
    run = new_run()
    job = run.start(patch=partial(all_of, [hold_saves_until_waited_for, ending]))
    assert job.wait() == [code] and run.checkpoints.steps() == steps, job.output
    assert job.output.count("writing during step 5") == len(steps)
    torch.testing.assert_close(run.tensors(KINDS, step=3), single.tensors(KINDS, step=3), rtol=0, atol=0)
    ours, theirs = (read_state(each.checkpoints.path(3)) for each in (run, single))
    assert (ours.progress, ours.engine) == (theirs.progress, theirs.engine)


def with_no_room_on_the_host(monkeypatch, rank):
    monkeypatch.setattr("megaplato.training.saving.host_memory", lambda: 0)
    monkeypatch.setattr(ShardFileContent, "copy_to_host", None)
    write = ShardFileContent.write
    monkeypatch.setattr(
        ShardFileContent, "write", lambda *given: time.sleep(0.3) or write(*given)
    )  # as long as many steps


def test_with_no_room_for_a_copy_training_waits_for_the_write(new_run, single):
    run = new_run().train(patch=with_no_room_on_the_host)
    torch.testing.assert_close(run.tensors(KINDS, step=3), single.tensors(KINDS, step=3), rtol=0, atol=0)


def as_under_nohup(monkeypatch, rank):
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    signal_last_rank(signal.SIGHUP, 2, monkeypatch, rank)


def test_nohup_still_works(new_run):
    assert new_run().train(patch=as_under_nohup).logged_steps() == 6


@pytest.mark.parallel
def test_ctrl_c_on_a_real_pipeline(new_run):
    run = new_run()
    endless = "train.steps=100000", "checkpoint.every=100000", "valid.every=100000"
    command = [sys.executable, "-m", "megaplato", "train", *run.arguments, *endless]
    with subprocess.Popen(["bash", "-c", '"$@" 2>&1 | cat', "-", *command], start_new_session=True) as shell:
        try:
            wait_until(run.logged_steps)
            os.killpg(shell.pid, signal.SIGINT)
            shell.wait(120)
        except BaseException:
            os.killpg(shell.pid, signal.SIGKILL)
            raise
    assert run.checkpoints.steps() == [run.logged_steps()]


INTERRUPTED_IMPORT = """
import os, signal, sys

module, wraps = sys.argv.pop(1), sys.argv.pop(1) == "True"

class Interrupt:
    def find_spec(self, name, *_):
        if name == module:
            try:
                os.kill(os.getpid(), signal.SIGINT)
                signal.pause()
            except BaseException as error:
                if wraps:
                    raise ImportError("as a compiled module does") from error
                raise

sys.meta_path.insert(0, Interrupt())
from megaplato.cli import main
main()
"""


@pytest.mark.parametrize(
    ("module", "wraps", "arguments"), [("typer", False, "train"), ("torch", True, "train"), ("torch", True, "chat x")]
)
def test_ctrl_c_while_starting_gives_no_traceback(module, wraps, arguments, tmp_path):
    command = [sys.executable, "-c", INTERRUPTED_IMPORT, module, str(wraps), *arguments.split()]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, cwd=tmp_path)
    assert result.returncode in (-signal.SIGINT, 130, STOPPED) and result.stderr == ""


def test_a_save_is_reported_to_the_batch_script(new_run, tmp_path):
    (tmp_path / "saved").touch()
    new_run().train(patch=partial(name_saved_file, tmp_path / "saved"))
    assert (tmp_path / "saved").read_text() == "3\n6\n"
    assert "cannot be told" in new_run().train(patch=partial(name_saved_file, tmp_path / "unseen")).output


def name_saved_file(path, monkeypatch, rank):
    monkeypatch.setenv("MEGAPLATO_SAVED_FILE", str(path))
