"""Requests together, too many, and abandoned. The scheduler is held between steps, so nothing depends on timing."""

import json
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from threading import Event

import httpx
import openai
import pytest

from bots import LAYOUT, bot_of, model_of, responder_of
from fixtures import random_model
from jobs import wait_until
from megaplato.inference import cache
from megaplato.inference.requests import request_for
from megaplato.inference.sequence_group import SequenceGroup
from megaplato.model.transformer import Transformer
from megaplato.serving import app, scheduler
from megaplato.storage.model_folder import write_model
from servers import HI, Steps, client_of, posted, response_on, serving

LONG = {"samples": 1, "min_tokens": 13}


@pytest.fixture
def model(corpus):
    return model_of("thread", corpus.tokenizer)


def wait_for_requests(url, count):
    with httpx.Client() as client:
        wait_until(lambda: client.get(f"{url}/health").json()["requests"] == count, 60, 0.01)


def test_requests_are_decoded_together_and_each_is_as_if_alone(model, monkeypatch):
    options = [LONG, {"samples": 3}, {"beams": 3}, {"top_p": 0.8, "temperature": 2}, {"strategy": "greedy"}] * 2
    requests = [
        ([{"role": "user", "content": "so " * at + "?"}], each | {"seed": at}) for at, each in enumerate(options)
    ]
    steps = Steps(monkeypatch)
    with serving(model) as url:
        connections = [posted(url, messages=messages, **fields) for messages, fields in requests]
        wait_for_requests(url, len(requests))
        steps.allow()
        bodies = [json.loads(response_on(each).partition("\r\n\r\n")[2]) for each in connections]
    assert max(steps.sizes) > 5
    expected = [bot_of(model, **fields).reply(messages) for messages, fields in requests]
    assert [body["choices"][0]["message"]["content"] for body in bodies] == expected


def test_a_token_is_sent_before_the_next_is_written(model, monkeypatch):
    steps = Steps(monkeypatch)
    with serving(model) as url, client_of(url) as client:
        steps.allow(4)
        stream = client.chat.completions.create(model="bot", messages=HI, stream=True, seed=0, extra_body=LONG)
        assert next(stream).choices[0].delta.content and len(steps.sizes) <= 5
        steps.allow()
        assert list(stream)[-1].choices[0].finish_reason == "length"


def test_others_are_answered_while_a_prompt_is_being_tokenized(model, monkeypatch):
    has_begun, may_end, encode = Event(), Event(), type(model.tokenizer).encode

    def slow(tokenizer, texts):
        if "huge" in texts:
            has_begun.set()
            may_end.wait(60)
        return encode(tokenizer, texts)

    monkeypatch.setattr(type(model.tokenizer), "encode", slow)
    with serving(model) as url:
        huge = posted(url, messages=[{"role": "system", "content": "huge"}, *HI])
        assert has_begun.wait(60) and response_on(posted(url)).startswith("HTTP/1.1 200")
        wait_for_requests(url, 1)
        may_end.set()
        assert response_on(huge).startswith("HTTP/1.1 200")


def test_a_long_prompt_is_read_in_parts_between_which_others_are_answered(model, monkeypatch):
    long = [{"role": "user", "content": "how are you " * 100}]
    expected = bot_of(model, seed=0, **LONG).reply(long)
    monkeypatch.setitem(cache._PREFILL_CHUNK, "cpu", 8)
    fed, embed = [], Transformer.embed
    monkeypatch.setattr(Transformer, "embed", lambda self, ids, *rest: fed.append(ids) or embed(self, ids, *rest))
    tasks, responder, told = scheduler.Scheduler(), responder_of(model, seed=0, **LONG), []

    def tell(name, event):
        told.append((name, event))
        if isinstance(event, scheduler.GenerationError) or (
            name == "long" and isinstance(event, scheduler.RequestOutput)
        ):
            tasks.stop()

    for name, messages in ("long", long), ("short", HI):
        tasks.submit(
            scheduler.ScheduledRequest(
                SequenceGroup(responder, request_for(messages, None, (), ())), True, partial(tell, name)
            )
        )
    tasks.run()
    assert max(ids.size(1) for ids in fed) == 8 and told[0][0] == "short"
    assert told[-1][1].candidates[0].text == expected


