"""The real SmolLM2, from the hub to transformers and Ollama. `make test-hub` installs Ollama if it can."""

import json
import os
import shutil
import socket
import subprocess
from contextlib import suppress
from urllib.request import ProxyHandler, build_opener

import pytest

from chat_models import MESSAGES, logit_difference, our_sample, their_ids, their_reply
from fixtures import ROOT
from jobs import Job, free_port, wait_until
from megaplato import Chatbot
from megaplato.storage.locate import open_model

pytestmark = [pytest.mark.hub, pytest.mark.xdist_group("smollm2")]

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
OLLAMA = shutil.which("ollama", path=f"{ROOT / '.venv/ollama/bin'}{os.pathsep}{os.environ['PATH']}")
QUESTION = [{"role": "user", "content": "Is the ferry to Oban late?"}]


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """A folder with a short run and its export."""
    folder = tmp_path_factory.mktemp("smollm2")
    for name, ports in ("train", ("Mull", "Skye", "Iona", "Arran")), ("valid", ("Barra",)):
        rows = (f"Is the ferry to {port} late?,No. It sails to {port} at noon.\n" for port in ports)
        (folder / f"{name}.csv").write_text("context,response\n" + "".join(rows))
    files = folder / "train.csv", "--valid", folder / "valid.csv"
    settings = "train.steps=3", "valid.every=3", "wandb.mode=disabled"
    for arguments in (
        ["finetune", *files, "--from", NAME, "--out", folder / "run", *settings],
        ["export", folder / "run", "--format=hf", "--out", folder / "hf"],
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
@pytest.mark.skipif(OLLAMA is None, reason="Ollama is not installed")
def test_it_answers_in_ollama_and_ends_its_turn(tuned):
    port = free_port()
    own = {"OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1", "OLLAMA_MODELS": str(tuned / "models")}
    environment = os.environ | own | {"HOME": str(tuned)}

    def is_listening():
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True

    with subprocess.Popen([OLLAMA, "serve"], env=environment) as server:
        try:
            wait_until(is_listening, pause=0.1)
            subprocess.run([OLLAMA, "create", "ferry"], cwd=tuned / "hf", env=environment, check=True, timeout=200)
            request = {"model": "ferry", "messages": QUESTION, "stream": False, "options": {"temperature": 0}}
            address = f"http://127.0.0.1:{port}/api/chat"
            answer = json.load(build_opener(ProxyHandler({})).open(address, json.dumps(request).encode(), 200))
        finally:
            server.terminate()
    assert answer["done_reason"] == "stop" and "Oban" in answer["message"]["content"]
    assert answer["prompt_eval_count"] == len(their_ids(tuned / "hf", QUESTION))
