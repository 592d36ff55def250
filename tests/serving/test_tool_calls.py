"""Tools and reasoning through OpenAI's own SDK, `Chatbot` and `chat`, from a model whose tokens are scripted."""

import io
import json
import re
import sys

import openai
import pytest
import tokenizers

from bots import Script, bot_of, model_in
from megaplato.errors import UserError
from megaplato.storage.model_folder import write_model
from servers import HI, client_of, serving

PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": PARAMETERS}} for name in ("sky", "map")]
THOUGHT = "<think>\nHm, 你好.\n</think>\n\n"


def call(name, city):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {{"city": "{city}"}}}}\n</tool_call>'


@pytest.fixture(scope="module")
def model():
    return model_in("qwen3")


@pytest.fixture(scope="module")
def client(model):
    with serving(model) as url, client_of(url) as client:
        yield client


@pytest.fixture
def script(model, monkeypatch):
    return Script(monkeypatch, model.tokenizer)


def create(client, messages=HI, **fields):
    return client.chat.completions.create(model="bot", messages=messages, **fields)


def calls_in(message):
    return [(each.function.name, json.loads(each.function.arguments)["city"]) for each in message.tool_calls or ()]


def their_ids(model, messages, **variables):
    from transformers import PreTrainedTokenizerFast

    files = model.tokenizer.files
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer.from_buffer(files["tokenizer.json"]))
    template = files["chat_template.jinja"].decode()
    found = tokenizer.apply_chat_template(messages, chat_template=template, add_generation_prompt=True, **variables)
    return found["input_ids"]


def test_calls_and_their_results_go_round_as_in_transformers(model, client, script):
    script.write(f"{THOUGHT}Wait.\n{call('sky', 'Łódź')}\n{call('map', 'Rome')}")
    completion = create(client, tools=TOOLS, reasoning_effort="high")
    type(completion).model_validate(completion.to_dict())
    with client.chat.completions.stream(model="bot", messages=HI, tools=TOOLS, reasoning_effort="high") as stream:
        deltas = [event.chunk.choices[0].delta.to_dict() for event in stream if event.type == "chunk"]
        streamed = stream.get_final_completion()
    assert all(sum(key in delta for delta in deltas) > 3 for key in ("content", "reasoning_content"))
    assert script.prompts == [their_ids(model, HI, tools=TOOLS, enable_thinking=True)] * 2

    for (choice,) in completion.choices, streamed.choices:
        message = choice.message
        assert (choice.finish_reason, message.content, message.reasoning_content) == (
            "tool_calls",
            "Wait.",
            "Hm, 你好.",
        )
        assert calls_in(message) == [("sky", "Łódź"), ("map", "Rome")]
        ids = [each.id for each in message.tool_calls]
        assert len(set(ids)) == 2 and all(re.fullmatch("[A-Za-z0-9]{9}", each) for each in ids)

    script.write("Sunny.")
    results = [
        {"role": "tool", "tool_call_id": id_, "content": text} for id_, text in zip(ids, ["sun", ""], strict=True)
    ]
    (choice,) = create(client, [*HI, message, *results], tools=TOOLS).choices
    assert (choice.finish_reason, choice.message.to_dict()) == ("stop", {"role": "assistant", "content": "Sunny."})
    assert bot_of(model).message([*HI, message, *results], tools=TOOLS) == choice.message.to_dict()
    expected = their_ids(model, [*HI, message.to_dict(), *results], tools=TOOLS, enable_thinking=False)
    assert script.prompts[2:] == [expected] * 2


def test_tool_choice_and_parallel_tool_calls(model, client, script):
    script.write(text := f"{call('sky', 'Rome')}\n{call('sky', 'Oslo')}")
    message = create(client, tools=TOOLS, parallel_tool_calls=False).choices[0].message
    assert (message.content, calls_in(message)) == (None, [("sky", "Rome")])
    message = (
        create(client, tools=TOOLS, tool_choice={"type": "function", "function": {"name": "map"}}).choices[0].message
    )
    assert calls_in(message) == [("map", "Rome"), ("sky", "Oslo")]
    script.ids[0] = script.ids[5]  # so that it would open no call by itself
    assert calls_in(create(client, tools=TOOLS, tool_choice="required").choices[0].message)[0] == ("sky", "Rome")
    script.write(text)
    assert create(client, tools=TOOLS, tool_choice="none").choices[0].message.content == text == bot_of(model).reply(HI)
    assert script.prompts[-2] == their_ids(model, HI, enable_thinking=False)