def test_ten_times_the_limit_gets_answers_or_503s(model, monkeypatch):
    monkeypatch.setattr(app, "MOST_REQUESTS", 6)
    monkeypatch.setattr(scheduler, "_MOST_RUNNING", 2)
    steps = Steps(monkeypatch)
    with serving(model) as url, client_of(url) as client:
        admitted = [posted(url, **LONG) for _ in range(6)]
        wait_for_requests(url, 6)
        refused = [response_on(each) for each in [posted(url) for _ in range(54)]]
        assert all(each.startswith("HTTP/1.1 503") and "retry-after: 1" in each for each in refused)
        with pytest.raises(openai.InternalServerError, match="6 requests already") as error:
            client.chat.completions.create(model="bot", messages=HI, stream=True)
        assert (error.value.status_code, error.value.code) == (503, "overloaded")
        steps.allow()
        assert all(response_on(each).startswith("HTTP/1.1 200") for each in admitted)
        wait_for_requests(url, 0)
        assert client.chat.completions.create(model="bot", messages=HI).choices and max(steps.sizes) == 2


def test_one_prompt_that_exceeds_the_cache_runs_beside_short_ones_and_not_beside_another(model, monkeypatch):
    monkeypatch.setattr("megaplato.inference.responder._CACHE_VALUES", 128 * 60)  # 60 tokens
    long = [{"role": "user", "content": "how are you " * 100}]
    steps = Steps(monkeypatch)
    with serving(model) as url:
        connections = [posted(url, messages=messages, **LONG) for messages in (long, HI, long)]
        wait_for_requests(url, 3)
        steps.allow()
        assert all(response_on(each).startswith("HTTP/1.1 200") for each in connections) and max(steps.sizes) == 2


def test_the_running_replies_stay_within_a_batchs_rows(model, monkeypatch):
    steps = Steps(monkeypatch)
    with serving(model) as url:
        connections = [posted(url, samples=100, min_tokens=5, max_tokens=5) for _ in range(4)]
        wait_for_requests(url, 4)
        steps.allow()
        assert all(response_on(each).startswith("HTTP/1.1 200") for each in connections) and max(steps.sizes) == 2


@pytest.mark.parametrize("stream", [False, True])
def test_work_stops_when_the_client_leaves(model, monkeypatch, stream):
    monkeypatch.setattr(scheduler, "_MOST_RUNNING", 1)
    steps = Steps(monkeypatch)
    with serving(model) as url:
        steps.allow(4)
        with posted(url, stream=stream, **LONG):
            wait_until(lambda: len(steps.sizes) == 5)
            with posted(url, stream=stream, **LONG):  # and this one leaves from the queue
                wait_for_requests(url, 2)
        wait_for_requests(url, 0)
        steps.allow()
        assert response_on(posted(url, max_tokens=1)).startswith("HTTP/1.1 200")
    assert len(steps.sizes) == 5 + 1


def test_one_replys_failure_spares_the_others(model, monkeypatch):
    advance = SequenceGroup.advance

    def failing(group, logits):
        if len(logits) == 1 and len(group.search.live[0].token_ids) == 6:
            raise MemoryError("no room")
        advance(group, logits)

    monkeypatch.setattr(SequenceGroup, "advance", failing)
    steps = Steps(monkeypatch)
    with serving(model) as url, client_of(url) as client, ThreadPoolExecutor() as pool:
        spared = posted(url, samples=2, min_tokens=13)
        lost = pool.submit(
            lambda: [*client.chat.completions.create(model="", messages=HI, stream=True, extra_body=LONG)]
        )
        wait_for_requests(url, 2)
        steps.allow()
        assert "no room" in str(lost.exception()) and isinstance(lost.exception(), openai.APIError)
        assert response_on(spared).startswith("HTTP/1.1 200")


