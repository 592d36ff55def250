"""A small random model of each kind that can chat."""

from dataclasses import replace
from functools import cache

import tokenizers

from fixtures import random_model
from megaplato import Chatbot
from megaplato.config import SampleLayout
from megaplato.inference.responder import Responder
from megaplato.inference.search import Search
from megaplato.storage.model_folder import read_model
from megaplato.text.tokenizers.chat import TEMPLATE_FILE, ChatTokenizer
from trl_templates import NAMED, description_of, jinja_of

LAYOUT = SampleLayout(max_context=64, max_response=14, max_knowledge=16)


def model_of(kind, tokenizer):
    if kind == "latent":
        return replace(
            random_model(tokenizer, LAYOUT, "latent"), evaluator=random_model(tokenizer, LAYOUT, "coherence")
        )
    if kind == "plato":
        return random_model(tokenizer, replace(LAYOUT, style="plato", max_turns=15), "plato", architecture="plato")
    return random_model(tokenizer, replace(LAYOUT, style="thread") if kind == "thread" else LAYOUT, roles=4)


@cache
def tokenizer_in(name):
    """The tokenizer of one of TRL's templates, with a token that a trainer might have added."""
    inner = tokenizers.Tokenizer.from_buffer(description_of(name))
    inner.add_special_tokens(["<|wave|>"])
    return ChatTokenizer.of(
        {"tokenizer.json": inner.to_str().encode(), TEMPLATE_FILE: jinja_of(name).encode()}, NAMED, []
    )


def model_in(name, context=2048, layers=1, **layout):
    """A model in one of TRL's templates, which was trained on samples far shorter than its context."""
    layout = replace(LAYOUT, **{"style": "thread", "labels": "roles"} | layout)
    return random_model(tokenizer_in(name), layout, architecture="llama", positions=context, layers=layers)


class Script:
    """Has every reply be `ids` and then the end token, wherever the search allows it, and notes the prompts."""

    def __init__(self, monkeypatch, tokenizer):
        self.ids, self.prompts = [], []
        self._inner = tokenizers.Tokenizer.from_buffer(tokenizer.files["tokenizer.json"])
        start, advance = Search.__init__, Search.advance

        def noting(search, prompts, *rest):
            self.prompts += [each.sample.tokens[:-1] for each in prompts]
            start(search, prompts, *rest)

        def scripted(search, logits):
            logits[:, [*self.ids, tokenizer.closing][min(len(search.live[0].token_ids), len(self.ids))]] += 1000
            advance(search, logits)

        monkeypatch.setattr(Search, "__init__", noting)
        monkeypatch.setattr(Search, "advance", scripted)

    def write(self, text):
        self.ids = self._inner.encode(text).ids


def responder_of(model, **decoding):
    return Responder.load(model, None, "cpu", "fp32", **decoding)


def bot_of(model, **decoding):
    return Chatbot(responder_of(model, **decoding))


def with_layout(folder, **changed):
    model = read_model(folder)
    return replace(model, spec=replace(model.spec, sample_layout=replace(model.spec.sample_layout, **changed)))
