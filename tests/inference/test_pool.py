"""The pool of keys and values that a model's requests share, and the one call of attention that reads it."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from bots import bot_of, model_of, responder_of
from megaplato.inference import pool as pooling
from megaplato.inference.cudnn import without_cudnn_attention
from megaplato.inference.pool import KVPool, pool_of
from megaplato.inference.requests import request_for
from megaplato.inference.sequence_group import SequenceGroup, next_logits
from megaplato_kernels.cached_attention import CachedAttention

TEXTS = ["hi", "what is your major then", "no", "do you like pizza"]


def started(responder, text):
    group = SequenceGroup(responder, request_for([text], None, (), ()))
    group.start()
    return group


def finished(group):
    while not group.candidates:
        group.advance(*next_logits([group]))
    return [each.text for each in group.candidates]


def slots_held(responder):
    return max(layer.size(2) for layer in pool_of(responder.generator.model)._layers.values())


def test_a_step_attends_once_a_layer_for_all_requests(corpus, monkeypatch):
    responder, calls, attend = (
        responder_of(model_of("stage 1", corpus.tokenizer), samples=3),
        [],
        CachedAttention.__call__,
    )
    groups = [started(responder, text) for text in TEXTS]
    monkeypatch.setattr(CachedAttention, "__call__", lambda *given: calls.append(len(given[2])) or attend(*given))
    next_logits(groups)
    assert calls == [12, 12]


def test_dropped_requests_free_their_slots_and_the_pool_shrinks_again(corpus, monkeypatch):
    monkeypatch.setattr(pooling, "_SPARE_SLOTS", 0)
    responder = responder_of(model_of("stage 1", corpus.tokenizer), samples=5)
    groups = [started(responder, TEXTS[1]) for _ in range(20)]
    next_logits(groups)
    each = groups[0].prompt.prefix + 5  # the candidates share the prefix
    assert 20 * each <= slots_held(responder) <= 20 * each * 9 / 8
    del groups
    for _ in range(20):
        next_logits([started(responder, TEXTS[1])])
    assert slots_held(responder) <= 2 * each


def test_a_request_for_which_memory_runs_out_ends_no_other(corpus, monkeypatch):
    monkeypatch.setattr(pooling, "_SPARE_SLOTS", 20)
    responder, layer = responder_of(model_of("stage 1", corpus.tokenizer), samples=1, seed=0), KVPool.layer
    expected, running = finished(started(responder, "hi")), started(responder, "hi")

    def within_memory(pool, site, k):
        if site and pool._capacity > 60:
            raise MemoryError
        return layer(pool, site, k)

    monkeypatch.setattr(KVPool, "layer", within_memory)
    with pytest.raises(MemoryError):
        started(responder, "so very long " * 30)
    assert finished(running) == expected


def test_threads_may_share_a_chatbot(corpus, monkeypatch):
    monkeypatch.setattr(pooling, "_SPARE_SLOTS", 0)
    bot = bot_of(model_of("thread", corpus.tokenizer), samples=3, seed=0)
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(bot.reply, 3 * TEXTS)) == 3 * [bot.reply(text) for text in TEXTS]


@pytest.mark.parametrize("was_on", [True, False])
def test_cudnn_attention_is_off_only_within_passes_even_if_they_overlap(was_on):
    switches = torch.backends.cuda
    before = switches.cudnn_sdp_enabled()
    switches.enable_cudnn_sdp(was_on)
    try:
        first, second = (without_cudnn_attention(torch.device("cuda")) for _ in range(2))
        first.__enter__()
        second.__enter__()
        assert not switches.cudnn_sdp_enabled()
        first.__exit__(None, None, None)
        second.__exit__(None, None, None)
        assert switches.cudnn_sdp_enabled() == was_on
    finally:
        switches.enable_cudnn_sdp(before)
