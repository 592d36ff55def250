"""A model in a chat template reads its whole context, and says when a dialogue outgrows it."""

import io
import sys

import openai
import pytest

from bots import Script, bot_of, model_in, tokenizer_in
from megaplato.data.layouts.chat import Chat, template_of
from megaplato.inference.requests import request_for
from megaplato.storage.model_folder import write_model
from megaplato_kernels import cached_attention
from servers import client_of, serving

NAME, CONTEXT = "qwen2_5", 1024
SYSTEM = {"role": "system", "content": "Be brief. " * 10}


def dialogue(turns):
    roles = "user", "assistant"
    return [SYSTEM, *({"role": roles[at % 2], "content": f"Turn {at} is this."} for at in range(turns))]


def prompt_of(messages):
    return tokenizer_in(NAME).template.prompt(messages).tolist()


def test_few_whole_turns_are_dropped_and_in_steps(monkeypatch):
    model = model_in(NAME, CONTEXT)
    bot, script, counts = bot_of(model, min_tokens=0), Script(monkeypatch, model.tokenizer), []
    for turns in range(21, 71, 2):
        messages = dialogue(turns)
        counts.append(dropped := bot.candidates(messages)[0].dropped_turns)
        assert script.prompts[-1] == prompt_of([SYSTEM, *messages[1 + dropped :]]) and dropped % 2 == 0
        assert bool(dropped) == (len(prompt_of(messages)) > CONTEXT * 7 / 8)
        assert not dropped or CONTEXT * 5 / 8 < len(script.prompts[-1]) <= CONTEXT * 7 / 8
    assert counts[0] == 0 and len(set(counts)) < len(counts) / 2.5


def test_each_reply_may_fill_the_context(monkeypatch):
    model = model_in(NAME, 200)
    dialogues = [[{"role": "system", "content": "a" * length}] for length in (170, 150, 160)]
    responder = bot_of(model, strategy="greedy", min_tokens=200)._responder
    requests = [request_for(each, None, (), ()) for each in dialogues]
    together = [only for (only,) in responder.candidates(requests)]
    assert [each.tokens + len(prompt_of(turns)) for each, turns in zip(together, dialogues, strict=True)] == [200] * 3
    assert [each.text for each in together] == [next(responder.candidates([each]))[0].text for each in requests]


def test_the_client_is_told(tmp_path, command, monkeypatch):
    model = model_in(NAME, CONTEXT)
    expected = bot_of(model, max_tokens=1).candidates(dialogue(61))[0].dropped_turns
    with serving(model, max_tokens=1) as url, client_of(url) as client:
        create = client.chat.completions.with_raw_response.create
        whole, streamed = (create(model="", messages=dialogue(61), stream=stream) for stream in (False, True))
        assert whole.headers["x-dropped-turns"] == streamed.headers["x-dropped-turns"] == str(expected)
        assert whole.parse().dropped_turns == list(streamed.parse())[-1].dropped_turns == expected > 0
        short = create(model="", messages=dialogue(3))
        assert "x-dropped-turns" not in short.headers and "dropped_turns" not in short.parse().to_dict()
        for role in "system", "user":
            with pytest.raises(openai.BadRequestError) as refused:
                create(model="", messages=[{"role": role, "content": "a" * CONTEXT}])
            assert refused.value.code == "context_length_exceeded"
    write_model(model, tmp_path)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO((b"a" * 600 + b"\n") * 2)))
    assert command("chat", tmp_path, "--max-tokens=1")[2].count("no longer reads the first 2 turn") == 1


def test_the_work_follows_what_is_used_of_a_context(monkeypatch):
    masks, rendered, attend, prompt = [], [], cached_attention.scaled_dot_product_attention, Chat.prompt

    def noting_sizes(q, keys, *others, **options):
        masks.append((q.size(2), keys.size(2)))
        return attend(q, keys, *others, **options)

    monkeypatch.setattr(cached_attention, "scaled_dot_product_attention", noting_sizes)
    monkeypatch.setattr(Chat, "prompt", lambda *given, **by: rendered.append(given[0].turns) or prompt(*given, **by))
    model = model_in(NAME, 2**30, layers=2)
    Script(monkeypatch, model.tokenizer)
    bot = bot_of(model)
    assert bot.candidates(dialogue(31))[0].dropped_turns == 0
    assert max(rows for rows, _ in masks) <= 128 < 700 < max(columns for _, columns in masks)
    assert len(list(bot._responder.batches(request_for("Hi", None, (), ()) for _ in range(50)))) == 1
    assert bot_of(model_in(NAME, CONTEXT)).candidates(dialogue(2001))[0].dropped_turns > 1950
    assert max(map(len, rendered)) < 200


@pytest.mark.parametrize("name", [NAME, "phi3"])
def test_a_groups_prompt_is_that_of_its_template(name):
    model = model_in(name, labels="names", speaker="Ann")
    layout, tokenizer = model.spec.reading_layout, model.tokenizer
    user, own = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes"}
    long = [user | {"name": f"阳光花园业主-{each}"} for each in ("张伟", "李娜")]
    for messages in [user], [SYSTEM, *long, own, user], [own, own | {"name": "Di"}, user | {"name": "user"}]:
        ours, _ = request_for(messages, None, (), (), "Ann").prompt(layout, tokenizer)
        assert ours.tokens[:-1] == template_of(layout, tokenizer).prompt(messages, default_speaker="Ann").tolist()
