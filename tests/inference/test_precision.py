"""A CPU's default precision: products in bf16, and all else in float32."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from bots import LAYOUT
from megaplato.config import LoraConfig, ModelConfig, ObjectiveConfig
from megaplato.inference import cache as caching
from megaplato.inference import loading
from megaplato.inference.loading import load
from megaplato.inference.options import DecodingOptions
from megaplato.inference.requests import request_for
from megaplato.inference.responder import Responder
from megaplato.inference.scoring import scores
from megaplato.inference.sequence_group import SequenceGroup, next_logits
from megaplato.interop.hugging_face import open_hugging_face
from megaplato.model.spec import ModelSpec
from megaplato.model.weights import initial_weights
from megaplato.model.wrapped.quantising import has_bitsandbytes
from megaplato.objectives import objective_of
from megaplato.objectives.building import model_from
from megaplato_kernels import streaming
from megaplato_kernels.linear import has_amx
from wrapped_models import save_wrapped

TURNS = ["Hi!", "How are you today?", "I like to ski.", "What is your major?", "Do you like pizza?"]
THREAD = replace(LAYOUT, style="thread")


@pytest.fixture
def narrows(monkeypatch):
    """Has the default be bf16 on any CPU, and for a tiny model."""
    monkeypatch.setattr(loading, "_gains_from_bf16", lambda _: True)


def model_of(tokenizer, layout=LAYOUT, objective="generation", hidden=64, **size):
    """It has heads that the C kernel takes, and weights small enough that it does not magnify rounding."""
    spec = ModelSpec.of(
        ModelConfig(2, hidden, 2, **size), layout, tokenizer.size, ObjectiveConfig(objective, latents=4)
    )
    weights = initial_weights(objective_of(spec).parameter_shapes(), 0.08, 0, torch.device("cpu"))
    return model_from(spec, tokenizer, weights)


def request(turns):
    return request_for(turns, None, (), ())


def results(generator):
    """Returns the logits of a first step, and all that `score` gives for a reply."""
    group = SequenceGroup(Responder(generator, None, DecodingOptions(seed=0)), request(TURNS))
    group.start()
    (pieces,) = generator.tokenizer.encode(TURNS[-1:])
    (scored,) = scores(generator, [request(TURNS[:-1]).fitted(generator.layout, generator.tokenizer, pieces)])
    return next_logits([group])[0], np.concatenate([np.ravel(value) for value in scored.values()])


def assert_near_but_not_equal(found, expected, tolerance):
    assert found[0].dtype == torch.float32 and not torch.equal(found[0], found[0].bfloat16().float())
    assert 1e-4 < (found[0] - expected[0]).abs().max() < tolerance
    assert found[1] == pytest.approx(expected[1], abs=tolerance, rel=0.01)


@pytest.mark.parametrize(
    ("has_bf16", "hidden", "dtype", "narrow"),
    [(True, 256, None, True), (False, 256, None, False), (True, 128, None, False), (True, 256, "fp32", False)],
)
def test_the_default_is_bf16_where_it_pays(corpus, monkeypatch, has_bf16, hidden, dtype, narrow):
    monkeypatch.setattr(loading, "has_bf16_matmul", lambda: has_bf16)
    block = load(model_of(corpus.tokenizer, hidden=hidden), "cpu", dtype).model.blocks["0"]
    assert (block.matrices.dtype == torch.bfloat16) == narrow and block.vectors.dtype == torch.float32


@pytest.mark.parametrize("has_kernel", [True, False])
@pytest.mark.parametrize("kind", ["generation", "latent", "plato", "llama"])
def test_our_models_follow_float32(corpus, narrows, monkeypatch, kind, has_kernel):
    if not has_kernel:
        monkeypatch.setattr(streaming, "_kernel", lambda _: None)
    stored = {
        "llama": lambda: model_of(corpus.tokenizer, THREAD, architecture=kind),
        "plato": lambda: model_of(corpus.tokenizer, replace(LAYOUT, style=kind, max_turns=15), kind, architecture=kind),
    }.get(kind, lambda: model_of(corpus.tokenizer, objective=kind))()
    assert_near_but_not_equal(*(results(load(stored, "cpu", dtype)) for dtype in (None, "fp32")), 0.03)


@pytest.mark.parametrize(
    ("family", "base"), [("qwen3.5", None), ("gpt-oss", None), ("mamba2", None), ("gemma4", "bf16"), ("lfm2", "nf4")]
)
def test_wrapped_models_follow_float32(narrows, tmp_path, family, base):
    if base == "nf4" and not has_bitsandbytes():
        pytest.skip("bitsandbytes is not installed")
    lora = {"lora": LoraConfig(2, 4.0, base)} if base else {}
    stored = open_hugging_face(str(save_wrapped(family, tmp_path, noise=0.05)), **lora)
    assert_near_but_not_equal(*(results(load(stored, "cpu", dtype)) for dtype in (None, "fp32")), 0.08)


@pytest.mark.parametrize("dtype", [None, "bf16"])
def test_a_fine_tune_that_is_finer_than_bf16_is_kept(corpus, narrows, dtype):
    """Every weight has grown by a thousandth, which rounding to the nearest would take back."""
    start = model_of(corpus.tokenizer).in_precision(torch.bfloat16)
    tuned = replace(start, weights=lambda name: start.weights(name).float() * 1.001)
    before, after = (
        load(each, "cpu", dtype).model.blocks["0"].matrices.double().abs().sum() for each in (start, tuned)
    )
    assert after / before == pytest.approx(1.001, abs=2e-4)


@pytest.mark.skipif(has_amx() or not streaming.can_stream(torch.bfloat16, 64), reason="the products are not all ours")
@pytest.mark.parametrize("architecture", ["llama", "plato2"])
def test_other_requests_and_the_memory_change_no_bit_of_a_reply(corpus, narrows, monkeypatch, architecture):
    generator = load(model_of(corpus.tokenizer, THREAD, architecture=architecture), "cpu", None)
    decoding = DecodingOptions(samples=3, seed=0, min_tokens=8, max_tokens=8)
    alone = next(Responder(generator, None, decoding).candidates([request(TURNS)]))

    monkeypatch.setitem(caching._PREFILL_CHUNK, "cpu", 7)
    busy = Responder(generator, None, decoding)
    groups = [SequenceGroup(busy, request(turns)) for turns in (TURNS[:3], TURNS, *[TURNS[1:]] * 12)]
    for group in groups:
        group.start()
    while not groups[1].candidates:
        for group, logits in zip(groups, next_logits(groups), strict=True):
            group.advance(logits)
    assert groups[1].candidates == sorted(alone, key=lambda each: -each.score)
