"""Exports of wrapped models and of adapters, in transformers and PEFT."""

import json
import shutil
import warnings
from dataclasses import replace
from functools import cache

import pytest
import torch
from safetensors.torch import load_file

from chat_models import MESSAGES, our_sample
from megaplato.errors import UserError
from megaplato.interop.exporting import hf
from megaplato.interop.exporting.export import export_model
from megaplato.interop.hugging_face import open_hugging_face
from megaplato.model.wrapped.quantising import has_bitsandbytes
from megaplato.storage.bases import merged, with_adapter
from megaplato.storage.model_folder import read_model, write_model
from peft_models import assert_scores_alike, import_peft, random_adapter, update
from wrapped_models import FAMILIES, MULTIMODAL, save_wrapped, their_model

_QUICK = "qwen3-moe", "gpt2"
SOURCES = pytest.mark.parametrize(
    ("family", "changed"),
    [
        *(
            pytest.param(name, {}, marks=() if name in _QUICK else pytest.mark.parallel, id=name)
            for name in [*FAMILIES, "gpt2", "llama"]
        ),
        *(pytest.param(name, {"multimodal": True}, id=f"multimodal {name}") for name in MULTIMODAL),
        # PEFT shortens a long list of modules. This model has a shared expert, whose names are the others' too.
        pytest.param(
            "qwen2_moe",
            {
                "num_hidden_layers": 4,
                "num_experts": 4,
                "moe_intermediate_size": 8,
                "shared_expert_intermediate_size": 8,
            },
            marks=pytest.mark.parallel,
            id="qwen2-moe",
        ),
    ],
)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return cache(lambda family, **changed: save_wrapped(family, tmp_path_factory.mktemp("pauline"), **changed))


def export(model, folder, format_, dtype=None):
    export_model(model, folder, format_, dtype, None)
    return folder


def tensors_of(folder):
    return {name: each for path in folder.glob("*.safetensors") for name, each in load_file(path).items()}


def in_peft(base, folder):
    """It must have just the tensors that the folder has."""
    peft = import_peft()
    with warnings.catch_warnings(action="error", category=UserWarning):
        model = peft.PeftModel.from_pretrained(base, folder)
    assert peft.get_peft_model_state_dict(model, save_embedding_layers=False).keys() == tensors_of(folder).keys()
    return model


@SOURCES
def test_a_merged_export_scores_as_we_do_and_has_the_files_that_transformers_saves(saved, tmp_path, family, changed):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = random_adapter(saved(family, **changed))
    folder = export(model, tmp_path / "export", "hf")
    theirs, found = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager", output_loading_info=True)
    assert not any(found.values())
    assert_scores_alike(model, theirs)
    prompt = AutoTokenizer.from_pretrained(folder).apply_chat_template(MESSAGES, add_generation_prompt=True)
    assert prompt["input_ids"] == our_sample(model, MESSAGES).tokens[:-1]
    assert_scores_alike(random_adapter(folder, size=0), theirs)

    anew = AutoModelForCausalLM.from_config(theirs.config)
    anew.load_state_dict(theirs.state_dict())
    anew.save_pretrained(tmp_path / "theirs")
    torch.testing.assert_close(tensors_of(folder), tensors_of(tmp_path / "theirs"), rtol=0, atol=0)


@SOURCES
def test_peft_gives_our_logits_and_the_adapter_comes_back(saved, tmp_path, family, changed):
    model = random_adapter(base := saved(family, **changed))
    folder = export(model, tmp_path / "export", "peft")
    assert_scores_alike(model, in_peft(their_model(base), folder))
    update(folder / "adapter_config.json", base_model_name_or_path=str(base))
    back = open_hugging_face(str(folder))
    assert (back.spec, back.base) == (model.spec, model.base)
    assert all(torch.equal(back.read(name), model.read(name)) for name in model.shapes)
    assert our_sample(back, MESSAGES) == our_sample(model, MESSAGES)


