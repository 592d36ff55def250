"""An import is the model that its source holds, whole, or else it is refused."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from small_models import FILES_OF

from chat_models import MESSAGES, SPECIAL, our_sample, their_ids, their_reply
from fixtures import logits_of
from megaplato import Chatbot
from megaplato.errors import UserError
from megaplato.interop.hugging_face import open_hugging_face
from megaplato.objectives.building import build_network
from megaplato.objectives.generation import generation_batch
from megaplato.storage.model_folder import read_model, write_model

ROWS, TOKENS = 512, 501  # of the small chat models


@pytest.fixture
def source(chat_model, tmp_path):
    return shutil.copytree(chat_model("qwen2")[0], tmp_path / "source")


def update(path, **keys):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | keys))


@pytest.mark.parametrize("family", ["llama", "qwen3", "gpt2"])
@torch.no_grad()
def test_log_probabilities_equal_transformers_with_spare_rows(chat_model, family):
    from transformers import AutoModelForCausalLM

    folder, model = chat_model(family)[0], read_model(chat_model(family)[1])
    sample = our_sample(model, MESSAGES, model.tokenizer.encode(["Ten minutes."])[0])
    ours = logits_of(build_network(model), generation_batch([sample])).log_softmax(1)
    theirs = AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([sample.tokens[:-1]])).logits.log_softmax(2)
    assert (ours[:, :TOKENS] - theirs[0, sample.prefix :, :TOKENS]).abs().max() < 1e-4
    assert (model.tokenizer.size, model.spec.vocab_size) == (TOKENS, ROWS)


@pytest.mark.parametrize("strategy", ["greedy", "beam", "topk"])
def test_a_row_without_a_token_is_never_generated(chat_model, tmp_path, strategy):
    """The spare rows are made far likelier than any other. The replies must be those of the model without them."""
    model = read_model(chat_model("llama")[1])

    def read(name):
        tensor = model.read(name)
        if name == "unembedding.weight":
            tensor[TOKENS:] = 9 * torch.cat([tensor[:5], -tensor[:6]])
        return tensor

    shapes = {name: (TOKENS, *shape[1:]) if shape[0] == ROWS else shape for name, shape in model.shapes.items()}
    spec = replace(model.spec, vocab_size=TOKENS)
    trimmed = replace(model, spec=spec, shapes=shapes, weights=lambda name: read(name)[:TOKENS])
    replies = []
    for name, each in ("whole", replace(model, weights=read)), ("trimmed", trimmed):
        write_model(each, tmp_path / name)
        bot = Chatbot.load(tmp_path / name, device="cpu", strategy=strategy, max_tokens=8, seed=1)
        replies.append(bot.reply(MESSAGES))
    assert replies[0] == replies[1] != ""


DECLARED = {"502": {"content": "<tool>", "special": False}, "501": {"content": "<|pad|>", "special": True}}
DECLARED |= {str(id_): {"content": token, "special": True} for id_, token in enumerate(SPECIAL)}


@pytest.mark.parametrize(
    ("file", "keys", "count"),
    [
        ("tokenizer_config.json", {"added_tokens_decoder": DECLARED}, 2),
        ("tokenizer_config.json", {"pad_token": "<|pad|>", "extra_special_tokens": ["<|more|>"]}, 2),
        ("special_tokens_map.json", {"pad_token": {"content": "<|pad|>"}}, 1),
        ("added_tokens.json", {"<tool>": 502, "<|pad|>": 501}, 2),
    ],
)
def test_tokens_that_are_declared_outside_the_vocabulary_are_kept(source, command, tmp_path, file, keys, count):
    from transformers import AutoTokenizer

    update(source / file, **keys)
    assert command("import", "hf", source, "--out", tmp_path / "model")[0] == 0
    model, ids = read_model(tmp_path / "model"), range(TOKENS, TOKENS + count)
    theirs = AutoTokenizer.from_pretrained(source)
    assert model.tokenizer.size == len(theirs) == TOKENS + count
    assert [*map(model.tokenizer.token, ids)] == theirs.convert_ids_to_tokens(list(ids))
    messages = [{"role": "user", "content": "Use a <tool> now."}]
    assert our_sample(model, messages).tokens[:-1] == their_ids(source, messages)
    assert command("export", tmp_path / "model", "--format=hf", "--out", tmp_path / "hf")[0] == 0
    bot = Chatbot.load(tmp_path / "model", device="cpu", strategy="greedy", max_tokens=4)
    assert bot.reply(messages) == their_reply(tmp_path / "hf", messages, 4)


def test_a_declared_token_that_has_no_row_is_left_out(source):
    update(source / "tokenizer_config.json", extra_special_tokens=[f"<{number}>" for number in range(20)])
    assert open_hugging_face(str(source)).tokenizer.size == ROWS


@pytest.mark.parametrize("family", FILES_OF)
def test_bert_and_gpt2_keep_their_added_tokens(tmp_path, family):
    for name, content in FILES_OF[family]().items():
        (tmp_path / name).write_bytes(content)
    if family == "bert":  # the last of eight tokens leaves the vocabulary's file
        (tmp_path / "vocab.txt").write_text((tmp_path / "vocab.txt").read_text().rpartition("\n")[0])
    else:
        (tmp_path / "vocab.json").write_text((tmp_path / "vocab.json").read_text().replace(', "d": 7', ""))
    update(tmp_path / "added_tokens.json", pepper=7)
    assert open_hugging_face(str(tmp_path)).tokenizer.encode(["pepper"]) == [[7]]


@pytest.mark.parametrize(
    ("file", "keys", "complaint"),
    [
        ("config.json", {"vocab_size": 500}, "the tokenizer has 501 ids"),
        (
            "tokenizer_config.json",
            {"added_tokens_decoder": {"x": {}}},
            "No tokenizer can be read .* tokenizer_config.json",
        ),
        ("tokenizer_config.json", {"pad_token": 3}, "No tokenizer can be read .* tokenizer_config.json"),
        ("added_tokens.json", {"<tool>": None}, "No tokenizer can be read .* added_tokens.json"),
        ("adapter_config.json", {"peft_type": "IA3"}, "peft_type=IA3.*merge_and_unload.*without the adapter"),
    ],
)
def test_a_source_that_would_be_misread_is_refused(source, file, keys, complaint):
    update(source / file, **keys)
    with pytest.raises(UserError, match=complaint):
        open_hugging_face(str(source))


@pytest.mark.parametrize(
    ("value", "dtype"),
    [("nan", torch.float32), ("inf", torch.float16), ("-inf", torch.bfloat16), ("1e39", torch.float64)],
)
def test_weights_that_are_not_finite_are_refused(source, command, tmp_path, value, dtype):
    tensors = {name: each.to(dtype) for name, each in load_file(source / "model.safetensors").items()}
    tensors[name := "model.layers.1.mlp.up_proj.weight"][17, 5] = float(value)
    save_file(tensors, source / "model.safetensors")
    code, _, errors = command("import", "hf", source, "--out", tmp_path / "model")
    assert code == 1 and f"{name} holds NaN or infinite" in errors and not (tmp_path / "model").exists()


def test_an_import_does_not_say_where_its_folder_was(chat_model, tmp_path):
    folder = shutil.copytree(chat_model("qwen2")[0], tmp_path / "Anns-folder")
    write_model(open_hugging_face(str(folder)), tmp_path / "model")
    stored = b"".join(path.read_bytes() for path in (tmp_path / "model").rglob("*.*"))
    assert b'"history"' in stored and b"Anns-folder" not in stored and tmp_path.name.encode() not in stored
