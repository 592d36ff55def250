"""The penalties and biases, against OpenAI's formula and transformers' code."""

from collections import Counter

import pytest
import torch
from transformers import RepetitionPenaltyLogitsProcessor

from bots import LAYOUT
from megaplato.inference.options import DecodingOptions
from megaplato.inference.requests import request_for
from megaplato.inference.search import Prompt, Search


@pytest.mark.parametrize("strategy", [{"strategy": "greedy"}, {"samples": 3}, {"beams": 3}])
@pytest.mark.parametrize(
    "penalties",
    [
        {"presence_penalty": 1.5},
        {"frequency_penalty": 0.7},
        {"presence_penalty": -0.5, "frequency_penalty": 2, "logit_bias": {10: -100, 11: 1.5}},
        {"repeat_penalty": 1.8},
    ],
)
def test_a_search_with_penalties_is_one_over_logits_that_have_them(corpus, strategy, penalties):
    tokenizer = corpus.tokenizer
    prompts = [Prompt(request_for(text, None, (), ()).fitted(LAYOUT, tokenizer)) for text in ("how are you", "fine")]
    usual = torch.full([tokenizer.size], -9.0)
    likely = [10, 11, 12, 13, *prompts[0].sample.tokens[1:4]]  # so few that they recur
    usual[likely] = torch.tensor([3, 1.1, 0.3, -0.4, 2.2, -0.9, 1.7])

    def by_the_formula(hypothesis):
        logits, sample = usual.clone(), prompts[hypothesis.prompt].sample
        for token, bias in penalties.get("logit_bias", {}).items():
            logits[token] += bias
        for token, count in Counter(hypothesis.token_ids).items():
            logits[token] -= count * penalties.get("frequency_penalty", 0) + penalties.get("presence_penalty", 0)
        seen = torch.tensor([[*sample.tokens[: sample.prefix + 1], *hypothesis.token_ids]])
        return RepetitionPenaltyLogitsProcessor(penalties.get("repeat_penalty", 1.0))(seen, logits[None])[0]

    def found(logits_of, **options):
        search = Search(prompts, DecodingOptions.of({}, temperature=0.8, **strategy, **options), LAYOUT, tokenizer)
        return [each for own in search.run(lambda live: torch.stack([*map(logits_of, live)])) for each in own]

    ours, expected, plain = found(lambda _: usual, **penalties), found(by_the_formula), found(lambda _: usual)
    assert [each.score for each in ours] == pytest.approx([each.score for each in expected], abs=1e-5)
    assert [sorted(each.token_ids) for each in ours] != [sorted(each.token_ids) for each in plain]


def test_a_top_p_of_1_draws_each_token_as_often_as_it_is_likely(corpus):
    tokenizer, shares = corpus.tokenizer, torch.tensor([0.02] * 25 + [0.5])
    logits = torch.full([tokenizer.size], -50.0)
    logits[10:36] = shares.log()
    prompt = Prompt(request_for("a", None, (), ()).fitted(LAYOUT, tokenizer))
    search = Search([prompt], DecodingOptions.of({}, top_p=1, samples=4000, max_tokens=1), LAYOUT, tokenizer)
    (found,) = search.run(lambda live: logits.repeat(len(live), 1))
    counts = Counter(each.token_ids[0] for each in found)
    assert [counts[token] / 4000 for token in range(10, 36)] == pytest.approx(shares.tolist(), abs=0.015)
