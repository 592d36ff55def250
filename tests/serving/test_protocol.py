"""OpenAI's own SDK against the server, whose replies must be `Chatbot`'s."""

import json
import math
from dataclasses import replace
from unittest import mock

import httpx
import openai
import pytest

from bots import bot_of, model_of, with_layout
from megaplato.serving import app
from megaplato.storage.model_folder import read_model
from servers import HI, client_of, serving

DIALOGUE = [
    {"role": "system", "content": "I ski."},
    {"role": "user", "content": "Hi! 你好"},
    {"role": "assistant", "content": "Hello."},
    {"role": "user", "content": "How are you?"},
]
KINDS = ["stage 1", "latent", "thread", "plato"]
WITH_NO_TEMPLATE = pytest.mark.parametrize("served", KINDS, indirect=True)


@pytest.fixture(scope="module", params=[*KINDS, "template"])
def served(request, corpus, chat_model):
    if request.param == "template":
        model = read_model(chat_model("qwen2")[1])
    else:
        model = model_of(request.param, corpus.tokenizer)
    with serving(model, "secret", max_tokens=13) as url, client_of(url, "secret") as client:
        yield model, client


@pytest.fixture(scope="module")
def plain(corpus):
    model = model_of("stage 1", corpus.tokenizer)
    with serving(model) as url, client_of(url) as client:
        yield model, client


def create(client, messages=DIALOGUE, **options):
    return client.chat.completions.create(model="any name", messages=messages, **{"seed": 1} | options)


def test_a_reply_is_chatbots_streamed_or_not(served):
    model, client = served
    expected = bot_of(model, seed=1, max_tokens=13).candidates(DIALOGUE)
    completion = create(client, extra_body={"show_candidates": True})
    (choice,) = completion.choices
    assert (choice.message.role, choice.message.content, choice.z) == ("assistant", expected[0].text, expected[0].z)
    assert choice.finish_reason == ("stop" if expected[0].has_ended else "length")
    assert [each["text"] for each in completion.candidates] == [each.text for each in expected]
    assert [each["coherence"] for each in completion.candidates] == pytest.approx([each.coherence for each in expected])
    type(completion).model_validate(completion.to_dict())  # which the SDK does not do by itself

    *chunks, last = create(client, stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == choice.message.content
    assert [chunk.choices[0].delta.role for chunk in chunks] == ["assistant"] + [None] * (len(chunks) - 1)
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + [choice.finish_reason]
    assert (len(chunks) > 2) == (len(expected) == 1)
    assert (last.choices, last.usage) == ([], completion.usage) and last.usage.completion_tokens == expected[0].tokens
    assert len({type(chunk).model_validate(chunk.to_dict()).id for chunk in [*chunks, last]}) == 1


def test_n_gives_the_best_candidates(served):
    _, client = served
    completion = create(client, n=3, extra_body={"show_candidates": True})
    texts = [choice.message.content for choice in completion.choices]
    assert texts == [each["text"] for each in sorted(completion.candidates, key=lambda each: -each["score"])[:3]]
    with client.chat.completions.stream(model="bot", messages=DIALOGUE, seed=1, n=3) as stream:
        assert [choice.message.content for choice in stream.until_done().current_completion_snapshot.choices] == texts
    assert len(create(client, n=30, top_p=0.9, max_tokens=2).choices) == 30


@pytest.mark.parametrize("stream", [False, True])
def test_errors_are_the_sdks_own(served, stream):
    _, client = served
    with pytest.raises(openai.AuthenticationError) as refused:
        create(client.with_options(api_key="wrong"), stream=stream)
    assert refused.value.code == "invalid_api_key"
    with pytest.raises(openai.BadRequestError, match="at least one turn") as refused:
        create(client, [], stream=stream)
    assert refused.value.type == "invalid_request_error"
    with pytest.raises(openai.APIStatusError, match="1,048,576 bytes") as refused:
        create(client, [{"role": "user", "content": "a" * 2**21}], stream=stream)
    assert (refused.value.status_code, refused.value.code) == (413, "request_too_large")
    with pytest.raises(openai.NotFoundError, match="/v1/chat/completions"):
        client.responses.create(model="bot", input="Hi", stream=stream)


def test_the_model_is_listed(served):
    _, client = served
    assert [each.id for each in client.models.list()] == ["bot"] and client.models.retrieve("a/b").id == "bot"
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="secre").models.list()
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="secrets").models.retrieve("bot")


