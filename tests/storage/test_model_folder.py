import torch

from fixtures import random_model
from megaplato.config import SampleLayout
from megaplato.objectives.building import build_network
from megaplato.storage import model_folder as folder
from megaplato.storage.model_folder import read_model, write_model


def test_a_model_in_several_files_loads_as_it_was(corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(folder, "FILE_BYTES", 20_000)
    stored = random_model(corpus.tokenizer, SampleLayout(max_knowledge=8), roles=3)
    write_model(stored, tmp_path / "model")
    loaded = read_model(tmp_path / "model")
    assert len([*tmp_path.glob("model/*.safetensors")]) > 3 and loaded.spec == stored.spec
    torch.testing.assert_close(build_network(loaded).state_dict(), build_network(stored).state_dict(), rtol=0, atol=0)
