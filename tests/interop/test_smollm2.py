"""The real SmolLM2, from the hub to transformers, llama.cpp and Ollama."""

import shutil

import pytest
from gguf_models import DIALOGUES, TEXTS
from runners import IN_FP32, llama_cpp, log_probability_gap, needs_llama_cpp, needs_ollama, ollama, our_prompt

from chat_models import MESSAGES, logit_difference, our_sample, their_ids, their_reply
from jobs import Job
from megaplato import Chatbot
from megaplato.interop.exporting.export import export_model
from megaplato.storage.locate import open_model

pytestmark = [pytest.mark.hub, pytest.mark.xdist_group("smollm2")]

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = [{"role": "user", "content": "Is the ferry to Oban late?"}]


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """A folder with a short run and its exports."""
    folder = tmp_path_factory.mktemp("smollm2")
    for name, ports in ("train", ("Mull", "Skye", "Iona", "Arran")), ("valid", ("Barra",)):
        rows = (f"Is the ferry to {port} late?,No. It sails to {port} at noon.\n" for port in ports)
        (folder / f"{name}.csv").write_text("context,response\n" + "".join(rows))
    files = folder / "train.csv", "--valid", folder / "valid.csv"
    settings = "train.steps=3", "valid.every=3", "wandb.mode=disabled"
    for arguments in (
        ["finetune", *files, "--from", NAME, "--out", folder / "run", *settings],
        ["export", folder / "run", "--format=hf", "--out", folder / "hf"],
        ["export", folder / "run", "--format=gguf", "--out", folder / "gguf"],
    ):
        job = Job(arguments)
        assert job.wait(280) == [0], job.output
    yield folder
    shutil.rmtree(folder)  # gigabytes


@pytest.mark.timeout(600)
def test_it_equals_transformers_before_training_and_after(tuned):
    for ours, theirs in (tuned / "run/start", NAME), (tuned / "run", tuned / "hf"):
        model = open_model(ours)
        for messages in MESSAGES, MESSAGES[1:]:
            assert our_sample(model, messages).tokens[:-1] == their_ids(theirs, messages)
        print(difference := logit_difference(model, theirs))
        assert difference < 1e-4
    facts = model.history[-1]
    assert facts["after"]["perplexity"] < facts["before"]["perplexity"] / 2
    bot = Chatbot.load(tuned / "run", device="cpu", strategy="greedy", max_tokens=24)
    for messages in QUESTION, MESSAGES:
        assert bot.reply(messages) == their_reply(tuned / "hf", messages, 24)


@pytest.mark.timeout(600)
@needs_llama_cpp
def test_its_ids_and_log_probabilities_equal_llama_cpps(tuned):
    model = open_model(tuned / "run/start")
    export_model(model, tuned / "fp32", "gguf", "fp32", None)
    with llama_cpp(tuned / "fp32", *IN_FP32) as ask:
        assert [ask("/tokenize", content=text)["tokens"] for text in TEXTS] == model.tokenizer.encode(TEXTS)
        print("gap:", gap := log_probability_gap(ask, model, DIALOGUES))
    assert gap < 1e-3


@pytest.mark.timeout(600)
@needs_llama_cpp
def test_it_answers_in_llama_cpp_and_ends_its_turn(tuned):
    model = open_model(tuned / "run")
    with llama_cpp(tuned / "gguf") as ask:
        (choice,) = ask("/v1/chat/completions", messages=QUESTION, temperature=0)["choices"]
        counts = [
            ask("/v1/chat/completions", messages=each, max_tokens=1)["usage"]["prompt_tokens"] for each in DIALOGUES
        ]
    assert choice["finish_reason"] == "stop" and "Oban" in choice["message"]["content"]
    assert counts == [len(our_prompt(model, each)) for each in DIALOGUES]


@pytest.mark.timeout(600)
@needs_ollama
def test_it_answers_in_ollama_and_ends_its_turn(tuned):
    model = open_model(tuned / "run")
    with ollama(tuned / "gguf", tuned) as chat:
        answer = chat(QUESTION, options={"temperature": 0})
        counts = [chat(each, options={"num_predict": 1})["prompt_eval_count"] for each in DIALOGUES]
    assert answer["done_reason"] == "stop" and "Oban" in answer["message"]["content"]
    assert counts == [len(our_prompt(model, each)) for each in DIALOGUES]
