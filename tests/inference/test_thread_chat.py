"""A thread model in a chat, and under the commands that read files."""

import io
import json
import math
import re
import sys
from dataclasses import replace

import pytest

from fixtures import chain, random_model
from megaplato import Chatbot
from megaplato.config import SampleLayout
from megaplato.inference.cache import KVCache
from megaplato.inference.requests import request_for
from megaplato.model.transformer import Transformer
from megaplato.storage.model_folder import read_model, write_model

LAYOUT = SampleLayout(max_context=120, max_response=8, style="thread")
TURNS = ["Hi!", "How are you today?", "I like to ski.", "What is your major?", "Do you like pizza?", "Bye"] * 2


def saved(corpus, folder, layout=LAYOUT):
    write_model(random_model(corpus.tokenizer, layout, roles=4), folder)
    return folder


def bot_at(folder):
    return Chatbot.load(folder, device="cpu", seed=1, samples=3)


@pytest.mark.parametrize(
    ("max_knowledge", "position"), [(0, "after_context"), (20, "before_context"), (20, "after_context")]
)
def test_remembering_the_last_turns_changes_no_reply(corpus, tmp_path, max_knowledge, position):
    """Through cuts of the context, a turn that is asked again, one that is taken back, and a new dialogue."""
    folder = saved(
        corpus, tmp_path, replace(LAYOUT, max_context=48, max_knowledge=max_knowledge, knowledge_position=position)
    )
    bot = bot_at(folder)
    for turns in [*(TURNS[:count] for count in (1, 3, 5, 5, 4, 7, 9, 11)), TURNS[2:5]]:
        found, expected = (each.candidates(turns, persona="i ski") for each in (bot, bot_at(folder)))
        assert [each.text for each in found] == [each.text for each in expected]
        assert [each.score for each in found] == pytest.approx([each.score for each in expected], abs=1e-4)


def test_a_new_turn_costs_only_what_has_been_said_since(corpus, tmp_path, monkeypatch):
    bot, fed, embed = bot_at(saved(corpus, tmp_path)), [], Transformer.embed
    monkeypatch.setattr(Transformer, "embed", lambda self, ids, *rest: fed.append(ids) or embed(self, ids, *rest))
    for count in 1, 3, 5:
        fed.clear()
        bot.reply(TURNS[:count])
        new = corpus.tokenizer.encode(TURNS[max(0, count - 2) : count])
        assert fed[0].size(1) == sum(len(pieces) + 2 for pieces in new)


def test_a_persona_outlasts_the_cuts_of_a_model_with_no_place_for_it(corpus):
    (persona,) = corpus.tokenizer.encode(["your persona: i ski"])
    for count in range(1, len(TURNS)):
        sample = request_for(TURNS[:count], None, ["i ski"], ()).fitted(
            replace(LAYOUT, max_context=48), corpus.tokenizer
        )
        assert sample.tokens[1 : 1 + len(persona)] == persona and sample.roles[0] == sample.roles[-1]
        assert sample.prefix <= 48


def test_the_commands_agree_and_skip_no_reply(corpus, tmp_path, command):
    folder, file = saved(corpus, tmp_path / "model"), tmp_path / "talk.jsonl"
    texts = ["Hi!", "so very long " * 100, "I see.", "Bye"]
    file.write_text("\n".join(message.to_json() for message in chain("a", *texts)))

    def lines(*arguments):
        code, out, errors = command(*arguments)
        assert code == 0, errors
        return [*map(json.loads, out.splitlines())]

    found = [value for line in lines("score", folder, file) for value in line["token_logprobs"]]
    measures = json.loads(command("evaluate", folder, file, "--json")[1])
    assert (measures["samples"], measures["tokens"]) == (3, len(found))
    assert measures["perplexity"] == pytest.approx(2.718281828 ** (-sum(found) / len(found)), rel=1e-4)
    replies = corpus.tokenizer.encode(texts[1:])
    scored = [
        corpus.tokenizer.decode(pieces[:7]) if len(pieces) >= 7 else f"{text}\n"
        for text, pieces in zip(texts[1:], replies, strict=True)
    ]
    assert measures["bits_per_byte"] == pytest.approx(-sum(found) / math.log(2) / len("".join(scored)), rel=1e-4)
    bot = Chatbot.load(folder, device="cpu", seed=1)
    written = [line["response"] for line in lines("generate", folder, file, "--seed=1")]
    assert written == [bot.reply(texts[:count]) for count in (1, 2, 3)]


def test_a_groups_model_speaks_as_whom_it_is_told(chat_model, tmp_path, command, monkeypatch):
    model = read_model(chat_model("qwen2")[1])
    layout = replace(model.spec.sample_layout, labels="names", speaker="Ann")
    write_model(replace(model, spec=replace(model.spec, sample_layout=layout)), tmp_path)
    prompts, prefill = [], KVCache.prefill
    monkeypatch.setattr(KVCache, "prefill", lambda *given: prompts.extend(given[1]) or prefill(*given))

    def labels(*options):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"Hi\n/as Cy\n/bot Di\nHello\n")))
        assert command("chat", tmp_path, "--max-tokens=2", *options)[0] == 0
        return re.findall(r"<\|im_start\|>([A-Za-z]+)", "".join(map(model.tokenizer.token, prompts[-1].sample.tokens)))

    assert labels("--seed=1") == ["system", "someone", "Ann", "Cy", "Di"]
    assert labels("--seed=1", "--speaker=Bob") == ["system", "someone", "Bob", "Cy", "Di"]
