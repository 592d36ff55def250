"""What `finetune` does with its folder: who else may use it, what a failure leaves, and on which corpus it resumes."""

import json
import os
import shutil
import signal
from dataclasses import replace
from functools import partial

import pytest

from jobs import Run, finished
from megaplato.data.corpus import Corpus
from megaplato.engine.signals import STOPPED, StopRequest
from megaplato.errors import UserError
from megaplato.ingest.preparing import prepare
from megaplato.storage.run_folder import RunFolder
from megaplato.training.finetuning import flow
from megaplato.training.trainer import Trainer
from probes import after, signal_last_rank

pytestmark = pytest.mark.parallel
STEPS = "train.steps=2"
stop_after_step_1 = partial(signal_last_rank, signal.SIGTERM, 1)


def claim_after_preparing(monkeypatch, rank):
    def claim(start, folder, *_, **__):
        with pytest.raises(UserError, match="Another job"), folder.claimed():
            pass
        os._exit(7)

    monkeypatch.setattr(flow, "finetune_config", claim)


def test_no_other_job_gets_in_between_preparing_and_training(start, tmp_path):
    finished(start(tmp_path, patch=claim_after_preparing), 7)


def test_a_folder_of_data_stays_one(start, chats, tmp_path):
    shutil.copy(chats, tmp_path)
    assert "would no longer be read" in finished(start(tmp_path, file=tmp_path), 1)
    (tmp_path / "empty.txt").touch()
    assert "error:" in finished(start(tmp_path, file=tmp_path / "empty.txt"), 1)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["chats.jsonl", "empty.txt"]


def signal_while_preparing(monkeypatch, rank):
    after(monkeypatch, prepare, "spool_sources", lambda *_: os.kill(os.getpid(), signal.SIGTERM))
    monkeypatch.setattr(prepare, "write_corpus", None)


def test_a_signal_stops_preparing_and_leaves_nothing(start, tmp_path):
    assert "Stopped." in finished(start(tmp_path / "run", patch=signal_while_preparing), STOPPED)
    assert not any(tmp_path.iterdir())


def test_ctrl_c_acts_after_another_signal(monkeypatch):
    handlers = {}
    monkeypatch.setattr(signal, "signal", handlers.__setitem__)
    stop = StopRequest(launched=False)
    handlers[signal.SIGTERM](signal.SIGTERM, None)
    assert stop
    with pytest.raises(SystemExit):
        handlers[signal.SIGINT](signal.SIGINT, None)


def test_home_is_expanded_in_every_path(chats, chat_model, command, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(home := tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    (home / "conf").mkdir(parents=True)
    shutil.copy(chats, home)
    (home / "model").symlink_to(chat_model("qwen2")[1])
    for arguments in (
        "prepare ~/chats.jsonl --valid=~/chats.jsonl --tokenizer=~/model --scratch=~/conf --out=~/corpus",
        "export ~/model --out=~/exported",
        "train --config-dir=~/conf init.path=~/model data.path=~/corpus --cfg job",
    ):
        code, _, errors = command(*arguments.split())
        assert code == 0, errors
    assert [*tmp_path.iterdir()] == [home] and (home / "exported").exists()


@pytest.fixture(scope="module")
def private(chats, tmp_path_factory):
    """The chats, with an e-mail address in one."""
    first, *rest = map(json.loads, chats.read_text().splitlines())
    first["messages"][1]["content"] += " Write to ann@example.org."
    path = tmp_path_factory.mktemp("private") / "private.jsonl"
    path.write_text("\n".join(map(json.dumps, [first, *rest])))
    return path


@pytest.fixture(scope="module")
def stopped(start, private, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stopped") / "run"
    assert "1 e-mail address(es)" in finished(start(folder, STEPS, file=private, patch=stop_after_step_1), STOPPED)
    return folder


def as_a_later_release(monkeypatch, rank):
    """It holds out other threads, and so makes another corpus of the same files."""
    hold_out = prepare.splits.hold_out
    monkeypatch.setattr(prepare.splits, "hold_out", lambda db, *_: hold_out(db, 0.5, 0))


def test_a_run_resumes_on_its_own_corpus_while_its_inputs_are_the_same(start, stopped, private, tmp_path):
    run = shutil.copytree(stopped, tmp_path / "run")
    (run / ".corpus-a1b2c3d4/corpus").mkdir(parents=True)
    copy = shutil.copy(private, tmp_path)
    assert "other data" in finished(start(run, STEPS, "--merge-turns", file=copy, patch=as_a_later_release), 1)
    assert "Resuming after step 1" in finished(start(run, STEPS, file=copy, patch=as_a_later_release))
    assert not list(run.glob(".corpus*"))


def test_a_corpus_that_was_replaced_is_made_again(start, stopped, private, corpus_path, tmp_path):
    run = shutil.copytree(stopped, tmp_path / "run", ignore=shutil.ignore_patterns("corpus"))
    shutil.copytree(corpus_path, run / "corpus")
    assert "Resuming after step 1" in finished(start(run, STEPS, file=private))
    assert Corpus(run / "earlier-corpus-1").fingerprint == Corpus(corpus_path).fingerprint


def as_release_232cdf5(monkeypatch, rank):
    """It had no test split, and recorded the files' names, but no digest."""
    stop_after_step_1(monkeypatch, rank)
    provide = flow.provide_corpus

    def with_no_test_split(inputs, *rest):
        provide(replace(inputs, recipe=replace(inputs.recipe, valid_share=0.1, test_share=0)), *rest)

    monkeypatch.setattr(flow, "provide_corpus", with_no_test_split)
    monkeypatch.setattr(RunFolder, "record_inputs", lambda *_: None)

    def naming_files(*arguments):
        made = Trainer(*arguments)
        made.progress.facts["files"] = ["private.jsonl"]
        return made

    monkeypatch.setattr("megaplato.training.run.Trainer", naming_files)


@pytest.fixture(scope="module")
def unrecorded(start, private, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unrecorded") / "run"
    finished(start(folder, STEPS, "--no-redact", file=private, patch=as_release_232cdf5), STOPPED)
    return folder


@pytest.mark.parametrize("patch", [None, as_a_later_release])
def test_a_run_of_232cdf5_resumes_and_is_told_of_its_details(start, unrecorded, private, tmp_path, patch):
    run = Run(None, shutil.copytree(unrecorded, tmp_path / "run"))
    output = finished(start(run.folder, STEPS, file=private, patch=patch))
    assert run.checkpoints.steps()[-1] == 2 and output.count("personal data") == 1 and "are replaced" not in output


@pytest.mark.parametrize("change", ["edited", "--target-speaker=.", "--redact", "--mask=Write", "added"])
def test_a_run_of_232cdf5_still_notices_other_inputs(start, unrecorded, private, chats, tmp_path, change):
    run, file = shutil.copytree(unrecorded, tmp_path / "run"), private
    if change == "edited":
        (file := tmp_path / private.name).write_text(private.read_text().replace("ann@", "bob@"))
    more = {"edited": [], "added": [chats]}.get(change, [change])
    assert "other data" in finished(start(run, STEPS, *more, file=file, patch=as_a_later_release), 1)
