"""`megaplato finetune`, and what it relies on: the first validation, patience, and the best weights."""

import json
import os
import re
import shutil
import weakref
from itertools import islice

import pytest
import torch

from jobs import Run, assert_close, assert_identical, finished, wait_until
from megaplato.data.corpus import Corpus
from megaplato.engine.engine import Engine
from megaplato.inference import responder
from megaplato.ingest.chitchat import read_chitchat
from megaplato.storage.locate import open_checkpoint, open_model
from megaplato.storage.tensors import ShardFileContent
from megaplato.text.message import Message
from megaplato.training.finetuning.fitting import validation_interval
from probes import after

OVERFITTING = "train.lr=0.03", "train.epochs=40", "valid.every=2", "train.batch_tokens=700"


@pytest.fixture(scope="module")
def tuned(start, tmp_path_factory):
    run = Run(None, tmp_path_factory.mktemp("tuned") / "a run's ${folder}")
    run.output = finished(start(run.folder))
    return run


@pytest.mark.parametrize("epochs", [1, 2])
def test_validations_are_spread_over_the_run_and_none_comes_just_before_the_last(epochs):
    for steps in range(24 * epochs, 2000):
        every = validation_interval(steps, steps / epochs)
        *earlier, last_but_one = range(0, steps, every)
        assert 1 <= len(earlier) < 8 and every >= 10 and steps - last_but_one > every / 3


def test_it_says_what_it_learns_what_it_chose_and_what_has_changed(tuned):
    assert re.search(r"Training on \d+ replies, by assistant 100%", tuned.output)
    assert re.search(r"train.batch_tokens=\d+ train.epochs=\d .*train.lr=0.001 train.warmup=\d", tuned.output)
    first, *later = (line for line in tuned.metrics() if "valid/loss" in line)
    least = min(line["valid/perplexity"] for line in later)
    assert first["step"] == 0 and least < first["valid/perplexity"]
    questions = (
        "Does it predict and sound like the held-out replies?",
        "What has it forgotten?",
        "What has it memorised?",
    )
    assert tuple(line for line in tuned.output.splitlines() if re.fullmatch(r"\S.*\?", line)) == questions
    assert tuned.output.count("  after:") == 3 and "used to choose" not in tuned.output
    assert tuned.output.endswith("--format gguf --out FOLDER\n")


@pytest.mark.parallel
def test_a_killed_run_resumes_bit_for_bit(start, tuned, tmp_path):
    run = Run(None, tmp_path)
    job = start(tmp_path)
    job.freeze_when(lambda: bool(run.checkpoints.steps()))
    job.kill()
    wait_until(lambda: not any(each.is_alive() for each in job.processes))
    assert "Resuming after" in finished(start(tmp_path))
    assert_identical(run, tuned)


@pytest.mark.parallel
@pytest.mark.parametrize("file", ["state.json", "*.bin"])
def test_a_damaged_checkpoint_is_passed_over_once(start, tuned, tmp_path, file):
    run = Run(None, shutil.copytree(tuned.folder, tmp_path / "run"))
    last = run.checkpoints.steps()[-1]
    later = shutil.copytree(run.checkpoints.path(last), run.checkpoints.path(last + 1))
    next(later.glob(file)).write_text("{}")
    assert finished(start(run.folder)).count("is damaged, and is skipped") == 1
    assert_identical(run, tuned)


@pytest.mark.parallel
def test_a_run_whose_checkpoints_are_all_damaged_keeps_its_corpus(start, tuned, chats, tmp_path):
    run = Run(None, shutil.copytree(tuned.folder, tmp_path / "run"))
    for step in run.checkpoints.steps():
        (run.checkpoints.path(step) / "state.json").write_text("{}")
    (tmp_path / "more.jsonl").write_text(chats.read_text().partition("\n")[2])
    assert "Every checkpoint" in finished(start(run.folder, file=tmp_path / "more.jsonl"), 1)
    assert Corpus(run.folder / "corpus").fingerprint == Corpus(tuned.folder / "corpus").fingerprint


def tell_of_copies(monkeypatch, rank):
    after(monkeypatch, ShardFileContent, "copy_to_host", lambda *_: os.write(1, b"copied to the host\n"))


@pytest.mark.parametrize(("settings", "copies"), [((), 0), (("checkpoint.background=true",), 1)])
def test_on_a_cpu_a_save_takes_no_more_memory_unless_asked(start, tmp_path, settings, copies):
    output = finished(start(tmp_path, "train.steps=2", *settings, patch=tell_of_copies))
    assert "Saved step 1." in output and output.count("copied to the host") == copies


