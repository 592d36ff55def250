"""The real SmolLM2, from the hub to transformers, llama.cpp and Ollama."""

import json
import random
import shutil

import pytest
from gguf_models import DIALOGUES, TEXTS
from runners import (
    IN_FP32,
    llama_cpp,
    log_probability_gap,
    needs_llama_cpp,
    needs_ollama,
    ollama,
    our_prompt,
    prompt_in_llama_cpp,
    prompt_in_ollama,
)

from chat_models import MESSAGES, logit_difference, our_sample, their_ids, their_reply
from jobs import Job
from megaplato import Chatbot
from megaplato.interop.exporting.export import export_model
from megaplato.interop.hugging_face import open_hugging_face
from megaplato.storage.locate import open_model
from megaplato.storage.model_folder import write_model
from servers import client_of, serving

pytestmark = [pytest.mark.hub, pytest.mark.xdist_group("smollm2"), pytest.mark.timeout(600)]

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
_PARAMETERS = {"type": "object", "properties": {"port": {"type": "string"}}, "required": ["port"]}
TOOLS = [{"type": "function", "function": {"name": "times", "description": "Ferry times.", "parameters": _PARAMETERS}}]


def chat_about(port):
    call = {"id": "000000001", "type": "function", "function": {"name": "times", "arguments": {"port": port}}}
    return [
        {"role": "user", "content": f"Is the ferry to {port} late?"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": "noon"},
        {"role": "assistant", "content": f"No. It sails to {port} at noon."},
    ]


CHAT = chat_about("Oban")
CALL = CHAT[1]["tool_calls"][0]["function"]


@pytest.fixture(scope="module")
def untuned(tmp_path_factory):
    """A folder with the import and its exports."""
    folder = tmp_path_factory.mktemp("smollm2")
    write_model(model := open_hugging_face(NAME), folder / "model")
    export_model(model, folder / "hf", "hf", None, None)
    export_model(model, folder / "gguf", "gguf", "fp32", None)
    yield folder
    shutil.rmtree(folder)  # gigabytes


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """A folder with a short run that teaches it to call a tool, and its exports."""
    folder = tmp_path_factory.mktemp("smollm2")
    for name, ports in ("train", ("Mull", "Skye", "Iona", "Arran")), ("valid", ("Barra",)):
        lines = (json.dumps({"messages": chat_about(port), "tools": TOOLS}) + "\n" for port in ports)
        (folder / f"{name}.jsonl").write_text("".join(lines))
    files = folder / "train.jsonl", "--valid", folder / "valid.jsonl"
    settings = "train.steps=8", "train.lr=3e-4", "train.batch_tokens=100", "valid.every=8", "wandb.mode=disabled"
    job = Job(["finetune", *files, "--from", NAME, "--template", "chatml", "--out", folder / "run", *settings])
    assert job.wait(500) == [0], job.output
    for format_ in "hf", "gguf":
        export_model(open_model(folder / "run"), folder / format_, format_, None, None)
    yield folder
    shutil.rmtree(folder)


def test_it_equals_transformers_before_training_and_after(untuned, tuned):
    for ours, theirs in (untuned / "model", NAME), (tuned / "run", tuned / "hf"):
        model = open_model(ours)
        for messages in MESSAGES, MESSAGES[1:]:
            assert our_sample(model, messages).tokens[:-1] == their_ids(theirs, messages)
        print(difference := logit_difference(model, theirs))
        assert difference < 1e-4
    facts = model.history[-1]
    assert facts["after"]["perplexity"] < facts["before"]["perplexity"] / 2
    bot = Chatbot.load(tuned / "run", device="cpu", strategy="greedy", max_tokens=24)
    assert bot.reply(MESSAGES) == their_reply(tuned / "hf", MESSAGES, 24)


@needs_llama_cpp
def test_its_ids_and_log_probabilities_equal_llama_cpps(untuned):
    model = open_model(untuned / "model")
    with llama_cpp(untuned / "gguf", *IN_FP32) as ask:
        assert [ask("/tokenize", content=text)["tokens"] for text in TEXTS] == model.tokenizer.encode(TEXTS)
        print("gap:", gap := log_probability_gap(ask, model, DIALOGUES))
    assert gap < 1e-3


@needs_llama_cpp
def test_greedy_replies_agree_after_a_policy_of_3000_tokens(untuned):
    draw = random.Random(0)
    ports, things = ("Mull", "Skye", "Iona", "Arran", "Barra"), ("dog", "bicycle", "van", "child", "kayak")
    rules = (
        f"Rule {number}: a {draw.choice(things)} to {draw.choice(ports)} costs {draw.randrange(5, 90)} pounds."
        for number in range(1, 176)
    )
    policy = "\n".join(["You sell ferry tickets. The office is at 12 Shore Road.", *rules])
    messages = [{"role": "system", "content": policy}, {"role": "user", "content": "Where is the office?"}]
    prompt = our_prompt(open_model(untuned / "model"), messages)
    assert len(prompt) > 3000
    with serving(open_model(untuned / "model")) as url, client_of(url, timeout=300) as client:
        served = client.chat.completions.create(model="bot", messages=messages, temperature=0, max_tokens=24)
    ours = served.choices[0].message.content
    with llama_cpp(untuned / "gguf", *IN_FP32) as ask:
        answer = ask("/v1/chat/completions", messages=messages, temperature=0, max_tokens=24)
    print(len(prompt), ours)
    assert answer["usage"]["prompt_tokens"] == served.usage.prompt_tokens == len(prompt) and len(ours) > 10
    assert ours == their_reply(untuned / "hf", messages, 24) == answer["choices"][0]["message"]["content"]


@needs_llama_cpp
def test_it_calls_its_tool_in_llama_cpp_and_then_answers(tuned):
    model = open_model(tuned / "run")
    with llama_cpp(tuned / "gguf") as ask:
        assert prompt_in_llama_cpp(ask, CHAT[:3], TOOLS) == our_prompt(model, CHAT[:3], tools=TOOLS)
        (calling,) = ask("/v1/chat/completions", messages=CHAT[:1], tools=TOOLS, temperature=0)["choices"]
        messages = [CHAT[0], calling["message"], CHAT[2]]
        (answer,) = ask("/v1/chat/completions", messages=messages, tools=TOOLS, temperature=0)["choices"]
    (call,) = (each["function"] for each in calling["message"]["tool_calls"])
    assert calling["finish_reason"] == "tool_calls" and call | {"arguments": json.loads(call["arguments"])} == CALL
    assert (answer["finish_reason"], answer["message"]["content"]) == ("stop", CHAT[3]["content"])


@needs_ollama
def test_it_calls_its_tool_in_ollama_and_then_answers(tuned):
    ours = our_prompt(model := open_model(tuned / "run"), CHAT[:3], tools=TOOLS)
    with ollama(tuned / "gguf", tuned) as chat:
        assert prompt_in_ollama(chat, CHAT[:3], tools=TOOLS) == model.tokenizer.decode_reply(ours)
        calling, answer = (
            chat(CHAT[:turns], tools=TOOLS, options={"temperature": 0, "num_thread": 1}) for turns in (1, 3)
        )
    (call,) = (each["function"] for each in calling["message"]["tool_calls"])
    assert {key: call[key] for key in CALL} == CALL and not calling["message"]["content"]
    assert (answer["done_reason"], answer["message"]["content"]) == ("stop", CHAT[3]["content"])
    assert answer["prompt_eval_count"] == len(ours)
