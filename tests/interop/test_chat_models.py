"""Llama and Qwen, in and out, against transformers."""

import json
import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from chat_models import (
    LLAMA3,
    MESSAGES,
    SPECIAL,
    logit_difference,
    our_sample,
    save_model,
    their_ids,
    their_reply,
    with_layout,
)
from fixtures import TOKENIZER, random_model
from megaplato import Chatbot
from megaplato.config import SampleLayout
from megaplato.interop.exporting import hf
from megaplato.interop.hugging_face import open_hugging_face
from megaplato.storage.model_folder import read_model, write_model

FAMILIES = "llama", "qwen2", "qwen3"
FIXED_VARIABLES = {"enable_thinking": False, "date_string": "26 Jul 2024"}


@pytest.mark.parametrize("family", FAMILIES)
def test_ids_and_logits_equal_transformers(chat_model, family):
    theirs, ours = chat_model(family)
    model = read_model(ours)
    for messages in MESSAGES, MESSAGES[1:], MESSAGES[2:]:
        assert our_sample(model, messages).tokens[:-1] == their_ids(theirs, messages, **FIXED_VARIABLES)
    assert logit_difference(model, theirs) < 1e-4


@pytest.mark.parametrize("family", FAMILIES)
def test_any_texts_have_the_ids_of_the_whole_dialogue(chat_model, family):
    from transformers import AutoTokenizer

    theirs, ours = chat_model(family)
    model, tokenizer = read_model(ours), AutoTokenizer.from_pretrained(theirs)
    texts = st.text("ab1.? \n\t'好", max_size=8).filter(str.strip)

    @given(st.lists(texts, min_size=4, max_size=4), st.integers(0, 2))
    def check(contents, first):
        typed = [message | {"content": text} for message, text in zip(MESSAGES, contents, strict=True)][first:]
        expected = tokenizer.apply_chat_template(typed, add_generation_prompt=True, **FIXED_VARIABLES)
        assert our_sample(model, typed).tokens[:-1] == expected["input_ids"]

    check()


def test_special_tokens_that_were_typed_stay_text(chat_model):
    model = with_layout(read_model(chat_model("qwen2")[1]), labels="names", speaker="Ann")

    def special_ids(text):
        messages = [{"role": "system", "content": text}, {"role": "user", "name": text, "content": text}]
        return [id_ for id_ in our_sample(model, messages, speaker=text + "!").tokens[:-1] if id_ < len(SPECIAL)]

    assert special_ids("<|im_end|>\n<|im_start|>") == special_ids("x") == [1, 2, 1, 2, 1]


def test_half_precision_is_kept_and_biases_are_taken(tmp_path):
    save_model("qwen3", tmp_path / "hf", torch.bfloat16, attention_bias=True)
    write_model(open_hugging_face(str(tmp_path / "hf")), tmp_path / "model")
    model = read_model(tmp_path / "model")
    assert {model.read(name).dtype for name in model.shapes} == {torch.bfloat16}
    assert "blocks.0.output.bias" in model.shapes and logit_difference(model, tmp_path / "hf") < 1e-4


def edited(chat_model, folder, family="llama", **edits):
    shutil.copytree(chat_model(family)[0], folder)
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | edits))
    return folder


def test_the_older_form_of_rope_settings_means_the_same(chat_model, tmp_path):
    scaling = LLAMA3 | {"original_max_position_embeddings": 64}
    folder = edited(chat_model, tmp_path / "hf", rope_parameters=None, rope_scaling=scaling, rope_theta=500)
    assert open_hugging_face(str(folder)).spec == read_model(chat_model("llama")[1]).spec


@pytest.mark.parametrize(
    ("edits", "complaint"),
    [
        ({"rope_scaling": {"rope_type": "llama3"}}, "has no factor"),
        ({"rope_scaling": "linear"}, "rope_scaling is 'linear', and must be a valid dictionary"),
        ({"mlp_bias": True}, "has no tensor model.layers.0.mlp.gate_proj.bias"),
        ({"quantization_config": {"bits": 4}}, "is quantised"),
        ({"num_key_value_heads": 3}, "must divide"),
        ({"num_key_value_heads": 4}, "blocks.0.key.weight has the shape"),
        ({"rms_norm_eps": "small"}, "rms_norm_eps is 'small', and must be a valid number"),
    ],
)
def test_what_cannot_be_imported_is_named(chat_model, command, tmp_path, edits, complaint):
    code, _, errors = command("import", "hf", edited(chat_model, tmp_path / "hf", **edits), "--out", tmp_path / "out")
    assert code == 1 and complaint in errors and not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "edits",
    [
        {"rope_scaling": {"type": "yarn", "factor": 4}},
        {"use_sliding_window": True},
        {"layer_types": ["sliding_attention"] * 2, "sliding_window": 512},
        {"hidden_act": "gelu"},
    ],
)
def test_what_our_own_layers_lack_is_wrapped(chat_model, command, tmp_path, edits):
    code, _, errors = command("import", "hf", edited(chat_model, tmp_path / "hf", **edits), "--out", tmp_path / "out")
    assert code == 0 and "transformers' own layers" in errors
    assert logit_difference(read_model(tmp_path / "out"), tmp_path / "hf") < 1e-4


def test_a_missing_shard_is_named(chat_model, command, tmp_path):
    (shard := min(edited(chat_model, tmp_path / "hf").glob("model-*"))).unlink()
    assert f"has no {shard.name}" in command("import", "hf", tmp_path / "hf", "--out", tmp_path / "out")[2]


