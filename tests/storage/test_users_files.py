"""megaplato replaces only what it wrote, and a folder that it writes into stays the same folder."""

import os
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from fixtures import ROOT
from megaplato.data.corpus import CORPUS
from megaplato.errors import UserError
from megaplato.storage.model_folder import read_model, write_model

STORED = ROOT / "tests/stored/1"
CHATS = '[["Is the ferry late?", "Yes, it is."], ["Soup?", "With salt."]]'


def content_of(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(params=["prepare", "export"])
def write(request, command, tmp_path):
    """Writes a corpus or a model to a folder, and gives the exit code and the errors."""
    (tmp_path / "chats.json").write_text(CHATS)
    source = {"prepare": [tmp_path / "chats.json", "--tokenizer", STORED / "corpus"], "export": [STORED / "run"]}

    def run(out):
        code, _, errors = command(request.param, *source[request.param], "--out", out)
        return code, errors

    run.manifest = {"prepare": "corpus.json", "export": "config.json"}[request.param]
    return run


def test_prepare_does_not_delete_its_input(command, tmp_path):
    (tmp_path / "corpus.json").write_text(CHATS)
    code, _, errors = command("prepare", tmp_path / "corpus.json", "--out", tmp_path)
    assert code == 1 and "corpus.json" in errors and content_of(tmp_path) == {Path("corpus.json"): CHATS.encode()}


@pytest.mark.parametrize(
    "manifest", ['{"model_type": "bert"}', "not JSON", '{"format": "megaplato run", "version": 1}']
)
def test_files_that_only_have_our_names_are_not_replaced(write, tmp_path, manifest):
    (out := tmp_path / "out").joinpath("tokenizer").mkdir(parents=True)
    (out / write.manifest).write_text(manifest)
    (out / "tokenizer/vocab.txt").write_text("mine")
    before = content_of(out)
    assert write(out)[0] == 1 and content_of(out) == before


@pytest.mark.parametrize("name", ["tokenizer/notes.txt", "weights-mine.safetensors", "mine.samples"])
def test_a_users_file_inside_our_folder_is_not_lost(write, tmp_path, name):
    out = tmp_path / "out"
    assert write(out)[0] == 0
    (out / name).write_text("mine")
    code, errors = write(out)
    assert code == 1 and name in errors and (out / name).read_text() == "mine"


def test_a_folder_of_a_later_version_is_not_replaced(write, tmp_path):
    out = tmp_path / "out"
    assert write(out)[0] == 0
    (out / write.manifest).write_text((out / write.manifest).read_text().replace('"version": ', '"version": 9', 1))
    before = content_of(out)
    assert "Upgrade" in write(out)[1] and content_of(out) == before


def test_a_folder_whose_manifest_was_cut_short_can_be_written_again(write, tmp_path):
    out = tmp_path / "out"
    assert write(out)[0] == 0
    whole = content_of(out)
    os.truncate(out / write.manifest, 60)
    assert write(out)[0] == 0 and content_of(out) == whole


@pytest.mark.parametrize("lose", [Path.unlink, lambda path: path.write_text("")])
def test_a_folder_that_has_lost_its_manifest_is_kept_and_the_manifest_is_named(write, tmp_path, lose):
    out = tmp_path / "out"
    assert write(out)[0] == 0
    lose(out / write.manifest)
    before = content_of(out)
    code, errors = write(out)
    assert code == 1 and f"{write.manifest} is missing or" in " ".join(errors.split()) and content_of(out) == before


def test_the_folder_keeps_its_mode_and_stays_the_working_directory(write, tmp_path, monkeypatch):
    (out := tmp_path / "out").mkdir(0o700)
    monkeypatch.chdir(out)
    assert write(".")[0] == 0
    first = content_of(out)
    modes = {write.manifest: 0o600, "tokenizer": 0o700, "tokenizer/settings.json": 0o640}
    for name, mode in modes.items():
        Path(name).chmod(mode)
    assert write(".")[0] == 0
    assert out.stat().st_mode & 0o777 == 0o700 and {name: Path(name).stat().st_mode & 0o777 for name in modes} == modes
    assert content_of(Path()) == first and sorted(path.name for path in tmp_path.iterdir()) == ["chats.json", "out"]


def test_a_loop_of_links_is_named(write, tmp_path):
    (tmp_path / "loop").symlink_to("loop")
    code, errors = write(tmp_path / "loop")
    assert code == 1 and "symbolic links" in errors


KILLED_AT_A_RENAME = """
import os, pathlib, signal, sys
from megaplato.data.corpus import CORPUS

left, rename = int(sys.argv[1]), pathlib.Path.rename

def counted(*paths):
    global left
    left -= 1
    if left < 0:
        os.kill(os.getpid(), signal.SIGKILL)
    return rename(*paths)

pathlib.Path.rename = counted
with CORPUS.writing(pathlib.Path(sys.argv[2])) as new:
    (new / "tokens.bin").write_text("new")
    (new / "report.json").write_text("new")
    CORPUS.write_manifest(new, {"age": "new"})
"""


def test_a_kill_at_any_point_of_a_replacement_leaves_the_old_content_or_the_new(tmp_path):
    found = []
    for renames in range(20):
        with CORPUS.writing(out := tmp_path / str(renames)) as old:
            for name in "tokens.bin", "nodes.bin":
                (old / name).write_text("old")
            CORPUS.write_manifest(old, {"age": "old"})
        code = subprocess.run([sys.executable, "-c", KILLED_AT_A_RENAME, str(renames), out], timeout=60).returncode
        with CORPUS.parsing(out) as manifest:
            age = manifest["age"]
        files = {path.name: path.read_text() for path in out.glob("[tnr]*")}
        assert files == {"tokens.bin": age, "nodes.bin" if age == "old" else "report.json": age}
        found.append(age)
        if code != -signal.SIGKILL:
            break
    assert code == 0 and found[0] == "old" and found[1:] == ["new"] * 8


def test_a_file_that_was_added_after_such_a_kill_is_not_lost(command, new_run, tmp_path):
    shutil.copytree(STORED / "run/model", out := tmp_path / "out")
    shutil.copytree(STORED / "latent-run/model", out / ".megaplato-writing/ready")
    for name in "config.yaml", "tokenizer/notes.txt":
        (out / name).write_text("mine")
    before = content_of(out)
    assert "is a model" in new_run().refusal(f"run.dir={out}")
    assert "tokenizer/notes.txt" in command("score", out, STORED / "pair.tsv")[2]
    assert content_of(out).items() >= before.items()
    (out / "tokenizer/notes.txt").unlink()
    assert "posterior" in command("score", out, STORED / "pair.tsv")[1] and (out / "config.yaml").exists()


@pytest.mark.parametrize("exists", [False, True])
@pytest.mark.parametrize("name", ["tokens.bin", "notes.txt"])
def test_a_file_that_appears_while_writing_costs_neither_itself_nor_the_output(tmp_path, exists, name):
    out, message = tmp_path / "out", ""
    if exists:
        out.mkdir()
    try:
        with CORPUS.writing(out) as new:
            (new / "tokens.bin").write_text("new")
            CORPUS.write_manifest(new, {})
            out.mkdir(exist_ok=True)
            (out / name).write_text("mine")
    except UserError as error:
        message = str(error)
    (written,) = (path.parent for path in tmp_path.rglob("corpus.json"))
    assert (written / "tokens.bin").read_text() == "new" and (out / name).read_text() == "mine"
    assert written == out or str(written) in message


@pytest.mark.parametrize("name", ["curves.png", "profile/rank-0.json.gz", "run.json"])
def test_a_run_does_not_take_over_a_users_file(new_run, name):
    run = new_run()
    (run.folder / name).parent.mkdir(parents=True)
    (run.folder / name).write_text("mine")
    assert "would be lost" in run.refusal() and content_of(run.folder) == {Path(name): b"mine"}


def test_a_run_does_not_train_inside_its_starting_model(new_run, single):
    run = new_run()
    shutil.copytree(single.folder / "model", run.folder)
    assert "is a model" in run.refusal(f"init.path={run.folder}")
    assert content_of(run.folder) == content_of(single.folder / "model")


def test_a_run_that_was_trained_inside_a_model_answers_with_its_own_weights(command, tmp_path):
    shutil.copytree(STORED / "run/model", tmp_path / "both")
    shutil.copytree(STORED / "latent-run", tmp_path / "both", dirs_exist_ok=True)
    assert "posterior" in command("score", tmp_path / "both", STORED / "pair.tsv")[1]


def test_running_a_finished_run_again_keeps_a_model_that_the_user_put_there(new_run, single, command):
    run = new_run()
    shutil.copytree(single.folder, run.folder)
    last = content_of(run.folder / "model")
    assert not list(run.train().folder.glob("earlier-model-*"))
    assert command("export", run.checkpoints.path(3), "--out", run.folder / "model")[0] == 0
    chosen = content_of(run.folder / "model")
    assert "earlier-model-1" in run.train().output
    assert content_of(run.folder / "earlier-model-1") == chosen != last == content_of(run.folder / "model")


def test_running_a_finished_run_again_keeps_a_model_with_one_changed_tensor(new_run, single):
    run, model = new_run(), read_model(single.folder / "model")
    shutil.copytree(single.folder, run.folder)
    write_model(replace(model, weights=lambda name: model.read(name) + (name == "head.bias")), run.folder / "model")
    changed = content_of(run.folder / "model")
    assert content_of(run.train().folder / "earlier-model-1") == changed


@pytest.mark.parametrize(
    "change", [lambda model: (model / "README.md").touch(), lambda model: (model / "config.json").unlink()]
)
def test_a_run_trains_on_and_sets_aside_a_model_with_a_file_more_or_less(new_run, single, change):
    run = new_run()
    shutil.copytree(single.folder, run.folder)
    change(run.folder / "model")
    changed = content_of(run.folder / "model")
    assert content_of(run.train("train.steps=7").folder / "earlier-model-1") == changed


def test_a_run_that_has_lost_its_manifest_resumes_as_the_message_says(new_run, single):
    run, moved = new_run(), new_run()
    shutil.copytree(single.folder, run.folder)
    (run.folder / "run.json").unlink()
    assert "move checkpoints/ into an empty folder" in run.refusal("train.steps=7")
    moved.folder.mkdir()
    (run.folder / "checkpoints").rename(moved.folder / "checkpoints")
    assert "Resuming after step 6" in moved.train("train.steps=7").output


def test_an_old_checkpoint_with_a_users_file_is_not_pruned(new_run, single):
    run = new_run()
    shutil.copytree(single.folder, run.folder)
    (run.checkpoints.path(3) / "notes.txt").write_text("mine")
    assert "notes.txt" in run.train("train.steps=9", "checkpoint.keep=1").output
    assert run.checkpoints.steps() == [3, 9]


@pytest.mark.parametrize("stray", ["", "{}", '{"note": "lr was too high"}', "# a remark", "[1]", '{"step": "x"}'])
def test_a_stray_line_in_the_metrics_loses_nothing(new_run, single, stray):
    run = new_run()
    shutil.copytree(single.folder, run.folder)
    first, *rest = (run.folder / "metrics.jsonl").read_text().splitlines()
    (run.folder / "metrics.jsonl").write_text("\n".join([first, stray, *rest, '{"step": 7, "train/lo']))
    run.train("train.steps=7")
    *kept, new = (run.folder / "metrics.jsonl").read_text().splitlines()
    assert kept == [*filter(None, [first, stray, *rest])] and new.startswith('{"step": 7, "train/loss"')


def test_a_folder_whose_name_is_not_utf_8(new_run, command):
    run = new_run()
    folder = run.folder / os.fsdecode(b"caf\xe9")
    job = run.start(f"run.dir={folder}", "train.steps=1")
    assert job.wait() == [0], job.output
    assert command("export", folder, "--out", folder / "exported")[0] == 0
    assert "link to it" in command("score", folder / "exported", STORED / "pair.tsv")[2]
    (run.folder / "link").symlink_to(folder / "exported")
    assert command("score", run.folder / "link", STORED / "pair.tsv")[0] == 0
