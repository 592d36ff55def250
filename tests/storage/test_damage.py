"""Damage to a model or a corpus is named, whether or not the folder has checksums."""

import hashlib
import json
import shutil
from functools import partial

import numpy as np
import pytest

from fixtures import ROOT
from jobs import Run
from megaplato.config import SampleLayout
from megaplato.data.mixture import Mixture

STORED = ROOT / "tests/stored/1"


def wipe(path, start=0, length=None):
    content = bytearray(path.read_bytes())
    content[start : start + length if length else None] = bytes(length or len(content) - start)
    path.write_bytes(content)


def wipe_tensors(folder):
    path = folder / "weights-00001.safetensors"
    wipe(path, 8 + int.from_bytes(path.read_bytes()[:8], "little"))


def edit(path, key, value):
    """`key` is dotted, and a value of ... deletes it."""
    manifest = section = json.loads(path.read_text())
    *sections, name = key.split(".")
    for each in sections:
        section = section[each]
    section[name] = value
    if value is ...:
        del section[name]
    path.write_text(json.dumps(manifest))


@pytest.fixture(params=["released", "new"])
def model(request, command, tmp_path):
    if request.param == "released":
        return shutil.copytree(STORED / "latent-run/model", tmp_path / "model")
    assert command("export", STORED / "latent-run", "--out", tmp_path / "model")[0] == 0
    return tmp_path / "model"


@pytest.fixture
def refusal(command):
    def score(model):
        code, output, errors = command("score", model, STORED / "pair.tsv")
        assert (code, output) == (1, "")
        return errors

    return score


def test_an_evaluator_that_has_lost_its_manifest(model, refusal):
    shutil.copytree(STORED / "latent-run/model", model / "evaluator")
    (model / "evaluator/config.json").unlink()
    assert "evaluator is not a model: it has no config.json" in " ".join(refusal(model).split())


def test_a_model_that_has_lost_its_manifest(refusal, tmp_path):
    """Its run does not answer with a checkpoint instead, whose weights may be others."""
    run = shutil.copytree(STORED / "latent-run", tmp_path / "run")
    (run / "model/config.json").unlink()
    for given in run, run / "model":
        assert "model is not a model: it has no config.json" in " ".join(refusal(given).split())


def test_wiped_weights(model, refusal):
    wipe_tensors(model)
    assert "weights-00001.safetensors is damaged" in refusal(model)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("spec.layers", 1),
        ("spec.layers", 3),
        ("spec.layers", "2"),
        ("spec.heads", 0),
        ("spec.heads", 3),
        ("spec.roles", 0),
        ("spec.architecture", "llama"),
        ("spec.objective.name", "generation"),
        ("spec.objective.name", "other"),
        ("spec.layout.max_context", 4000),
        ("spec.layout.max_turns", -1),
        ("spec.layout.style", "other"),
        ("spec.layout", ...),
        ("spec", None),
        ("weights", []),
    ],
)
def test_an_edited_config(model, refusal, key, value):
    edit(model / "config.json", key, value)
    assert "edit" in refusal(model)


@pytest.mark.parametrize("model", ["new"], indirect=True)
class TestWhatOnlyChecksumsShow:
    def test_a_few_bytes(self, model, refusal, command):
        path = model / "weights-00001.safetensors"
        wipe(path, path.stat().st_size - 12, 4)
        assert "does not match its checksum" in refusal(model)
        edit(model / "config.json", "crc32", ...)  # as that message offers
        assert command("score", model, STORED / "pair.tsv")[0] == 0

    @pytest.mark.parametrize(("key", "value"), [("spec.heads", 4), ("spec.layout.position_style", "relative")])
    def test_an_edit_that_changes_no_shape(self, model, refusal, key, value):
        edit(model / "config.json", key, value)
        assert f"is now {value}" in refusal(model)

    def test_another_tokenizer_of_the_same_size(self, model, refusal, command, tmp_path):
        (tmp_path / "chat").write_text(
            "the quick brown fox jumps over the lazy dog __eou__ pack my box with jugs __eou__"
        )
        assert command("prepare", tmp_path / "chat", "--vocab-size", 300, "--out", tmp_path / "other")[0] == 0
        shutil.copytree(tmp_path / "other/tokenizer", model / "tokenizer", dirs_exist_ok=True)
        assert "not the model's own." in refusal(model)


def test_a_shorter_context_is_a_fair_edit(model, command):
    edit(model / "config.json", "spec.layout.max_context", 30)
    assert command("score", model, STORED / "pair.tsv")[0] == 0


def test_another_tokenizer_in_a_model(model, refusal, corpus_path):
    shutil.copytree(corpus_path / "tokenizer", model / "tokenizer", dirs_exist_ok=True)
    assert "not the model's own" in refusal(model)


@pytest.fixture(params=["without checksums", "with checksums"])
def copied(request, corpus_path, tmp_path):
    folder = shutil.copytree(corpus_path, tmp_path / "corpus")
    if request.param == "without checksums":  # as release b8d82fb wrote it
        manifest = json.loads((folder / "corpus.json").read_text())
        kept = {key: value for key, value in manifest.items() if key not in ("checksums", "tokenizer")}
        (folder / "corpus.json").write_text(json.dumps(kept))
        (folder / "checksums.bin").unlink(missing_ok=True)
    return folder