@pytest.mark.parametrize(
    ("fields", "decoding"),
    [
        ({"temperature": 0, "top_p": 0.9, "top_k": 40}, {"strategy": "greedy"}),
        ({"temperature": 0.5, "top_p": 1, "top_k": -1, "max_tokens": -1}, {"temperature": 0.5, "top_p": 1}),
        ({"top_p": 1}, {"top_p": 1}),
        ({"top_k": 0}, {"top_p": 1}),
        ({"top_p": 1, "strategy": "topp"}, {"top_p": 1}),
        ({"top_p": 1, "top_k": 3}, {"top_k": 3}),
        ({"top_p": 1, "top_k": -1, "beams": 2}, {"beams": 2}),
        ({"top_p": 0.5, "max_completion_tokens": 3, "max_tokens": 9}, {"top_p": 0.5, "max_tokens": 3}),
        ({"top_p": 0.5, "top_k": 3, "max_tokens": 10**6}, {"top_p": 0.5, "top_k": 3}),
        ({"beams": 2, "temperature": 0, "block_ngrams": 2}, {"beams": 2, "block_ngrams": 2}),
        (
            {"samples": 2, "repetition_penalty": False, "stop": "e"},
            {"samples": 2, "repetition_penalty": False, "stop": "e"},
        ),
        ({"repetition_penalty": 1.5}, {"repeat_penalty": 1.5}),
        ({"repetition_penalty": 1, "frequency_penalty": 0, "tools": [], "tool_choice": "auto", "stop": [""]}, {}),
        ({"tools": [{"function": {"name": "look"}}], "tool_choice": "none"}, {}),
        (dict.fromkeys(["n", "temperature", "top_p", "stop", "stream", "max_tokens", "response_format"]), {}),
    ],
)
def test_options_are_for_one_request(plain, fields, decoding):
    model, client = plain
    found = create(client, extra_body=fields | {"show_candidates": True}).candidates
    expected = bot_of(model, seed=1, **decoding).candidates(DIALOGUE)
    assert [(each["text"], each["score"]) for each in found] == [(each.text, each.score) for each in expected]


@pytest.mark.parametrize("stream", [False, True])
def test_penalties_and_biases_change_the_reply(plain, stream):
    model, client = plain

    def reply(**fields):
        found = create(client, temperature=0, stream=stream, **fields)
        if stream:
            return "".join(chunk.choices[0].delta.content or "" for chunk in found)
        return found.choices[0].message.content

    ((token,),) = model.tokenizer.encode(["the"])
    assert reply(logit_bias={str(token): 100}, max_tokens=3) == "the the the"
    for name in "presence_penalty", "frequency_penalty":
        assert reply() != reply(**{name: -2}) == bot_of(model, strategy="greedy", **{name: -2}).reply(DIALOGUE)


def test_a_field_that_is_not_offered_is_named(plain, monkeypatch):
    _, client = plain
    warnings = []
    monkeypatch.setattr(app.log, "warning", lambda _, name: warnings.append(name))
    fields = {"min_p": 0.1, "typical_p": None, "user": "Ann", "functions": [], "max_tokens": 1}
    assert create(client, extra_body=fields).ignored_fields == ["min_p"]
    assert list(create(client, extra_body=fields, stream=True))[-1].ignored_fields == ["min_p"]
    assert warnings == ['"min_p"'] and "ignored_fields" not in create(client, max_tokens=1).to_dict()


