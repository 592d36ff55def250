"""What holds for an export of any format: it gives nothing private away, and it costs none of the user's files."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from gguf_models import gguf_model

from chat_models import with_layout
from megaplato.errors import UserError
from megaplato.interop.exporting.export import export_model
from megaplato.storage.model_folder import read_model, write_model
from megaplato.text.tokenizers.chat import CONFIG_FILE

FORMATS = pytest.mark.parametrize("format_", ["megaplato", "hf", "gguf"])
RUN = {"replies": 9, "steps": 4, "tokens": 99, "validated_step": 2, "after": {"loss": 1.0, "perplexity": 2.718}}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return gguf_model("qwen2", tmp_path_factory.mktemp("source"))


def export(model, folder, format_, dtype=None, speaker=None):
    export_model(model, folder, format_, dtype, speaker)
    return folder


def content(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@FORMATS
@pytest.mark.parametrize("speaker", ["+44 7911 123456", "ann@example.org", "person 3fa9c1"])
def test_nothing_private_that_an_older_release_stored_is_exported(model, command, tmp_path, format_, speaker):
    """The last speaker is that release's hash of a phone number."""
    settings = json.loads(model.tokenizer.files[CONFIG_FILE])
    settings |= {"name_or_path": "/home/pauline/base", "vocab_file": "../pauline/vocab.json"}
    old = replace(
        with_layout(model, labels="names", speaker=speaker),
        tokenizer=type(model.tokenizer)(model.tokenizer.files | {CONFIG_FILE: json.dumps(settings).encode()}),
        history=({"source": "/home/someone/pauline"}, RUN | {"files": ["WhatsApp Chat with pauline.txt"]}),
    )
    write_model(replace(old, evaluator=old), stored := tmp_path / "pauline")
    code, _, errors = command("export", stored, "--format", format_, "--out", tmp_path / "pauline-out")
    assert code == 0 and "--speaker" in errors and speaker not in errors
    written = b"".join(content(tmp_path / "pauline-out").values())
    assert [each for each in (speaker[:8], "pauline", "WhatsApp", tmp_path.name) if each.encode() in written] == []
    assert read_model(stored).history == old.history


def test_a_private_speaker_can_be_replaced_and_cannot_be_asked_for(model, tmp_path):
    group = with_layout(model, labels="names", speaker="+44 7911 123456")
    assert read_model(export(group, tmp_path, "megaplato", speaker="Ann")).spec.sample_layout.speaker == "Ann"
    with pytest.raises(UserError, match="personal data"):
        export(group, tmp_path, "megaplato", speaker="+44 7911 123456")


def test_a_model_with_nothing_private_is_exported_as_it_is(model, tmp_path):
    model = replace(with_layout(model, labels="names", speaker="person 2"), history=({"source": "some/model"}, RUN))
    write_model(model, tmp_path / "stored")
    assert content(export(model, tmp_path / "out", "megaplato")) == content(tmp_path / "stored")


@pytest.mark.parametrize("source", ["some/model", None])
def test_the_card_names_a_source_on_the_hub_and_calls_no_perplexity_held_out(model, tmp_path, source):
    history = {"source": source}, RUN | {"chose_step": True}
    card = (export(replace(model, history=history), tmp_path, "hf") / "README.md").read_text()
    assert "Perplexity at step 2: 2.718" in card and "used to choose this step" in card and "held" not in card
    assert ('base_model: "some/model"' in card) == bool(source) and "licence" in card and "None" not in card


def test_a_speakers_control_characters_are_spelt_out_for_transformers(model, tmp_path):
    export(with_layout(model, labels="names", speaker="a\x1b\x7f\x9b\u202e"), tmp_path, "hf")
    for name in "README.md", "chat_template.jinja":
        assert "a\\u001b\\u007f\\u009b\\u202e" in (tmp_path / name).read_text()


@pytest.mark.parametrize(
    ("format_", "dtype", "value", "complaint"),
    [
        *((format_, "fp16", -7e4, "reaches 7e.04, .* --dtype bf16") for format_ in ("megaplato", "hf", "gguf")),
        ("gguf", "q8_0", 1e7, "would become infinite"),
        ("gguf", "q8_0", torch.nan, "NaN"),
    ],
)
def test_weights_that_the_type_cannot_hold_are_refused(model, tmp_path, format_, dtype, value, complaint):
    def read(name):
        tensor = model.weights(name).clone()
        if name == "blocks.1.up.weight":
            tensor[3, 5] = value
        return tensor

    with pytest.raises(UserError, match=complaint):
        export(replace(model, weights=read), tmp_path / "out", format_, dtype)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("format_", "name"),
    [
        *(("gguf", name) for name in ("README.md", "Modelfile", "model.gguf", "config.json", "notes.txt")),
        *(("hf", name) for name in ("README.md", "generation_config.json", "Modelfile", "model.gguf")),
    ],
)
def test_a_file_that_the_user_edited_or_added_is_not_lost(model, tmp_path, format_, name):
    with (export(model, tmp_path, format_) / name).open("ab") as file:
        file.write(b"mine")
    before = content(tmp_path)
    with pytest.raises(UserError, match=name):
        export(model, tmp_path, format_)
    assert content(tmp_path) == before
    (tmp_path / name).unlink()
    assert b"mine" not in content(export(model, tmp_path, format_)).get(name, b"")[-4:]


def test_an_edit_made_during_an_export_is_not_lost(model, tmp_path):
    def read(name):
        (tmp_path / "README.md").write_text("Mine.")
        return model.weights(name)

    with pytest.raises(UserError, match=r"README\.md"):
        export(replace(model, weights=read), export(model, tmp_path, "gguf"), "gguf")
    assert (tmp_path / "README.md").read_text() == "Mine."


def test_an_export_without_checksums_is_not_replaced(model, tmp_path):
    (export(model, tmp_path, "hf") / "export.json").write_text('{"format": "megaplato export", "version": 1}')
    with pytest.raises(UserError, match="earlier megaplato"):
        export(model, tmp_path, "hf")


def test_an_unedited_copy_gives_way_to_the_other_format(model, tmp_path):
    copy = shutil.copytree(export(model, tmp_path / "hf", "hf"), tmp_path / "copy", copy_function=shutil.copy)
    assert "Modelfile" not in content(copy)
    assert content(export(model, copy, "gguf")) == content(export(model, tmp_path / "gguf", "gguf"))


def test_a_tilde_that_the_shell_left_means_the_home_folder(chat_model, command, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    assert command("import", "hf", chat_model("qwen2")[0], "--out=~/model")[0] == 0
    assert command("export", tmp_path / "model", "--out=~/out")[0] == 0
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model", "out"]


@pytest.mark.parametrize("edit", ["limit", "checksums"])
def test_a_model_folder_with_an_edited_config_is_not_replaced(chat_model, command, tmp_path, edit):
    source, imported = chat_model("qwen2")
    path = shutil.copytree(imported, folder := tmp_path / "model") / "config.json"
    manifest = json.loads(path.read_text())
    if edit == "limit":
        manifest["spec"]["layout"]["max_context"] -= 1
    else:  # as after a change to the weights
        del manifest["crc32"]
    path.write_text(json.dumps(manifest))
    for arguments in ["export", imported], ["import", "hf", source]:
        code, _, errors = command(*arguments, "--out", folder)
        assert code == 1 and "You have edited" in errors and json.loads(path.read_text()) == manifest
    assert command("export", folder, "--dtype=bf16", "--out", folder)[0] == 0
    assert json.loads(path.read_text())["spec"] == manifest["spec"]