@pytest.mark.parametrize("name", ["tokens.bin", "nodes.bin", "train.samples"])
def test_a_few_wiped_bytes_in_a_corpus(copied, name):
    wipe(copied / name, 5000, 40)
    assert "is damaged" in Run(copied, copied.parent / "run").refusal()


def test_another_tokenizer_in_a_corpus(copied):
    shutil.copytree(STORED / "corpus/tokenizer", copied / "tokenizer", dirs_exist_ok=True)
    assert "tokenizer" in Run(copied, copied.parent / "run").refusal()


@pytest.mark.parametrize(("key", "value"), [("samples", ...), ("samples", {}), ("tokens", None), ("part", [1])])
def test_an_edited_corpus_manifest(command, tmp_path, key, value):
    edit(shutil.copytree(STORED / "corpus", tmp_path / "corpus") / "corpus.json", key, value)
    code, _, errors = command("evaluate", STORED / "run", tmp_path / "corpus")
    assert code == 1 and "corpus.json is damaged" in errors


def test_an_edited_run_manifest(new_run, single):
    run = new_run()
    edit(shutil.copytree(single.folder, run.folder) / "run.json", "id", ...)
    assert "run.json is damaged" in run.refusal()


def treat_corpora_as_large(spot_checks, monkeypatch, rank):
    monkeypatch.setattr("megaplato.data.mixture.BYTES_CHECKED_AT_ONCE", 0)
    monkeypatch.setattr("megaplato.data.corpus._SPOT_CHECKS", spot_checks)


@pytest.mark.parallel
def test_a_large_corpus_is_checked_as_it_is_read_and_the_run_saves(copied):
    """Only the rank that builds a sample reads its tokens, and the other must stop with it."""
    sound = (copied / "tokens.bin").read_bytes()
    corpus = Mixture.open(str(copied))
    replies = corpus.keys("train", corpus.order("train", np.arange(8, 20), seed=0))
    reply = replies[corpus.lengths(replies, SampleLayout(64, 24)) > 0][0]  # of one of the first few steps
    page = int(corpus.corpora[0].nodes["start"][reply]) * 2 // 4096
    wipe(copied / "tokens.bin", page * 4096, 4096)
    run, patch = Run(copied, copied.parent / "run"), partial(treat_corpora_as_large, 1)
    settings = "train.steps=30", "train.batch_tokens=88", "valid.every=30", "checkpoint.every=30"
    assert f"tokens.bin is damaged near byte {page * 4096:,}" in run.refusal(*settings, ranks=2, patch=patch)
    assert run.checkpoints.steps() == [run.logged_steps()]
    (copied / "tokens.bin").write_bytes(sound)
    assert "Resuming" in run.train(*settings, f"train.steps={run.logged_steps() + 1}").output


@pytest.mark.parametrize("name", ["tokens.bin", "nodes.bin", "train.samples"])
def test_a_wiped_file_of_a_large_corpus_is_found_at_once(copied, name):
    wipe(copied / name)
    run = Run(copied, copied.parent / "run")
    assert f"{name} is damaged" in run.refusal(patch=partial(treat_corpora_as_large, 16)) and not run.folder.exists()


def test_opening_a_huge_corpus_reads_a_few_pages(copied, monkeypatch):
    from megaplato.data.checked_files import CheckedFile
    from megaplato.data.corpus import Corpus

    read = []
    monkeypatch.setattr(CheckedFile, "_is_intact", lambda _, page: read.append(page) or True)
    manifest = json.loads((copied / "corpus.json").read_text())
    added_pages = 2**24  # 64 GB, in a sparse file
    edit(copied / "corpus.json", "tokens", manifest["tokens"] + 2048 * added_pages)
    for name, bytes_a_page in ("tokens.bin", 4096), ("checksums.bin", 4):
        with (copied / name).open("ab") as file:
            file.truncate(file.tell() + bytes_a_page * added_pages)
    corpus = Corpus(copied)
    (copied / "tokens.bin").unlink()
    assert len(read) <= 5 * 16 and np.max(read) > added_pages / 2 and len(corpus.tokens) > 2**35


def test_a_checkpoint_that_python_3_13_wrote(command, tmp_path):
    """Its index names the class of a path otherwise."""
    folder = shutil.copytree(STORED / "run/checkpoints/step-00000002", tmp_path / "checkpoint")
    index = (folder / ".metadata").read_bytes()
    assert index[2:3] == b"\x95" and index.count(b"\x8c\x07pathlib") == 1  # one frame, whose header can go
    index = index[:2] + index[11:].replace(b"\x8c\x07pathlib", b"\x8c\x0epathlib._local")
    (folder / ".metadata").write_bytes(index)
    manifest = json.loads((folder / "checkpoint.json").read_text())
    manifest["sha256"][".metadata"] = hashlib.sha256(index).hexdigest()
    (folder / "checkpoint.json").write_text(json.dumps(manifest))
    assert command("export", folder, "--out", tmp_path / "model")[0] == 0