def test_a_system_message_alone_and_a_null_content_are_answered(served):
    model, client = served

    def score(messages):
        return create(client, messages, max_tokens=3).choices[0].decode_score

    assert score(DIALOGUE[:1]) != score([DIALOGUE[0] | {"content": "I swim."}])
    null, refusal = {"role": "assistant", "content": None}, {"type": "refusal", "refusal": "Hello."}
    same = [[null, DIALOGUE[2]], [null | {"refusal": "Hello."}], [null | {"content": [refusal]}]]
    expected = bot_of(model, seed=1, max_tokens=3).candidates(DIALOGUE)[0].decode_score
    assert [score([*DIALOGUE[:2], *each, DIALOGUE[3]]) for each in same] == pytest.approx([expected] * 3, abs=2e-4)


def test_the_commands_options_are_defaults(corpus):
    model = model_of("stage 1", corpus.tokenizer)
    asked = {}, {"temperature": 2}, {"extra_body": {"samples": 3}}
    with serving(model, strategy="greedy", max_tokens=5) as url, client_of(url) as client:
        replies = [create(client, **options).choices[0].message.content for options in asked]
    options = {"strategy": "greedy"}, {"temperature": 2, "samples": 1, "seed": 1}, {"samples": 3, "seed": 1}
    assert replies == [bot_of(model, max_tokens=5, **each).reply(DIALOGUE) for each in options]


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"messages": "Hi"}, "messages: Input should be a valid list"),
        ({"messages": ["Hi"]}, "messages.0: Input should be an object"),
        ({"messages": HI * 3000}, "at most 2048"),
        ({"messages": [{"role": "bot", "content": "Hi"}]}, "messages.0.role"),
        ({"messages": [{"role": "user"}]}, "content must be a string"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "image_url"),
        ({"messages": [{"role": "user", "content": [{"type": "text"}]}]}, "content must be a string"),
        ({"n": 0}, "n: Input should be greater"),
        ({"n": 129}, "128"),
        ({"n": 2, "temperature": 0}, "only 1 candidate"),
        ({"samples": 5000}, "limit is 128"),
        ({"beams": 500}, "limit is 128"),
        ({"temperature": -1}, "temperature"),
        ({"top_p": 2}, "top_p"),
        ({"max_tokens": 0}, "max_tokens is 0"),
        ({"strategy": "best", "temperature": 0}, "strategy: Input should be 'greedy'"),
        ({"stop": ["a"] * 17}, "stop"),
        ({"samples": 2, "temperature": 0}, "With a temperature of 0"),
        ({"presence_penalty": 3}, "presence_penalty is 3.0, and must be at most 2"),
        ({"repetition_penalty": 0}, "repeat_penalty is 0"),
        ({"logit_bias": {"5": 101}}, "logit_bias.5 is 101.0, and must be at most 100"),
        ({"logit_bias": {"the": 1}}, "logit_bias.the"),
        ({"logit_bias": {"50256": -100}}, "ids go from 0"),
        ({"logit_bias": {"0": 1}}, "never writes"),
        ({"messages": [*HI, {"role": "assistant", "text": "Hi"}]}, "content must be a string"),
        ({"logprobs": True}, "logprobs"),
        ({"top_logprobs": 3}, "logprobs"),
        ({"modalities": ["text", "audio"]}, "only text"),
        ({"function_call": {"name": "look"}}, "Send tools"),
        ({"tools": [{"function": {"name": "look"}}]}, "takes no tools"),
        ({"tool_choice": "required"}, "no tools"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"speaker": "Ann"}, "names of speakers"),
    ],
)
def test_mistakes(plain, fields, complaint):
    with pytest.raises(openai.BadRequestError, match=complaint):
        create(plain[1], extra_body=fields)


