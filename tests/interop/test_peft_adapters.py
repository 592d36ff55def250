"""Adapters that PEFT wrote, against PEFT."""

import json
import shutil
from functools import cache

import pytest
import torch
from safetensors.torch import load_file, save_file

from chat_models import TEMPLATES
from megaplato.config import LoraConfig
from megaplato.errors import UserError
from megaplato.interop.hugging_face import open_hugging_face
from megaplato.interop.peft_adapter import adapter_at
from megaplato.storage.hub import ModelFiles
from megaplato.storage.model_folder import read_model
from peft_models import assert_scores_alike, save_adapter, update
from wrapped_models import save_wrapped, their_model


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return cache(lambda family, **changed: save_wrapped(family, tmp_path_factory.mktemp("hf"), **changed))


@pytest.fixture
def adapter(saved, tmp_path):
    """Its folder, and PEFT's model."""
    return tmp_path / "adapter", save_adapter(their_model(saved("mistral")), tmp_path / "adapter")


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"target_modules": "all-linear", "use_rslora": True, "lora_dropout": 0.1}),
        ("gpt2", {"target_modules": ["c_attn", "c_fc"], "fan_in_fan_out": True, "layers_to_transform": [1]}),
    ],
)
def test_an_import_scores_as_peft_does(saved, command, tmp_path, family, settings):
    theirs = save_adapter(their_model(saved(family)), tmp_path / "adapter", **settings)
    code, output, errors = command("import", "hf", tmp_path / "adapter", "--out", tmp_path / "model")
    assert code == 0 and "an adapter of rank 4" in output + errors
    assert_scores_alike(read_model(tmp_path / "model"), theirs)


def test_modules_that_it_does_not_adapt_can_still_learn(adapter, saved):
    assert adapter_at(ModelFiles(str(adapter[0]))) == (str(saved("mistral")), LoraConfig(rank=4, alpha=6))
    assert adapter_at(ModelFiles(str(saved("mistral")))) is None
    model = open_hugging_face(str(adapter[0]), lora=LoraConfig(base="int8"))
    assert model.spec.lora == LoraConfig(4, 6, "int8") and model.history == ({"source": None},)
    a, b = (model.read(f"model.layers.0.mlp.up_proj.lora_{factor}.weight") for factor in "AB")
    assert a.all() and not b.any()


def test_rank_0_merges_it_and_another_rank_is_refused(adapter):
    model = open_hugging_face(str(adapter[0]), lora=LoraConfig(rank=0))
    assert model.base is None
    assert_scores_alike(model, adapter[1])
    with pytest.raises(UserError, match=r"lora\.rank=4, which it keeps"):
        open_hugging_face(str(adapter[0]), lora=LoraConfig(rank=8))


@pytest.mark.parametrize("family", ["gemma3", "qwen3.5"])
def test_one_that_was_trained_on_the_multimodal_class(saved, tmp_path, family):
    from transformers import AutoModelForImageTextToText

    base = AutoModelForImageTextToText.from_pretrained(saved(family, multimodal=True), attn_implementation="eager")
    theirs = save_adapter(base, tmp_path, target_modules="all-linear")
    assert any("vis" in name for name in load_file(tmp_path / "adapter_model.safetensors"))
    assert_scores_alike(open_hugging_face(str(tmp_path)), theirs)


def test_a_whole_model_beside_it_is_its_base_and_a_config_alone_is_not(adapter, saved):
    folder, theirs = adapter
    shutil.copy(saved("mistral") / "config.json", folder)
    assert open_hugging_face(str(folder)).base.place == str(saved("mistral"))
    shutil.copytree(saved("mistral"), folder, dirs_exist_ok=True)
    update(folder / "adapter_config.json", base_model_name_or_path="/gone")
    assert_scores_alike(open_hugging_face(str(folder)), theirs)


def test_its_own_tokenizer_and_template_come_before_its_bases(adapter, saved):
    folder, base = adapter[0], saved("mistral")

    def files():
        return {name: each.decode() for name, each in open_hugging_face(str(folder)).tokenizer.files.items()}

    assert files()["chat_template.jinja"] == TEMPLATES["qwen2"]
    shutil.copy(base / "tokenizer_config.json", folder)
    update(folder / "tokenizer_config.json", chat_template="{# listed #}" + TEMPLATES["qwen2"])
    assert files()["chat_template.jinja"].startswith("{# listed #}")
    (folder / "chat_template.jinja").write_text("{# own #}" + TEMPLATES["qwen2"])
    description = json.loads((base / "tokenizer.json").read_text())
    description["model"]["merges"].pop()
    (folder / "tokenizer.json").write_text(json.dumps(description))
    assert files()["chat_template.jinja"].startswith("{# own #}")
    assert json.loads(files()["tokenizer.json"])["model"]["merges"] == description["model"]["merges"]


