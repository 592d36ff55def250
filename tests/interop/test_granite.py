"""The real Granite 4, which is wrapped, with a small random adapter: in transformers, PEFT and llama.cpp."""

import shutil

import pytest
import torch
from gguf_models import DIALOGUES, TEXTS
from runners import IN_FP32, llama_cpp, log_probability_gap, needs_llama_cpp, our_prompt, prompt_in_llama_cpp

from chat_models import MESSAGES, logit_difference, their_reply
from megaplato import Chatbot
from megaplato.interop.exporting.export import export_model
from megaplato.storage.model_folder import write_model
from peft_models import assert_scores_alike, import_peft, random_adapter

pytestmark = [pytest.mark.hub, pytest.mark.xdist_group("granite"), pytest.mark.timeout(600)]


@pytest.fixture(scope="module")
def model():
    return random_adapter("ibm-granite/granite-4.0-350m", size=0.01)


@pytest.fixture
def out(tmp_path):
    yield tmp_path / "export"
    shutil.rmtree(tmp_path)  # gigabytes


def test_its_merged_export_scores_and_replies_as_we_do(model, out, tmp_path):
    export_model(model, out, "hf", None, None)
    print("difference:", difference := logit_difference(model, out))
    assert difference < 1e-3
    write_model(model, tmp_path / "model")
    ours = Chatbot.load(tmp_path / "model", device="cpu", dtype="fp32", strategy="greedy", max_tokens=16).reply(
        MESSAGES
    )
    assert ours and ours == their_reply(out, MESSAGES, 16)


def test_peft_finds_its_base_and_scores_as_we_do(model, out):
    peft = import_peft()
    export_model(model, out, "peft", None, None)
    assert_scores_alike(model, peft.AutoPeftModelForCausalLM.from_pretrained(out, dtype=torch.float32))


@needs_llama_cpp
def test_llama_cpp_has_our_ids_and_log_probabilities(model, out):
    export_model(model, out, "gguf", "fp32", None)
    with llama_cpp(out, *IN_FP32, "--ctx-size", "512") as ask:
        assert [ask("/tokenize", content=text)["tokens"] for text in TEXTS] == model.tokenizer.encode(TEXTS)
        assert all(prompt_in_llama_cpp(ask, messages) == our_prompt(model, messages) for messages in DIALOGUES)
        print("gap:", gap := log_probability_gap(ask, model, DIALOGUES[:1]))
    assert gap < 1e-3
