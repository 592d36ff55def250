"""Replies that are written a token at a time, against those that are written whole."""

import io
import random
import sys
from dataclasses import replace
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from bots import LAYOUT, bot_of, model_of
from chat_models import our_sample, their_ids
from fixtures import DEVICE, knover_tokenizer, random_model
from megaplato import Chatbot
from megaplato.cli.chat import _print_as_written
from megaplato.errors import UserError
from megaplato.inference import prefix_cache, responder, search
from megaplato.inference.requests import request_for
from megaplato.inference.responder import Responder
from megaplato.inference.sequence_group import SequenceGroup, next_logits
from megaplato.inference.stopping import final_text, settled
from megaplato.model.transformer import Transformer
from megaplato.storage.model_folder import read_model

DIALOGUES = [["hi"], ["how are you", "fine and you", "what is your major then"], ["no", "so"]]


@pytest.mark.parametrize("kind", ["stage 1", "latent", "thread", "plato"])
def test_a_stream_and_a_batch_are_the_reply(corpus, kind):
    for options in {}, {"top_k": 5, "samples": 1}:
        bot = bot_of(model_of(kind, corpus.tokenizer), seed=0, **options)
        replies = [bot.reply(turns, persona="i ski") for turns in DIALOGUES]
        streams = [list(bot.stream(turns, persona="i ski")) for turns in DIALOGUES]
        assert ["".join(parts) for parts in streams] == replies == bot.replies(iter(DIALOGUES), persona="i ski")
        assert (max(map(len, streams)) > 1) == (len(bot.candidates("hi")) == 1)
    assert bot.replies([]) == [] and bot.reply(iter(DIALOGUES[1]), persona="i ski") == replies[1]
    with pytest.raises(TypeError, match="list of dialogues"):
        bot.replies(DIALOGUES[1])


@pytest.mark.parametrize("kind", ["stage 1", "latent", "thread"])
def test_drafts_that_join_at_any_step_are_as_if_alone(corpus, kind, monkeypatch):
    """The pool grows and reuses its slots meanwhile, and some need several batches."""
    monkeypatch.setattr("megaplato.inference.pool._SPARE_SLOTS", 3)
    monkeypatch.setattr(responder, "_MOST_HYPOTHESES", 4)
    usual = Responder.load(model_of(kind, corpus.tokenizer), None, DEVICE, "fp32", seed=0)
    options = [{"samples": 1}, {"samples": 6}, {"strategy": "beam", "beams": 2}, {"samples": 1, "stop": ("e",)}]
    work = [
        (replace(usual, decoding=replace(usual.decoding, **each)), request_for(turns, None, (), ()))
        for each, turns in zip(options, DIALOGUES * 2, strict=False)
    ]
    groups, running, chance = [SequenceGroup(*each) for each in work], [], random.Random(0)
    waiting = groups.copy()
    while waiting or running:
        if waiting and (not running or chance.random() < 0.4):
            running.append(waiting.pop())
            running[-1].start()
        for group, logits in zip(running, next_logits(running), strict=True):
            group.advance(logits)
        running = [group for group in running if not group.candidates]
    for group, (own, request) in zip(groups, work, strict=True):
        alone = sorted(next(own.candidates([request])), key=lambda each: -each.score)
        assert [each.text for each in group.candidates] == [each.text for each in alone]
        assert [each.score for each in group.candidates] == pytest.approx([each.score for each in alone], abs=2e-4)


def test_a_stop_text_ends_a_reply_where_it_begins(corpus):
    model, options = model_of("stage 1", corpus.tokenizer), {"strategy": "greedy", "min_tokens": 13}
    whole = bot_of(model, **options).reply("hi")
    stop = whole[len(whole) // 2 :][:4]
    bot = bot_of(model, stop=["never", stop], **options)
    (found,) = bot.candidates("hi")
    assert found.text == whole[: whole.index(stop)] == "".join(bot.stream("hi"))
    assert found.has_ended and found.tokens < 13
    with pytest.raises(UserError, match=r"stop.* must have at least 1 character"):
        bot_of(model, stop="")


@pytest.fixture(scope="module")
def tokenizers(corpus, chat_model):
    return corpus.tokenizer, knover_tokenizer(), read_model(chat_model("qwen2")[1]).tokenizer


@given(st.text("ab ,你好🙂é\n", max_size=12), st.lists(st.text("ab你 ", min_size=1, max_size=3), max_size=2))
def test_what_is_streamed_is_never_taken_back(tokenizers, text, stops):
    for tokenizer in tokenizers:
        (ids,) = tokenizer.encode([text])
        texts = [tokenizer.decode(ids[:count]) for count in range(len(ids) + 1)]
        end = next((at for at, each in enumerate(texts) if any(stop in each for stop in stops)), len(ids))
        assert all(final_text(texts[end], stops).startswith(settled(each, stops)) for each in texts[:end])


@pytest.mark.parametrize("family", [None, "qwen2"])
def test_a_reply_that_is_cut_off_ends_in_a_whole_character(corpus, chat_model, monkeypatch, family):
    model = read_model(chat_model(family)[1]) if family else model_of("stage 1", corpus.tokenizer)
    (ids,) = model.tokenizer.encode(["a 鑫鑫"])  # the second is three tokens, one for each byte
    monkeypatch.setattr(search.Search, "_choose", lambda _, __, live: torch.tensor([[ids[len(live[0].token_ids)]]]))
    for missing, expected in enumerate(["a 鑫鑫", "a 鑫", "a 鑫"]):
        bot = bot_of(model, strategy="greedy", max_tokens=len(ids) - missing)
        assert bot.reply("hi") == "".join(bot.stream("hi")) == expected


def test_chat_prints_a_reply_as_it_is_written(stored_as, command, monkeypatch):
    printed = []
    monkeypatch.setattr("megaplato.cli.chat.print_line", lambda text, end="\n": printed.append(text + end))
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"hi\n")))
    assert command("chat", stored_as(), "--samples=1", "--seed=1", "--min-tokens=9")[0] == 0
    reply = Chatbot.load(stored_as(), device="cpu", samples=1, seed=1, min_tokens=9).reply("hi")
    assert "".join(printed) == " ".join(reply.split()) + "\n" and sum(map(bool, printed)) > 4


