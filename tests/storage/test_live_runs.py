"""Reading a run that is still training, and so prunes its checkpoints."""

import shutil

import pytest

from fixtures import ROOT
from megaplato.storage import checkpoint, series

STORED = ROOT / "tests/stored/1"


@pytest.fixture
def live(tmp_path):
    shutil.copytree(STORED / "latent-run", tmp_path / "run", ignore=shutil.ignore_patterns("model"))
    return tmp_path / "run"


def save_and_prune(run):
    old, new = (run / f"checkpoints/step-0000000{step}" for step in (2, 3))
    if old.exists():
        shutil.copytree(old, new)
        shutil.rmtree(old)


def before(monkeypatch, owner, name, action):
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given: (action(), original(*given))[1])


@pytest.mark.parametrize("verb", ["evaluate", "generate", "score"])
def test_a_command_opens_and_hashes_its_checkpoint_once(live, command, monkeypatch, verb):
    hashed = []
    before(monkeypatch, checkpoint, "_checksums", lambda: hashed.append(1))
    assert command(verb, live, STORED / "pair.tsv")[0] == 0 and len(hashed) == 1


@pytest.mark.parametrize("moment", ["listed", "hashing", "verified", "opened"])
def test_an_export_survives_the_pruning_of_its_checkpoint(live, command, monkeypatch, tmp_path, moment):
    owner, name = {
        "listed": (series, "find_damage"),
        "hashing": (checkpoint, "_checksums"),
        "verified": (checkpoint, "read_state"),
        "opened": (checkpoint.Shard, "of_whole"),
    }[moment]
    assert command("export", live, "--out", tmp_path / "expected")[0] == 0
    before(monkeypatch, owner, name, lambda: save_and_prune(live))
    code, _, errors = command("export", live, "--out", tmp_path / "model")
    assert code == 0 and "damaged" not in errors and not (live / "checkpoints/step-00000002").exists()
    assert len({(tmp_path / name / "weights-00001.safetensors").read_bytes() for name in ("model", "expected")}) == 1


def test_a_named_checkpoint_that_is_pruned_says_so(live, command, monkeypatch, tmp_path):
    before(monkeypatch, checkpoint, "_checksums", lambda: save_and_prune(live))
    code, _, errors = command("export", live / "checkpoints/step-00000002", "--out", tmp_path / "model")
    assert code == 1 and "pruned" in errors and not (tmp_path / "model").exists()