def test_a_call_that_is_cut_off_is_text(client, script):
    script.write(f"Wait.\n{call('sky', 'Rome')}")
    chunks = [chunk.choices[0] for chunk in create(client, tools=TOOLS, max_tokens=14, stream=True)]
    assert "".join(each.delta.content or "" for each in chunks) == 'Wait.\n<tool_call>\n{"name'
    assert chunks[-1].finish_reason == "length" and not any(each.delta.tool_calls for each in chunks)


def test_a_search_stops_at_the_token_that_ends_a_call(monkeypatch):
    model = model_in("glm4moe")
    Script(monkeypatch, model.tokenizer).write("<tool_call>sky\n</tool_call><|observation|>more")
    (found,) = bot_of(model).candidates(HI, tools=TOOLS)
    assert (found.text, found.tool_calls[0][:2]) == ("", ("sky", "{}"))


@pytest.mark.parametrize(
    ("fields", "thinks"),
    [
        ({"reasoning_effort": "none"}, False),
        ({"chat_template_kwargs": {"enable_thinking": True}}, True),
        ({"chat_template_kwargs": {"enable_thinking": False}, "reasoning_effort": "low"}, False),
    ],
)
def test_a_request_switches_thinking(model, client, script, fields, thinks):
    assert "ignored_fields" not in create(client, max_tokens=1, extra_body=fields).to_dict()
    assert script.prompts == [their_ids(model, HI, enable_thinking=thinks)]


def test_chat_and_chatbot_keep_a_thought_that_the_prompt_opens_out_of_the_text(tmp_path, command, monkeypatch):
    model = model_in("qwen3_6")
    write_model(model, tmp_path)
    Script(monkeypatch, model.tokenizer).write("Let me see.\n</think>\n\nHello.")
    bot = bot_of(model, think=True)
    assert bot.reply(HI) == "".join(bot.stream(HI)) == "Hello." and bot.candidates(HI)[0].reasoning == "Let me see."
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"Hi\n")))
    code, out, errors = command("chat", tmp_path, "--think")
    assert (code, out) == (0, "Hello.\n") and "Let me see.\n" in errors


def calling(arguments):
    return {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "sky", "arguments": arguments}}]}


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"tools": [{"type": "web_search"}]}, "A tool must be like"),
        ({"tools": "sky"}, "must be a list"),
        ({"tools": TOOLS, "tool_choice": "any"}, "must be auto, none"),
        ({"tools": TOOLS, "tool_choice": {"function": {"name": "sea"}}}, "not among the tools"),
        ({"messages": [*HI, {"role": "tool", "content": "sun"}]}, "must follow"),
        ({"messages": [*HI, calling("{}")]}, "with the result must follow"),
        ({"messages": [*HI, calling("{")]}, "must be a JSON object"),
        ({"messages": [*HI, calling('{"a":' * 600 + "1" + "}" * 600)]}, "nested"),
    ],
)
def test_mistakes(client, fields, complaint):
    with pytest.raises(openai.BadRequestError, match=complaint):
        create(client, extra_body=fields)


def test_a_model_says_what_it_cannot_do():
    with pytest.raises(UserError, match="cannot be parsed"):
        bot_of(model_in("olmo3_instruct")).message(HI, tools=TOOLS)
    model = model_in("phi3")
    with pytest.raises(UserError, match="that supports reasoning"):
        bot_of(model, think=True)
    with serving(model, max_tokens=1) as url, client_of(url) as client:
        for fields in {"tools": TOOLS}, {"messages": [*HI, calling("{}")]}:
            with pytest.raises(openai.BadRequestError, match="takes no tools"):
                create(client, **fields)
        found = create(client, reasoning_effort="high", extra_body={"chat_template_kwargs": {"mood": "calm"}})
        assert found.ignored_fields == ["reasoning_effort", "chat_template_kwargs.mood"]