@pytest.mark.parametrize(
    ("is_terminal", "expected"), [(True, "bot> omg yes\n     at six?\n"), (False, "omg yes ⏎ at six?\n")]
)
def test_chat_keeps_a_bursts_messages_apart(monkeypatch, capfd, is_terminal, expected):
    monkeypatch.setattr(sys, "stdin", mock.Mock(isatty=lambda: is_terminal))
    for parts in ["omg yes\nat six?\n"], " omg yes\nat six?\n":  # whole, and a character at a time
        _print_as_written("bot> ", [mock.Mock(text=part, reasoning="") for part in parts])
        sys.stdout.flush()
        assert capfd.readouterr().out == expected


def test_messages_as_clients_send_them(corpus):
    def sample(messages):
        return request_for(messages, None, (), ()).fitted(LAYOUT, corpus.tokenizer)

    def parts(*texts):
        return [{"type": "text", "text": text} for text in texts]

    plain = [("system", "a"), ("user", "b\nc"), ("assistant", "d"), ("user", "e")]
    messages = [
        {"role": "developer", "content": parts("a")},
        {"role": "user", "content": parts("b", "c")},
        {"role": "assistant", "content": None, "tool_calls": []},
        {"role": "assistant", "content": "d", "name": "Bot"},
        {"role": "user", "content": "e"},
    ]
    assert sample(messages) == sample([{"role": role, "content": text} for role, text in plain])
    assert max(sample(messages).roles) == 1 and max(sample([*messages[:4], messages[4] | {"name": "Cy"}]).roles) == 2


def test_a_system_message_alone_is_the_templates_prompt_or_else_a_turn(corpus, chat_model):
    alone = [{"role": "system", "content": "Greet me."}]
    folder, imported = chat_model("qwen2")
    assert our_sample(read_model(imported), alone).tokens[:-1] == their_ids(folder, alone)
    for kind in "stage 1", "thread", "plato":
        model = model_of(kind, corpus.tokenizer)
        assert our_sample(model, alone) == our_sample(model, ["Greet me."])


@pytest.mark.parametrize("names", [("a", "b", "c", "d"), ("Bob",) * 4, ("assistant", "user", None, "Bob")])
def test_a_name_never_changes_a_role_in_a_template_that_shows_none(chat_model, names):
    model = read_model(chat_model("qwen2")[1])
    plain = [{"role": role, "content": "Hi"} for role in ("user", "assistant") * 2]
    named = [message | {"name": name} for message, name in zip(plain, names, strict=True)]
    for speaker in None, "assistant":
        assert our_sample(model, named, speaker=speaker) == our_sample(model, plain)
    with pytest.raises(TypeError):
        our_sample(model, [plain[0], {"role": "assistant", "text": "Hi"}])


def test_samples_are_drawn_within_the_caches_room_and_come_out_the_same(corpus, monkeypatch):
    bot = bot_of(model_of("latent", corpus.tokenizer), samples=9, seed=0)
    whole = [each.text for each in bot.candidates("hi")]
    monkeypatch.setattr(responder, "_CACHE_VALUES", 128 * 70)  # 70 tokens
    batches = list(bot._responder.batches([request_for("hi", None, (), ())]))
    assert len(batches) > 8 and max(batch.fullness for batch in batches) <= 1
    assert [each.text for each in bot.candidates("hi")] == whole


def test_several_chats_are_remembered_within_a_bound(corpus, monkeypatch):
    model = random_model(corpus.tokenizer, replace(LAYOUT, style="thread"), roles=4)
    bot, fed, embed = bot_of(model, max_tokens=1), [], Transformer.embed
    monkeypatch.setattr(Transformer, "embed", lambda self, ids, *rest: fed.append(ids) or embed(self, ids, *rest))

    def rows_fed(turns):
        fed.clear()
        bot.reply(turns)
        return fed[0].size(1)

    first = [rows_fed(turns) for turns in DIALOGUES]
    assert min(first) > 1 and [rows_fed(turns) for turns in DIALOGUES] == [1, 1, 1]
    monkeypatch.setattr(prefix_cache, "_MOST_VALUES", 1)
    rows_fed(DIALOGUES[0])
    assert rows_fed(DIALOGUES[1]) > 1


@pytest.mark.parametrize("spread", [0.1, 10])
def test_the_short_way_to_a_nucleus_draws_what_a_whole_sort_does(corpus, monkeypatch, spread):
    logits = spread * torch.linspace(-3, 3, corpus.tokenizer.size).repeat(50, 1)  # with no ties, whose order is free
    decoding = replace(bot_of(model_of("stage 1", corpus.tokenizer), top_p=0.9)._responder.decoding, samples=50)
    prompt = search.Prompt(request_for("a", None, (), ()).fitted(LAYOUT, corpus.tokenizer))

    def drawn():
        found = search.Search([prompt], decoding, LAYOUT, corpus.tokenizer)
        found.advance(logits.clone())
        return [each.token_ids for each in found.found[0]]

    monkeypatch.setattr(search, "_USUAL_NUCLEUS", 64)
    short = drawn()
    monkeypatch.setattr(search, "_USUAL_NUCLEUS", 1)
    assert short == drawn()