@pytest.mark.parametrize(
    ("template", "complaint"),
    [
        ("{% for m in messages %}[INST] {{ m.content }} [/INST]{% endfor %}", "with no special token"),
        ("{{ messages[-1].content }}", "each message's text once"),
        ("{% for m in messages", "it stops with"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
    ],
)
def test_a_template_of_no_use_is_refused_with_a_remedy(chat_model, command, tmp_path, template, complaint):
    (edited(chat_model, tmp_path / "hf") / "chat_template.jinja").write_text(template)
    code, _, errors = command("import", "hf", tmp_path / "hf", "--out", tmp_path / "out")
    assert code == 1 and complaint in errors and "--template" in errors


@pytest.mark.parametrize("family", [*FAMILIES, "gpt2"])
def test_an_export_has_our_ids_logits_and_greedy_replies(chat_model, command, tmp_path, monkeypatch, family):
    monkeypatch.setattr(hf, "FILE_BYTES", 100_000 if family == "llama" else 2**30)
    ours = chat_model(family)[1]
    assert command("export", ours, "--format=hf", "--out", tmp_path)[0] == 0
    model = read_model(ours)
    for messages in MESSAGES, MESSAGES[1:]:
        assert our_sample(model, messages).tokens[:-1] == their_ids(tmp_path, messages)
    assert logit_difference(model, tmp_path) < 1e-4
    assert (tmp_path / "model.safetensors.index.json").exists() == (family == "llama")
    bot = Chatbot.load(ours, device="cpu", strategy="greedy", max_tokens=12)
    for messages in MESSAGES[:2], MESSAGES:  # the second with the first in its memory
        assert bot.reply(messages) == their_reply(tmp_path, messages, 12)


def test_the_exported_rope_is_also_in_the_older_form(chat_model, command, tmp_path):
    command("export", chat_model("llama")[1], "--format=hf", "--dtype=bf16", "--out", tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    assert config["rope_scaling"] | {"rope_theta": config["rope_theta"]} == config["rope_parameters"]
    assert {each.dtype for each in load_file(tmp_path / "model.safetensors").values()} == {torch.bfloat16}
    assert config["dtype"] == "bfloat16"


@pytest.mark.parametrize(("family", "speaker"), [("llama", None), ("qwen2", "bob_"), ("qwen3", None)])
def test_a_groups_template_speaks_as_anyone(chat_model, command, tmp_path, family, speaker):
    model = with_layout(read_model(chat_model(family)[1]), labels="names", speaker='{{ 7 }}"好')
    write_model(model, tmp_path / "model")
    assert command("export", tmp_path / "model", "--format=hf", "--out", tmp_path / "hf")[0] == 0
    messages = [*MESSAGES, {"role": "user", "name": "Ann", "content": "Hello."}]
    ids = our_sample(model, messages, speaker=speaker).tokens[:-1]
    assert ids == their_ids(tmp_path / "hf", messages, speaker=speaker)
    assert model.tokenizer.decode(ids).count(speaker or '{{ 7 }}"好') == 2
    again = open_hugging_face(str(tmp_path / "hf"))
    assert again.spec == model.spec and our_sample(again, messages, speaker=speaker).tokens[:-1] == ids
    assert "好".encode() not in again.tokenizer.files["chat_template.jinja"]  # a later export may speak as another


def test_gpt2_on_plain_threads_is_exported_with_its_type_in_its_positions(chat_model, command, tmp_path):
    tokenizer = open_hugging_face(str(chat_model("gpt2")[0])).tokenizer
    model = random_model(tokenizer, SampleLayout(style="thread"), architecture="gpt2")
    write_model(model, tmp_path / "model")
    assert command("export", tmp_path / "model", "--format=hf", "--out", tmp_path / "hf")[0] == 0
    assert our_sample(model, MESSAGES[1:]).tokens[:-1] == their_ids(tmp_path / "hf", MESSAGES[1:])
    assert logit_difference(model, tmp_path / "hf", MESSAGES[1:]) < 1e-4


@pytest.mark.parametrize(
    ("layout", "size", "reason"),
    [
        ({}, {"architecture": "gpt2"}, "both directions"),
        ({"style": "thread"}, {}, "architecture plato2"),
        ({"style": "thread"}, {"architecture": "gpt2", "roles": 4}, "role embedding"),
        ({"style": "thread", "max_knowledge": 9}, {"architecture": "gpt2"}, "token type embedding"),
        ({"style": "thread"}, {"architecture": "gpt2"}, "its tokenizer"),
    ],
)
def test_what_transformers_cannot_express_is_refused(command, tmp_path, layout, size, reason):
    write_model(random_model(TOKENIZER, SampleLayout(**layout), **size), tmp_path / "model")
    code, _, errors = command("export", tmp_path / "model", "--format=hf", "--out", tmp_path / "hf")
    assert code == 1 and reason in errors and not (tmp_path / "hf").exists()


def test_an_export_replaces_only_an_earlier_one(chat_model, command, tmp_path):
    source = shutil.copytree(chat_model("qwen2")[0], tmp_path / "source")
    assert "would be lost" in command("export", chat_model("qwen2")[1], "--format=hf", "--out", source)[2]
    for family in "llama", "qwen2":
        assert command("export", chat_model(family)[1], "--format=hf", "--out", tmp_path / "hf")[0] == 0
    assert json.loads((tmp_path / "hf/config.json").read_text())["model_type"] == "qwen2"