@pytest.mark.parametrize(
    ("body", "status"),
    [
        (b"", 400),
        (b"[]", 400),
        (b"[" * 100_000, 400),
        (b"\xff\xfe\xfa", 400),
        (b'{"messages": [{"role": "user", "content": "a"}], "temperature": NaN}', 400),
        (b'\xef\xbb\xbf{"messages": [{"role": "user", "content": "half an emoji: \\ud83d"}]}', 200),
    ],
    ids=range(6),
)
def test_bodies_as_curl_sends_them(plain, body, status):
    response = httpx.post(f"{plain[1].base_url}chat/completions", content=body)
    assert (response.status_code, "error" in response.json()) == (status, status == 400)


def test_name_is_the_speaker(chat_model):
    model = with_layout(chat_model("qwen3")[1], labels="names", speaker="Ann")
    messages = [{"role": "assistant", "content": "Tea?"}, {"role": "user", "name": "Cy", "content": "Yes"}]
    named = [messages[0] | {"name": "Di"}, messages[1]]
    with serving(model, max_tokens=5) as url, client_of(url) as client:
        assert client.models.retrieve("bot").speaker == "Ann"
        found = [create(client, messages), create(client, named), create(client, named, extra_body={"speaker": "Ed"})]
    bot = bot_of(model, seed=1, max_tokens=5)
    expected = [
        bot.candidates([(first, "Tea?"), ("Cy", "Yes")], speaker=speaker)[0].score
        for first, speaker in [("Ann", "Ann"), ("Di", "Di"), ("Di", "Ed")]
    ]
    assert [each.choices[0].score for each in found] == pytest.approx(expected, abs=2e-4) and len({*expected}) == 3


@pytest.mark.parametrize("stream", [False, True])
def test_a_diverged_model_is_a_server_error(corpus, stream):
    model = model_of("stage 1", corpus.tokenizer)
    with serving(replace(model, weights=lambda name: model.weights(name) * math.nan)) as url, client_of(url) as client:
        with pytest.raises(openai.InternalServerError, match="not finite"):
            create(client, stream=stream)
        assert json.loads(httpx.get(f"{url}/health").text)["status"] == "ok"


@WITH_NO_TEMPLATE
def test_a_huge_request_is_read_as_chatbot_reads_it_and_its_middle_is_never_tokenized(served, monkeypatch):
    model, client = served
    words = [f"so {number} and" for number in range(6000)]
    messages = [{"role": "system", "content": " ".join(words)}, {"role": "user", "content": " ".join(words[::-1])}]
    options = {"strategy": "greedy", "max_tokens": 3}
    expected = bot_of(model, **options).candidates(messages, persona=words[:2000])[0]
    sizes, encode = [], type(model.tokenizer).encode
    monkeypatch.setattr(
        type(model.tokenizer), "encode", lambda self, texts: sizes.append(sum(map(len, texts))) or encode(self, texts)
    )
    completion = create(client, messages, extra_body=options | {"persona": words[:2000]})
    assert completion.choices[0].decode_score == pytest.approx(expected.decode_score, abs=2e-4)
    assert max(sizes) < 64 * model.spec.sample_layout.longest < len(messages[0]["content"])


@WITH_NO_TEMPLATE
def test_what_the_model_did_not_read_whole_is_named(served):
    _, client = served

    def truncated(system, *turns):
        messages = [{"role": "system", "content": system}, *({"role": "user", "content": each} for each in turns)]
        return create(client, messages, max_tokens=1).to_dict().get("truncated")

    long = "how are you " * 200
    assert truncated("I ski.", long, " Hi,\n 你好 <s> ") is None
    assert (truncated("I ski.", long), truncated(long, "Hi")) == (["message"], ["system"])


def test_a_failure_to_lay_out_a_prompt_is_a_server_error(plain, monkeypatch):
    monkeypatch.setattr(app, "SequenceGroup", mock.Mock(side_effect=MemoryError("no room")))
    with client_of(str(plain[1].base_url).removesuffix("/v1/")) as client:  # the server closes this connection
        with pytest.raises(openai.InternalServerError, match="no room") as failed:
            create(client)
        assert failed.value.code == "server_error"
