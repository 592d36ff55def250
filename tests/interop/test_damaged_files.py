"""A damaged or hand-edited file gets one message that names it. A traceback would fail these tests."""

import json
import shutil

import pytest
import torch
from small_models import FILES_OF, pickled

from fixtures import REFERENCE, reference_json


@pytest.fixture
def import_hf(command, tmp_path):
    """Imports a small model, with some of its files replaced and some keys of its config edited."""

    def run(family, replaced, **edits):
        files = FILES_OF[family]()
        files["config.json"] = json.dumps(json.loads(files["config.json"]) | edits).encode()
        for name, content in (files | replaced).items():
            (tmp_path / name).write_bytes(content)
        code, _, errors = command("import", "hf", tmp_path, "--out", tmp_path / "model")
        return code, errors

    return run


@pytest.mark.parametrize(
    ("family", "file", "content"),
    [
        pytest.param("bert", "config.json", b"[1]", id="a list"),
        pytest.param("bert", "config.json", b'{"model_type": "bert",}', id="a trailing comma"),
        pytest.param("bert", "config.json", b'{"model_type": "b\xe9rt"}', id="Latin-1"),
        pytest.param("bert", "config.json", b'{"model_type": "bert"}', id="no sizes"),
        pytest.param("bert", "config.json", b"{}", id="no type"),
        pytest.param("bert", "tokenizer_config.json", b"null", id="null"),
        pytest.param("bert", "tokenizer_config.json", b'{"do_lower_case": "no"}', id="a word for a flag"),
        pytest.param("bert", "tokenizer.json", b"\xff", id="not UTF-8"),
        pytest.param("gpt2", "tokenizer.json", b"{}", id="no tokenizer"),
        pytest.param("bert", "vocab.txt", b"soup\n", id="no special tokens"),
        pytest.param("gpt2", "vocab.json", b"[", id="half a vocabulary"),
        pytest.param("gpt2", "merges.txt", b"a b c\n", id="a wrong merge"),
        pytest.param("gpt2", "model.safetensors", b"", id="empty safetensors"),
        pytest.param("gpt2", "pytorch_model.bin", b"", id="an empty pickle"),
        pytest.param("gpt2", "pytorch_model.bin", pickled([torch.ones(1)]), id="a list of tensors"),
        pytest.param("gpt2", "pytorch_model.bin", pickled({"epoch": 3, "model": {}}), id="a trainer's state"),
    ],
)
def test_a_damaged_hugging_face_file_is_named(import_hf, family, file, content):
    code, errors = import_hf(family, {file: content})
    assert code == 1 and file in errors


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("bert", "model_type", ["bert"]),
        ("bert", "hidden_size", "wide"),
        ("bert", "hidden_size", 1e30),
        ("bert", "num_hidden_layers", None),
        ("bert", "num_attention_heads", 3),
        ("bert", "type_vocab_size", 1),
        ("gpt2", "n_head", 0),
        ("gpt2", "n_layer", -1),
        ("gpt2", "n_inner", [64]),
        ("gpt2", "n_positions", 2.5),
    ],
)
def test_a_wrong_value_in_a_hugging_face_config_is_named(import_hf, family, key, value):
    code, errors = import_hf(family, {}, **{key: value})
    assert code == 1 and key in errors and "config.json" in errors


@pytest.mark.parametrize(("family", "key"), [("bert", "num_hidden_layers"), ("gpt2", "n_layer")])
def test_layers_that_the_config_leaves_out_get_a_warning(import_hf, family, key):
    assert "warning: " not in import_hf(family, {})[1]
    code, errors = import_hf(family, {}, **{key: 1})
    assert code == 0 and "warning: The weights have more layers" in errors


@pytest.fixture
def import_knover(command, tmp_path):
    """Imports the reference latent model, with one of its files replaced."""

    def run(file, content):
        for path in "latent/config.json", "spm.model", "vocab.txt":
            shutil.copy(REFERENCE / path, tmp_path)
        (tmp_path / "specials.txt").touch()
        (tmp_path / file).write_bytes(content)
        code, _, errors = command(
            *("import", "knover", REFERENCE / "latent/checkpoint", "--out", tmp_path / "model"),
            *("--config", tmp_path / "config.json", "--spm", tmp_path / "spm.model", "--vocab", tmp_path / "vocab.txt"),
            *("--option=max_src_len=48", "--option=max_tgt_len=24", f"--option=specials_path={tmp_path}/specials.txt"),
        )
        return code, errors.rpartition("error: ")[2]

    return run


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("specials.txt", b"[caf\xe9]\n"),
        ("config.json", b"3"),
        ("config.json", b"{"),
        ("vocab.txt", b""),
        ("vocab.txt", b"\xff\n"),
        ("spm.model", b""),
        ("spm.model", b"not a model"),
    ],
)
def test_a_damaged_knover_file_is_named(import_knover, file, content):
    code, message = import_knover(file, content)
    assert code == 1 and file in message


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("inner_hidden_size", "wide"),
        ("hidden_size", -32),
        ("hidden_size", float("inf")),
        ("num_hidden_layers", 10**6),
        ("latent_type_size", -1),
        ("num_attention_heads", 5),
    ],
)
@pytest.mark.timeout(30)
def test_a_wrong_value_in_a_knover_config_is_named(import_knover, key, value):
    config = reference_json("latent/config.json") | {key: value}
    code, message = import_knover("config.json", json.dumps(config).encode())
    assert code == 1 and key in message and "config.json" in message