@pytest.mark.parametrize(
    ("family", "settings", "fault"),
    [
        ("mistral", {"use_dora": True}, "use_dora"),
        ("mistral", {"rank_pattern": {"q_proj": 2}}, "rank_pattern"),
        ("mistral", {"alpha_pattern": {"q_proj": 2}}, "alpha_pattern"),
        ("mistral", {"modules_to_save": ["norm"]}, "modules_to_save"),
        ("mistral", {"init_lora_weights": "pissa"}, "init_lora_weights=pissa"),
        ("mistral", {"target_modules": ["q_proj", "embed_tokens"]}, "the tensor .*embed_tokens"),
        ("mistral", {"target_modules": ["q_proj", "lm_head"]}, "the tensor lm_head"),
        ("qwen2", {"bias": "lora_only"}, "bias=lora_only"),
        ("gpt-oss", {"target_parameters": ["mlp.experts.down_proj"]}, "target_parameters"),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_what_ours_cannot_express_is_refused_and_the_remedy_works(saved, tmp_path, family, settings, fault):
    theirs = save_adapter(their_model(saved(family)), tmp_path / "adapter", **settings)
    with pytest.raises(UserError, match=f"{fault}.*merge_and_unload"):
        open_hugging_face(str(tmp_path / "adapter"))
    if "use_dora" in settings:
        theirs.merge_and_unload().save_pretrained(shutil.copytree(saved(family), tmp_path / "merged"))
        assert_scores_alike(open_hugging_face(str(tmp_path / "merged")), theirs)


def test_a_base_that_cannot_be_had_is_told_with_the_key_to_set(adapter, saved, tmp_path):
    quantised = shutil.copytree(saved("mistral"), tmp_path / "quantised")
    update(quantised / "config.json", quantization_config={"quant_method": "bitsandbytes"})
    faults = {
        None: "does not name its base",
        "unsloth/mistral-7b-bnb-4bit": "is quantised",
        str(quantised): "is quantised",
        str(tmp_path / "gone"): "cannot be opened",
        str(saved("mistral", head_dim=8)): "where its base and its rank make",
    }
    for name, fault in faults.items():
        update(adapter[0] / "adapter_config.json", base_model_name_or_path=name)
        with pytest.raises(UserError, match=f"{fault}.*set base_model_name_or_path"):
            open_hugging_face(str(adapter[0]))


def test_its_weights_may_be_pickled_but_not_halved(adapter):
    path = adapter[0] / "adapter_model.safetensors"
    tensors = load_file(path)
    torch.save(tensors, path.with_suffix(".bin"))
    path.unlink()
    assert_scores_alike(open_hugging_face(str(adapter[0])), adapter[1])
    save_file(dict([*tensors.items()][1:]), path)
    with pytest.raises(UserError, match="only half"):
        open_hugging_face(str(adapter[0]))


def test_a_base_that_has_not_learnt_the_end_of_a_turn_ends_with_its_end_of_text(tmp_path):
    def ending(**options):
        tokenizer = open_hugging_face(str(tmp_path), **options).tokenizer
        return tokenizer.token(tokenizer.closing)

    weights = save_wrapped("mistral", tmp_path) / "model.safetensors"
    assert ending(lora=LoraConfig(rank=2)) == "<|im_end|>"
    tensors = load_file(weights)
    tensors["lm_head.weight"][2] = 1.01 * tensors["lm_head.weight"][7]  # as unused tokens' rows are alike
    save_file({name: each.clone() for name, each in tensors.items()}, weights)
    assert ending(lora=LoraConfig(rank=2)) == "<|endoftext|>"
    assert ending() == ending(lora=LoraConfig(rank=2), template="chatml") == "<|im_end|>"
    update(tmp_path / "tokenizer_config.json", eos_token="<|im_end|>")
    assert ending(lora=LoraConfig(rank=2)) == "<|endoftext|>"
    update(tmp_path / "config.json", eos_token_id=[0, 2])  # as a chat model's makers say
    assert ending(lora=LoraConfig(rank=2)) == "<|im_end|>"