def test_skipped_samples_are_told_once(start, tmp_path):
    narrow = "data.style=plato2", "data.max_context=20", "data.max_response=8", "data.max_knowledge=0"
    output = finished(start(tmp_path, "train.steps=1", *narrow))
    assert output.count("of the train samples are skipped") == 1 and "only the beginning is trained on" in output


def test_a_refusal_leaves_the_users_path_as_it_is(start, tmp_path):
    (tmp_path / "run.dir").mkdir()
    (tmp_path / "run.dir/config.yaml").write_text("mine")
    assert f"{tmp_path / 'run.dir'} is not a run folder" in finished(start(tmp_path / "run.dir"), 1)


def test_a_finished_run_takes_no_other_settings_data_or_model(start, tuned, chats, chat_model, tmp_path):
    run = Run(None, shutil.copytree(tuned.folder, tmp_path / "run"))
    moved = shutil.copytree(chat_model("qwen2")[0], tmp_path / "moved")
    output = finished(start(run.folder, source=moved))
    assert "Measuring" not in output and re.search("bits per byte.*", tuned.output)[0] in output
    assert "With finetune, run.dir is --out." in finished(start(run.folder, "data.max_context=100"), 1)
    output = finished(start(run.folder, "train.lr=0.1"), 1)
    assert "Nothing was trained" in output and "train.lr was 0.001" in output and "memorised" not in output
    (tmp_path / "more.jsonl").write_text(chats.read_text().partition("\n")[2])
    assert "begun with other data" in finished(start(run.folder, file=tmp_path / "more.jsonl"), 1)
    assert "did not start from" in finished(start(run.folder, source=chat_model("qwen3")[0]), 1)
    assert "would replace" in finished(start(run.folder, source=run.folder), 1)
    assert_identical(run, tuned)
    assert not list(run.folder.glob("earlier-model*"))


def test_a_run_that_is_made_longer_keeps_its_other_choices(start, tuned, tmp_path):
    folder = shutil.copytree(tuned.folder, tmp_path / "run")
    changed = re.findall(r"Changed since the checkpoint: ([\w.]+)", finished(start(folder, "train.epochs=12")))
    assert {key for key in changed if key.startswith(("train.", "valid."))} == {"train.epochs"}
    assert "train.epochs=12" in finished(start(folder))


def test_a_run_keeps_the_keys_that_it_was_given(start, tmp_path):
    given = "train.weight_decay=0.1", "valid.patience=null", "valid.samples=null", "checkpoint.keep=5"
    finished(start(tmp_path, "train.steps=3", *given))
    changed = re.findall(r"Changed since the checkpoint: ([\w.]+)", finished(start(tmp_path, "train.steps=4")))
    assert changed == ["train.steps"] and Run(None, tmp_path).checkpoints.steps() == [1, 2, 3, 4]


def test_a_validation_on_training_data_is_told(start, tuned, chats, tmp_path):
    told, output = "replies are in the training data", finished(start(tmp_path, "--valid", chats, "train.steps=1"))
    assert f"100% of the validation {told}" in output and told not in tuned.output
    assert "used to choose" in output and not re.search("held.out", output[output.index("Does it predict") :])


def tell_what_each_load_finds(monkeypatch, rank):
    engines, is_emptied = weakref.WeakSet(), []
    after(monkeypatch, Engine, "__init__", lambda engine, *_: engines.add(engine))
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: is_emptied.append(not engines))
    after(monkeypatch, responder, "load", lambda *_: os.write(1, f"emptied: {is_emptied.pop()}\n".encode()))


def test_the_report_loads_each_model_after_the_engine_is_freed_and_the_cache_emptied(start, tmp_path):
    job = start(tmp_path, "train.steps=1", "data.replay=0", patch=tell_what_each_load_finds)
    assert finished(job).count("emptied: True") == 2


def test_a_model_that_got_worse_is_not_recommended(start, tuned, tmp_path, command):
    output = finished(start(tmp_path / "run", "train.lr=30", "train.steps=2"))
    assert "no better than" in command("export", tmp_path / "run", "--out", tmp_path / "model")[2]
    assert "no better than" not in command("export", tuned.folder, "--out", tmp_path / "model")[2]
    assert "is the better model" in output and "megaplato chat" not in output


def test_a_users_own_corpus_is_not_replaced(start, tuned, tmp_path):
    shutil.copytree(tuned.folder / "corpus", tmp_path / "corpus")
    assert "its corpus would be lost" in finished(start(tmp_path), 1)