def test_a_base_that_only_a_multimodal_class_loads_is_named_with_that_class(saved, tmp_path):
    from transformers import AutoConfig, AutoModelForImageTextToText

    text = json.loads((saved("mistral") / "config.json").read_text())
    vision = {"model_type": "clip_vision_model", "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    base = shutil.copytree(saved("mistral"), tmp_path / "base")
    config = AutoConfig.for_model("llava", text_config=text, vision_config=vision, tie_word_embeddings=False)
    AutoModelForImageTextToText.from_config(config).save_pretrained(base)
    folder = export(model := random_adapter(base), tmp_path / "export", "peft")
    assert "AutoModelForImageTextToText.from_pretrained" in (folder / "README.md").read_text()
    assert_scores_alike(model, in_peft(AutoModelForImageTextToText.from_pretrained(base), folder))


def test_a_model_with_no_adapter_is_written_as_it_came_and_is_no_adapter(saved, tmp_path, monkeypatch):
    monkeypatch.setattr(hf, "FILE_BYTES", 5000)  # so that a layer's experts are cut across files
    model = open_hugging_face(str(source := saved("qwen3-moe", dtype=torch.bfloat16)))
    folder = export(model, tmp_path / "export", "hf")
    torch.testing.assert_close(tensors_of(folder), tensors_of(source), rtol=0, atol=0)
    assert (folder / "model.safetensors.index.json").exists()
    assert json.loads((folder / "config.json").read_text())["dtype"] == "bfloat16"
    with pytest.raises(UserError, match=r"no adapter.*--format hf"):
        export(model, tmp_path / "adapter", "peft")


def test_by_default_a_merge_keeps_updates_that_bf16_would_drop(saved, tmp_path):
    from transformers import AutoModelForCausalLM

    model = random_adapter(saved("mistral", dtype=torch.bfloat16), size=0.01)
    for format_ in "hf", "megaplato":
        assert {each.dtype for each in tensors_of(export(model, tmp_path / format_, format_)).values()} == {
            torch.float32
        }
    assert_scores_alike(model, theirs := AutoModelForCausalLM.from_pretrained(tmp_path / "hf"))
    assert_scores_alike(whole := read_model(tmp_path / "megaplato"), theirs)
    assert whole.base is None
    narrow = tensors_of(export(model, tmp_path / "narrow", "hf", "bf16"))
    assert all(torch.equal(narrow[name], whole.read(name).bfloat16()) for name in whole.shapes)
    with pytest.raises(AssertionError):
        assert_scores_alike(model, their_model(tmp_path / "narrow"))


def test_an_adapter_on_a_model_folder_of_ours_fits_that_folders_export(saved, tmp_path):
    write_model(open_hugging_face(str(saved("llama"))), tmp_path / "base")
    base, like = read_model(tmp_path / "base"), random_adapter(saved("llama"))
    model = replace(with_adapter(base, like.spec.lora, 0), weights=like.weights)
    theirs = in_peft(their_model(export(base, tmp_path / "hf", "hf")), export(model, tmp_path / "peft", "peft"))
    assert_scores_alike(model, theirs, their_model(export(model, tmp_path / "merged", "hf")))


@pytest.mark.skipif(not has_bitsandbytes(), reason="bitsandbytes is not installed")
def test_a_quantised_base_is_told_and_comes_back(saved, tmp_path):
    model = random_adapter(saved("mistral"), base="nf4")
    for format_ in "hf", "peft":
        assert "quantised to 4 bits" in (export(model, tmp_path / format_, format_) / "README.md").read_text()
    assert_scores_alike(model, their_model(tmp_path / "hf"))
    update(tmp_path / "peft/adapter_config.json", base_model_name_or_path=str(saved("mistral")))
    assert torch.equal(
        merged(open_hugging_face(str(tmp_path / "peft"))).read(name := "model.layers.0.mlp.up_proj.weight"),
        merged(model).read(name),
    )


@pytest.mark.parametrize("format_", ["megaplato", "hf", "peft"])
def test_no_export_of_an_adapter_says_where_its_base_is(saved, command, tmp_path, format_):
    base = shutil.copytree(saved("mistral"), tmp_path / "pauline")
    update(base / "config.json", output_dir="/home/pauline/run")
    write_model(random_adapter(base), tmp_path / "adapter")
    for _ in range(2):  # the second replaces the first
        assert command("export", tmp_path / "adapter", "--format", format_, "--out", tmp_path / "out")[0] == 0
    written = b"".join(path.read_bytes() for path in (tmp_path / "out").rglob("*.*"))
    assert b"pauline" not in written and tmp_path.name.encode() not in written
    shutil.rmtree(base)
    code, _, errors = command("export", tmp_path / "adapter", "--format", format_, "--out", tmp_path / "out")
    assert code == 1 and "its base is no longer at" in errors
