"""The excerpts of comparisons: each is there once, within bounded rows, on any corpus."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fixtures import TOKENIZER
from megaplato.config import SampleLayout
from megaplato.data.comparisons.cutting import BAD, GOOD, MOST_REPLIES
from megaplato.data.comparisons.index import FamilyIndex, LabelIndex, PairIndex
from megaplato.data.comparisons.merging import SamplePath, merged_length, merged_pass
from megaplato.data.comparisons.mixture import ComparisonMixture
from megaplato.data.corpus import Corpus
from megaplato.data.mixture import Mixture, place_of
from megaplato.data.sample import Sample
from megaplato.text.message import Message
from preferences import prepared, rated_forest, texts

LAYOUT = SampleLayout(40, 16, style="thread")


@st.composite
def samples(draw):
    tokens = draw(st.lists(st.integers(0, 1), min_size=3, max_size=6))
    zeros = [0] * len(tokens)
    return Sample(tokens, zeros, [*range(len(tokens))], zeros, zeros, draw(st.integers(1, len(tokens) - 2)))


@given(st.lists(samples(), max_size=8), st.booleans())
def test_each_read_row_sees_what_it_would_alone(found, is_causal):
    found = [each._replace(is_causal=is_causal) for each in found]
    inputs = merged_pass(found, [len(each.targets) for each in found])
    first, end, tokens = inputs.packing.first, inputs.packing.end, inputs.ids[0].numpy()

    def seen_by(row):
        return np.flatnonzero((first <= row) & (row < end))

    rows = iter(inputs.output_tokens[inputs.predictors].tolist())
    for sample in found:
        for place in range(sample.prefix, len(sample.tokens) - 1):
            path = seen_by(next(rows))
            assert tokens[path].tolist() == sample.tokens[: place + 1]
            assert seen_by(path[0]).tolist() == path[: 1 if is_causal else sample.prefix].tolist()
    assert inputs.num_tokens == merged_length(map(SamplePath.of, found))
    if is_causal:
        assert inputs.num_tokens == len(
            {tuple(each.tokens[:stop]) for each in found for stop in range(1, len(each.tokens))}
        )


def everything(mixture):
    keys = mixture.keys("train", np.arange(mixture.size("train")))
    return keys, mixture.comparisons(keys), [reply for key in keys.tolist() for reply in mixture.replies_in(key)]


@pytest.mark.parametrize("index", [PairIndex, FamilyIndex, LabelIndex])
def test_two_corpora_have_each_comparison_once_and_no_place_twice(tmp_path, index):
    corpora = [prepared(rated_forest(seed, 6), tmp_path / str(seed), TOKENIZER).corpora for seed in (0, 1)]
    mixture = ComparisonMixture(Mixture(corpora), LAYOUT, index, 0)
    keys, found, replies = everything(mixture)
    if index is LabelIndex:
        ours = [
            (*place_of(reply), {GOOD: True, BAD: False}[label])
            for reply, label in zip(replies, found.labels, strict=True)
        ]
        stored = [each.labels["train"] for each in mixture.corpora]
    else:
        ours = [(*place_of(replies[chosen]), place_of(replies[rejected])[1]) for chosen, rejected in found.pairs]
        stored = [each.pairs["train"] for each in mixture.corpora]
    assert Counter(ours) == Counter((number, *each) for number, own in enumerate(stored) for each in own.tolist())
    places = np.concatenate([*map(mixture.places, keys.tolist())])
    assert sorted(places) == [*range(len(mixture.reference))]


def test_a_large_family_takes_bounded_excerpts_and_linear_work(tmp_path, monkeypatch):
    count, laid_out, sample = 1000, Counter(), Corpus.sample
    replies = [Message("t", str(at), "q", "B", f"{at} {texts()[at % 50]}", rank=at) for at in range(count)]
    corpus = prepared([Message("t", "q", None, "A", "Well?"), *replies], tmp_path / "corpus", TOKENIZER)
    monkeypatch.setattr(Corpus, "sample", lambda *each: laid_out.update([each[1]]) or sample(*each))
    mixture = ComparisonMixture(corpus, SampleLayout(128, 128, style="thread"), PairIndex, 0)
    assert len(laid_out) == count and laid_out.total() < 1.1 * count
    keys, found, _ = everything(mixture)
    assert len(found.pairs) == len(corpus.corpora[0].pairs["train"]) and len(found.samples) < 1.1 * count
    assert mixture.longest <= 512 and max(np.bincount(found.excerpts)) <= MOST_REPLIES < len(keys) * 9
