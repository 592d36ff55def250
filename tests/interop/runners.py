"""Runs llama.cpp's server and Ollama on loopback. `make test-hub` installs them if it can."""

import json
import os
import shutil
import subprocess
from contextlib import contextmanager, suppress
from functools import partial
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

import pytest
import torch
from tokenizers import Tokenizer

from chat_models import our_sample
from fixtures import ROOT, logits_of
from jobs import free_port, wait_until
from megaplato.data.layouts import style_of
from megaplato.inference.requests import request_for
from megaplato.objectives.building import build_network
from megaplato.objectives.generation import generation_batch

_PATH = os.pathsep.join([str(ROOT / ".venv/ollama/bin"), str(ROOT / ".venv/llama.cpp/bin"), os.environ["PATH"]])
_LLAMA_SERVER, _OLLAMA = (shutil.which(name, path=_PATH) for name in ("llama-server", "ollama"))
needs_llama_cpp = pytest.mark.skipif(_LLAMA_SERVER is None, reason="llama.cpp is not installed")
needs_ollama = pytest.mark.skipif(_OLLAMA is None, reason="Ollama is not installed")
# By default llama.cpp rounds keys and values to fp16.
IN_FP32 = "--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off"


def _ask(port, path, **body):
    data = json.dumps(body).encode() if body else None
    request = Request(f"http://127.0.0.1:{port}{path}", data, {"Content-Type": "application/json"})
    try:
        return json.load(build_opener(ProxyHandler({})).open(request, timeout=200))
    except HTTPError as error:
        raise OSError(error.read().decode()) from None


@contextmanager
def _serving(command, port, health, environment=None):
    """Yields a function that sends a path's request, with its keywords as JSON, and returns the answer."""

    def is_ready():
        assert server.poll() is None, "the server has ended"
        with suppress(OSError):
            return _ask(port, health)

    with subprocess.Popen(command, env=environment) as server:
        try:
            wait_until(is_ready, pause=0.05)
            yield partial(_ask, port)
        finally:
            server.terminate()


def llama_cpp(export, *options):
    port = free_port()
    address = "--host", "127.0.0.1", "--port", str(port)
    command = [_LLAMA_SERVER, "--model", export / "model.gguf", *address, "--threads", "1", "--offline", *options]
    return _serving([*command, "--jinja", "--parallel", "1"], port, "/health")


@contextmanager
def ollama(export, home):
    """The export is imported as its README says. Yields a function that takes messages, and returns the answer."""
    port = free_port()
    own = {"OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1", "OLLAMA_MODELS": str(home / "models")}
    environment = os.environ | own | {"HOME": str(home)}
    with _serving([_OLLAMA, "serve"], port, "/api/version", environment) as ask:
        subprocess.run([_OLLAMA, "create", "mybot"], cwd=export, env=environment, check=True, timeout=200)
        yield lambda messages, **more: ask("/api/chat", model="mybot", messages=messages, stream=False, **more)


def our_prompt(model, messages, speaker=None, tools=(), thinks=None):
    """Returns the ids that `serve` feeds."""
    layout = model.spec.reading_layout
    request = request_for(
        messages, speaker, (), (), (layout.speaker or "assistant") if style_of(layout).shows_names else None
    )
    request.tools = tuple(json.dumps(tool) for tool in tools)
    return request.prompt(layout, model.tokenizer, thinks=thinks)[0].tokens[:-1]


def ids_of(model, text):
    """Returns the ids of a whole prompt, in which special tokens are spelt out."""
    return Tokenizer.from_buffer(model.tokenizer.files["tokenizer.json"]).encode(text, add_special_tokens=False).ids


def prompt_in_llama_cpp(ask, messages, tools=(), **variables):
    """OpenAI's protocol has a call's arguments as a text."""
    messages = json.loads(json.dumps(messages))
    for call in (call["function"] for message in messages for call in message.get("tool_calls", ())):
        call["arguments"] = json.dumps(call["arguments"])
    text = ask("/apply-template", messages=messages, tools=list(tools), chat_template_kwargs=variables)["prompt"]
    return ask("/tokenize", content=text, add_special=True)["tokens"]


def prompt_in_ollama(chat, messages, **more):
    """Returns its text. Ollama calls a message's reasoning `thinking`."""
    messages = [each | {"thinking": each.get("reasoning_content", "")} for each in messages]
    return chat(messages, _debug_render_only=True, **more)["_debug_info"]["rendered_template"]


@torch.no_grad()
def log_probability_gap(ask, model, dialogues):
    """Returns the largest difference from ours, over the 500 likeliest ids at each of a reply's first positions."""
    network, gaps = build_network(model), []
    # The server reports no probabilities with half a character, so it is made to draw a letter. They precede the bias.
    settings = {"n_predict": 1, "n_probs": 500, "logit_bias": [[model.tokenizer.encode(["a"])[0][0], 1000]]}
    for messages in dialogues:
        sample = our_sample(model, messages, model.tokenizer.encode(["Ten minutes, I am sorry."])[0][:4])
        for position, ours in enumerate(logits_of(network, generation_batch([sample])).log_softmax(1)):
            answer = ask("/completion", prompt=sample.tokens[: sample.prefix + position + 1], **settings)
            theirs = answer["completion_probabilities"][0]["top_logprobs"]
            gaps += [abs(each["logprob"] - float(ours[each["id"]])) for each in theirs]
    return max(gaps)