def test_the_source_is_no_place_for_the_run(start, chat_model, tmp_path):
    source = shutil.copytree(chat_model("qwen2")[0], tmp_path / "source")
    files = sorted(source.iterdir())
    assert "holds a model" in finished(start(source, source=source), 1) and sorted(source.iterdir()) == files


@pytest.mark.parallel
def test_next_weeks_group_starts_from_the_result(start, tuned, tmp_path, command):
    texts = [message.text[:40] for message in islice(read_chitchat(), 80)]
    names = "Ann", "${Bob}", "Cy", "${Bob}"
    messages = (
        Message(str(n // 4), str(n), str(n - 1) if n % 4 else None, names[n % 4], text) for n, text in enumerate(texts)
    )
    (tmp_path / "group.jsonl").write_text("\n".join(message.to_json() for message in messages))
    output = finished(start(tmp_path / "run", "train.steps=2", file=tmp_path / "group.jsonl", source=tuned.folder))
    assert "It speaks as ${Bob}" in output
    only_cy = "--target-speaker=Cy", "data.labels=names", "train.steps=1"
    later = start(tmp_path / "later", *only_cy, file=tmp_path / "group.jsonl", source=tmp_path / "run")
    assert "data.speaker was ${Bob} and is now Cy" in finished(later)
    without_names = "data.style=plato2", "train.steps=1"
    flat = start(tmp_path / "flat", *without_names, file=tmp_path / "group.jsonl", source=tmp_path / "run")
    assert "It speaks as" not in finished(flat)
    assert "does not apply" in command("export", tmp_path / "flat", "--speaker=Cy", "--out", tmp_path / "model")[2]
    assert command("train", "+experiment=finetune", f"init.path={tmp_path / 'run'}", "--help")[0] == 0
    assert command("export", tmp_path / "run", "--format=hf", "--speaker=Cy", "--out", tmp_path / "hf")[0] == 0
    first, second = (entry for entry in open_model(tmp_path / "run").history if "steps" in entry)
    assert second["steps"] == 2 and ".jsonl" not in json.dumps([first, second])


def assert_same_weights(one, other):
    torch.testing.assert_close(
        *({name: each.read(name) for name in each.shapes} for each in (one, other)), rtol=0, atol=0
    )


def test_it_stops_when_validation_stalls_and_keeps_the_best(start, tmp_path, command):
    run = Run(None, tmp_path / "run")
    assert "has not improved since" in finished(start(run.folder, *OVERFITTING))
    best = min((line for line in run.metrics()[1:] if "valid/loss" in line), key=lambda line: line["valid/loss"])
    assert run.checkpoints.steps() == [best["step"], best["step"] + 3 * 2]
    assert command("export", run.folder, "--out", tmp_path / "model")[0] == 0
    for folder in run.folder, tmp_path / "model":
        assert_same_weights(open_model(folder), open_checkpoint(run.checkpoints.path(best["step"])))


def test_any_run_tells_of_a_better_checkpoint_and_export_takes_it(new_run, command, tmp_path):
    run = new_run().train("train.steps=3").train("train.lr=3")
    assert f"export {run.folder} --best" in run.output
    for step, options in (3, ["--best"]), (6, []):
        assert command("export", run.folder, *options, "--out", tmp_path / "model")[0] == 0
        assert_same_weights(open_model(tmp_path / "model"), open_checkpoint(run.checkpoints.path(step)))
        assert open_model(tmp_path / "model").history[-1].get("chose_step", False) == bool(options)
    assert "needs a run folder" in command("export", tmp_path / "model", "--best", "--out", tmp_path / "other")[2]
    assert "Nothing was trained" in run.refusal("train.lr=1e-3")


@pytest.mark.parallel
def test_several_ranks_follow_one(start, tmp_path):
    runs = [Run(None, tmp_path / str(ranks)) for ranks in (2, 1)]
    for run, ranks in zip(runs, (2, 1), strict=True):
        settings = "train.steps=4", "train.adam_eps=1e-5", "train.precision=fp32"
        assert finished(start(run.folder, *settings, ranks=ranks)).count("What has it memorised?") == 1
    assert_close(*runs)


@pytest.mark.parametrize(
    ("argument", "complaint"),
    [
        ("train.rl=1", "Did you mean"),
        ("run.dir=x", "Give --out"),
        ("train.lr=-1", "must be a"),
        ("train.epochs", "write train.epochs=VALUE"),
        ("lost.csv", "No such"),
    ],
)
def test_a_mistake_is_told_before_anything_is_made(start, tmp_path, argument, complaint):
    assert complaint in finished(start(tmp_path / "run", argument), 1) and not (tmp_path / "run").exists()