def test_a_body_is_bounded_in_size_and_time_though_its_length_is_not_told(model, monkeypatch):
    with serving(model) as url:
        assert httpx.post(f"{url}/v1/chat/completions", content=iter([b" " * 2**19] * 3)).status_code == 413
        monkeypatch.setattr(app, "_SECONDS_FOR_A_BODY", 0.1)
        with socket.create_connection(("127.0.0.1", httpx.URL(url).port), timeout=60) as connection:
            connection.sendall(b"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{")
            assert connection.recv(100).startswith(b"HTTP/1.1 408")
        wait_for_requests(url, 0)


@pytest.mark.parametrize(
    ("key", "headers", "status"),
    [
        (None, {"Origin": "http://localhost:1"}, 403),
        (None, {"Origin": "null"}, 403),
        (None, {"Sec-Fetch-Site": "same-site"}, 403),
        (None, {"Host": "rebound.example", "Origin": "http://rebound.example"}, 403),
        (None, {"Host": "[::1]:9", "Origin": "http://[::1]:9"}, 200),
        ("k", {"Authorization": "Bearer k", "Origin": "app://notes"}, 200),
        ("k", {"Origin": "http://other.example"}, 401),
        (None, {"Origin": "https://proxy.example", "Sec-Fetch-Site": "same-origin"}, 200),
        ("k", {"Authorization": "bearer k", "Host": "proxy.example"}, 200),
        ("k", {"Authorization": "Bearer é".encode()}, 401),
        ("k", {}, 401),
    ],
)
def test_who_may_use_the_model(model, key, headers, status):
    with serving(model, key) as url, httpx.Client(base_url=url, headers=headers) as client:
        responses = [client.post("/v1/chat/completions", json={"messages": HI}), client.get("/v1/models")]
        assert [each.status_code for each in responses] == [status] * 2
        responses += [client.options("/v1/chat/completions"), client.get("/health"), client.get("/")]
        assert [each.status_code for each in responses[2:]] == [405, 200, 200]
        assert not [name for each in responses for name in each.headers if name.startswith("access-control")]


@pytest.mark.parametrize(("address", "key", "warns"), [("0.0.0.0", None, 1), ("0.0.0.0", "k", 0), ("::1", None, 0)])
def test_an_open_server_with_no_key_is_warned_of(model, monkeypatch, address, key, warns):
    """With a stand-in for the socket, since no test may listen beyond loopback."""
    from megaplato.serving import server

    warnings = []
    monkeypatch.setattr(server.log, "warning", lambda *given: warnings.append(given))
    server.Server(responder_of(model), "bot", type("Listener", (), {"getsockname": lambda _: (address, 80)})(), key)
    assert len(warnings) == warns


def test_the_command_finishes_what_is_in_flight_at_sigterm(corpus, tmp_path, monkeypatch, command):
    """The reply is some hundreds of steps long, and is known to have begun when the signal is sent."""
    write_model(random_model(corpus.tokenizer, replace(LAYOUT, max_response=600)), tmp_path / "mine")
    monkeypatch.setenv("MEGAPLATO_API_KEY", "secret")
    arguments = [
        sys.executable,
        "-m",
        "megaplato",
        "serve",
        tmp_path / "mine",
        "--port=0",
        "--device=cpu",
        "--samples=1",
    ]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = process.stdout.readline().split()[-1].removesuffix("/v1")
            assert url.startswith("http://127.0.0.1:") and httpx.get(f"{url}/v1/models").status_code == 401
            code, _, errors = command("serve", tmp_path / "mine", "--port", httpx.URL(url).port)
            assert code == 1 and "Choose another --port" in errors
            with client_of(url, "secret") as client:
                lengths = {"min_tokens": 599, "max_tokens": 599}
                stream = client.chat.completions.create(model="", messages=HI, stream=True, extra_body=lengths)
                assert next(stream).model == "mine"
                process.send_signal(signal.SIGTERM)
                assert list(stream)[-1].choices[0].finish_reason == "length"
                assert process.wait(60) == 0 and "Traceback" not in process.stderr.read()
        finally:
            process.kill()


@pytest.mark.parametrize("key", ["", "two words", "钥匙"])
def test_a_key_that_no_client_could_send_is_refused(command, key, monkeypatch):
    assert "one word" in command("serve", "model", "--api-key", key)[2]
    monkeypatch.setenv("MEGAPLATO_API_KEY", key)
    assert "one word" in command("serve", "model")[2]
