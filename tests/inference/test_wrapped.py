"""Decoding of the models that transformers builds, against transformers' own `generate` and against whole passes."""

from functools import cache

import pytest
import torch

from fixtures import DEVICE
from megaplato.config import LoraConfig
from megaplato.errors import UserError
from megaplato.inference import cache as caching
from megaplato.inference import loading
from megaplato.inference import responder as responding
from megaplato.inference.loading import load
from megaplato.inference.options import DecodingOptions
from megaplato.inference.requests import request_for
from megaplato.inference.responder import Responder
from megaplato.inference.search import Search
from megaplato.inference.sequence_group import SequenceGroup, next_logits
from megaplato.interop.hugging_face import open_hugging_face
from megaplato.model.wrapped import frozen
from megaplato.model.wrapped.quantising import has_bitsandbytes
from wrapped_models import FAMILIES, save_wrapped, their_model

TURNS = ["Hi!", "How are you today?", "I like to ski.", "What is your major?", "Do you like pizza?"]
DIALOGUES = [TURNS[:1], TURNS, TURNS[2:]]
# Between them: a delta rule, convolutions, a soft cap, heads of two sizes, sinks, windows, and the fall-back.
KINDS = ["qwen3.5", "lfm2", "gemma2", "gemma4", "gpt-oss", "mamba2"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return cache(lambda family, **changed: save_wrapped(family, tmp_path_factory.mktemp("hf"), **changed))


@pytest.fixture(scope="module")
def models(saved):
    """By family: ours, and theirs."""

    @cache
    def both(family):
        return load(open_hugging_face(str(saved(family))), DEVICE, "fp32"), their_model(saved(family)).to(DEVICE)

    return both


def request(turns):
    return request_for(turns, None, (), ())


def responder_of(generator, **options):
    return Responder(generator, None, DecodingOptions.of({}, **{"max_tokens": 10, "seed": 0} | options))


@pytest.fixture
def steps(monkeypatch):
    """For each step of any search: its live hypotheses, the ids of their paths, and the logits that it was given."""
    noted, start, advance = [], Search.__init__, Search.advance

    def starting(search, prompts, *rest):
        search.prompts = [each.sample.tokens[: each.sample.prefix + 1] for each in prompts]
        start(search, prompts, *rest)

    def advancing(search, logits):
        paths = [(*search.prompts[each.prompt], *each.token_ids) for each in search.live]
        noted.append((search.live, paths, logits.clone()))
        advance(search, logits)

    monkeypatch.setattr(Search, "__init__", starting)
    monkeypatch.setattr(Search, "advance", advancing)
    return noted


@torch.no_grad()
def assert_each_is_as_if_alone(steps, theirs):
    """Every step's logits must be those of its path, fed whole to the untouched model."""
    expected = {}
    for path in sorted({path for _, paths, _ in steps for path in paths}, key=len, reverse=True):
        if path not in expected:
            logits = theirs(torch.tensor([path], device=DEVICE), use_cache=False).logits[0]
            expected |= {path[: row + 1]: logits[row] for row in range(len(path))}
    found = torch.cat([logits for _, _, logits in steps])
    wanted = torch.stack([expected[path] for _, paths, _ in steps for path in paths])
    torch.testing.assert_close(found, wanted, atol=2e-4, rtol=0)


def rows_fed(monkeypatch, generator):
    """Returns a list that gains the rows of each pass."""
    fed, embed = [], generator.model.embed
    monkeypatch.setattr(generator.model, "embed", lambda ids, *rest: fed.append(ids.size(1)) or embed(ids, *rest))
    return fed


@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_replies_equal_generates(models, family, steps):
    ours, theirs = models(family)
    assert ours.spec.wrapped.takes_trees == (family != "mamba2")
    responder = responder_of(ours, strategy="greedy", min_tokens=12, max_tokens=12)
    (batch,) = responder.batches([request(TURNS)])
    (found,) = responder._search(batch)
    prompt = torch.tensor(steps[0][1], device=DEVICE)
    banned = [*ours.tokenizer.ends, *range(ours.tokenizer.size, ours.spec.vocab_size)]
    options = {"attention_mask": torch.ones_like(prompt), "output_logits": True, "return_dict_in_generate": True}
    expected = theirs.generate(prompt, do_sample=False, max_new_tokens=12, suppress_tokens=banned, **options)
    assert prompt.size(1) > 64 and list(found.hypothesis.token_ids) == expected.sequences[0, prompt.size(1) :].tolist()
    torch.testing.assert_close([logits for _, _, logits in steps], list(expected.logits), atol=2e-4, rtol=0)


@pytest.mark.parametrize("family", KINDS)
def test_samples_of_a_batch_of_prompts_are_as_if_alone(models, family, steps, monkeypatch):
    """Candidates and prompts leave at different steps, until a single one is left."""
    monkeypatch.setattr("megaplato_kernels.cached_attention._MAX_ELEMENTS", 20_000)
    ours, theirs = models(family)
    lengths = [[8, 1], [2, 3], [5, 10]]
    monkeypatch.setattr(Search, "_is_over", lambda _, each: len(each.token_ids) == lengths[each.prompt][each.draw])
    list(responder_of(ours, samples=2, min_tokens=10).candidates(map(request, DIALOGUES)))
    assert [len(live) for live, _, _ in steps] == [6, 5, 4, 3, 3, 2, 2, 2, 1, 1]
    assert_each_is_as_if_alone(steps, theirs)


@pytest.mark.parametrize("dialogues", [1, 2])
@pytest.mark.parametrize("family", KINDS)
def test_beams_are_as_if_alone(models, family, dialogues, steps):
    ours, theirs = models(family)
    list(responder_of(ours, beams=3, max_tokens=8).candidates(map(request, DIALOGUES[:dialogues])))
    assert any(len({each.parent for each in live}) < len(live) for live, _, _ in steps[2:])
    assert_each_is_as_if_alone(steps, theirs)


@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("bamba", {"attn_layer_indices": [1], "mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 16}),
        ("recurrent_gemma", {"num_hidden_layers": 3, "lru_width": 32, "attention_window_size": 6, "head_dim": 8}),
    ],
)
def test_the_fall_back_gives_positions_and_needs_no_cache(family, sizes, steps, tmp_path):
    """Bamba does not count the tokens in its cache, and RecurrentGemma keeps its states in its layers."""
    ours = load(open_hugging_face(str(save_wrapped(family, tmp_path, **sizes))), DEVICE, "fp32")
    list(responder_of(ours, samples=2, max_tokens=3).candidates(map(request, DIALOGUES[:2])))
    assert_each_is_as_if_alone(steps, their_model(tmp_path).to(DEVICE))


@pytest.mark.parametrize("family", KINDS)
def test_drafts_that_are_read_in_parts_and_step_together_are_as_if_alone(models, family, steps, monkeypatch):
    monkeypatch.setitem(caching._PREFILL_CHUNK, torch.device(DEVICE).type, 30)
    ours, theirs = models(family)
    options = {"samples": 2}, {"samples": 1}, {"beams": 2}
    waiting = [
        SequenceGroup(responder_of(ours, **own), request(turns)) for own, turns in zip(options, DIALOGUES, strict=True)
    ]
    running, parts, most = [], 0, 0
    while waiting or running:
        if waiting and waiting[0].prefill_chunk():
            parts += 1
        elif waiting:
            running.append(waiting.pop(0))
            running[-1].start()
        for group, logits in zip(running, next_logits(running) if running else [], strict=True):
            group.advance(logits)
        running, most = [group for group in running if not group.candidates], max(most, len(running))
    assert most == 3 and (parts > 2) == (family != "mamba2")
    assert_each_is_as_if_alone(steps, theirs)


@pytest.mark.parametrize("family", ["qwen3.5", "lfm2", "gemma4"])
def test_later_turns_go_on_from_the_memory(models, family, steps, monkeypatch):
    """A turn follows, is asked again, is changed at its very end, and is taken back."""
    ours, theirs = models(family)
    responder, fed, costs = responder_of(ours, samples=1, max_tokens=2), rows_fed(monkeypatch, ours), []
    for turns in TURNS[:3], TURNS, TURNS, [*TURNS[:4], TURNS[4][:-1]], [*TURNS[:2], "No, I do not like to ski at all."]:
        fed.clear()
        next(responder.candidates([request(turns)]))
        costs.append(sum(fed[:-2]))
    assert_each_is_as_if_alone(steps, theirs)
    first, second, _, _, last = (len(paths[0]) - 1 for _, paths, _ in steps[::2])
    if family == "gemma4":
        assert costs[:3] == [first, second - first, 1] and costs[4] < last / 2
    else:  # states serve only a prompt that begins with all that they have read
        assert costs == [first, second - first + 16, 16, costs[3], last] and costs[3] <= 16


@pytest.mark.parametrize(
    ("family", "token", "states"),
    [("gemma4", 2 * 2 * (16 + 32 + 16 + 32), 0), ("qwen3.5", 2 * 2 * 16, 64 * 3 + 4 * 8 * 8), ("mamba2", 1, 2 * 832)],
)
def test_batches_are_sized_by_what_the_cache_holds(models, family, token, states, monkeypatch):
    ours, theirs = models(family)
    responder = responder_of(ours, samples=9)
    assert responder.footprint[:3] == pytest.approx((theirs.num_parameters(), token, states), rel=0.01)
    (whole,) = responder.batches([request(TURNS)])
    prefix = whole.prompts[0].sample.prefix
    candidate = 10 * token + states + (prefix * token if family == "mamba2" else 0)
    monkeypatch.setattr(responding, "_WEIGHTS_FOR_A_CACHE_VALUE", 10**9)
    monkeypatch.setattr(responding, "_CACHE_VALUES", prefix * token + int(4.1 * candidate))
    assert [len(batch.prompts[0].draws) for batch in responder.batches([request(TURNS)])] == [4, 4, 1]


@pytest.mark.skipif(not has_bitsandbytes(), reason="bitsandbytes is not installed")
def test_a_base_stays_quantised_if_it_must_and_replies_the_same(saved, steps, monkeypatch):
    stored = open_hugging_face(str(saved("qwen3.5", intermediate_size=512)), lora=LoraConfig(2, 4.0, "nf4"))
    expansions, expand = [], frozen.dequantise
    monkeypatch.setattr(frozen, "dequantise", lambda *given: expansions.append(1) or expand(*given))
    size = 4 * their_model(saved("qwen3.5", intermediate_size=512)).num_parameters()
    for free in 2 * size, size:
        monkeypatch.setattr(loading, "_free_bytes", lambda _, free=free: free)
        responder = responder_of(load(stored, DEVICE, "fp32"), samples=1, max_tokens=1)
        expansions.clear()
        next(responder.candidates([request(TURNS)]))
        assert bool(expansions) == (free == size)
    torch.testing.assert_close(steps[0][2], steps[1][2])
    assert size / 16 < responder.footprint.weights < size / 12


def test_a_model_that_cannot_fit_is_refused_with_a_remedy_that_works(saved, models, monkeypatch):
    stored, size = open_hugging_face(str(saved("lfm2"))), 4 * models("lfm2")[1].num_parameters()
    monkeypatch.setattr(loading, "_free_bytes", lambda _: size)
    with pytest.raises(UserError, match=r"do not fit.*Use --dtype bf16"):
        load(stored, DEVICE, "fp32")
    assert next(responder_of(load(stored, DEVICE, "bf16"), samples=2).candidates([request(TURNS)]))
    monkeypatch.setattr(loading, "_free_bytes", lambda _: size / 2)
    with pytest.raises(UserError, match="Use a device with"):
        load(stored, DEVICE, "fp32")
