"""A small random model of each kind that can chat."""

from dataclasses import replace

from fixtures import random_model
from megaplato import Chatbot
from megaplato.config import SampleLayout
from megaplato.inference.responder import Responder
from megaplato.storage.model_folder import read_model

LAYOUT = SampleLayout(max_context=64, max_response=14, max_knowledge=16)


def model_of(kind, tokenizer):
    if kind == "latent":
        return replace(
            random_model(tokenizer, LAYOUT, "latent"), evaluator=random_model(tokenizer, LAYOUT, "coherence")
        )
    if kind == "plato":
        return random_model(tokenizer, replace(LAYOUT, style="plato", max_turns=15), "plato", architecture="plato")
    return random_model(tokenizer, replace(LAYOUT, style="thread") if kind == "thread" else LAYOUT, roles=4)


def responder_of(model, **decoding):
    return Responder.load(model, None, "cpu", "fp32", **decoding)


def bot_of(model, **decoding):
    return Chatbot(responder_of(model, **decoding))


def with_layout(folder, **changed):
    model = read_model(folder)
    return replace(model, spec=replace(model.spec, sample_layout=replace(model.spec.sample_layout, **changed)))
