import threading
from dataclasses import replace
from itertools import islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fixtures import objective_for, samples_of
from megaplato.config import SampleLayout
from megaplato.data.loader import Loader, ReplicaShare, built_ahead
from megaplato.data.micro_batches import split_into_micro_batches
from megaplato.data.mixture import Mixture
from megaplato.data.shuffle import shuffled

LAYOUT = SampleLayout(max_context=48, max_response=16)


def loader(corpus, micro_tokens=200, share=None):
    return Loader(
        Mixture([[corpus]]), "train", LAYOUT, 0, objective_for(LAYOUT), 1000, micro_tokens, share or ReplicaShare()
    )


def contents(steps):
    """Every sample's tokens, in no particular order."""
    batches = [batch.passes[0] for step in steps for batch in step.batches.values()]
    return sorted(b.ids[0, s.key_start : s.key_start + s.keys].tolist() for b in batches for s in b.packing.spans)


@given(count=st.integers(1, 3000), seed=st.integers(), epoch=st.integers(0, 5))
def test_each_epoch_is_a_permutation(count, seed, epoch):
    assert sorted(shuffled(np.arange(count) + epoch * count, count, seed)) == list(range(count))


def test_orders_are_unrelated_even_deep_in_a_huge_corpus():
    count = 1_200_000_000
    positions = np.arange(count - 10_000, count)
    first = shuffled(positions, count, 0)
    assert len(set(first)) == len(first) and first.mean() / count == pytest.approx(0.5, abs=0.02)
    for other in positions, np.roll(first, 1), shuffled(positions + count, count, 0), shuffled(positions, count, 1):
        assert abs(np.corrcoef(first, other)[0, 1]) < 0.04


@given(lengths=st.lists(st.integers(1, 50), max_size=80), budget=st.integers(50, 200), multiple=st.integers(1, 8))
def test_packing(lengths, budget, multiple):
    groups = split_into_micro_batches(lengths, budget, multiple)
    loads = [sum(lengths[index] for index in group) for group in groups]
    assert sorted(index for group in groups for index in group) == list(range(len(lengths)))
    assert len(groups) % multiple == 0 and max(loads) <= budget and max(loads) - min(loads) <= max(lengths, default=0)


@pytest.mark.parametrize("mean", [30, 120])
@pytest.mark.parametrize("seed", range(3))
def test_a_step_that_just_fills_its_micro_batches_needs_no_more(mean, seed):
    drawn = np.random.default_rng(seed).gamma(3, mean / 3, 100_000).astype(int).clip(5, 1024)
    lengths = drawn[drawn.cumsum() <= 512 * 4096].tolist()
    groups = split_into_micro_batches(lengths, 4096, 256)
    assert len(groups) == 512 and max(sum(lengths[index] for index in group) for group in groups) <= 4096


def test_the_estimate_holds_where_some_samples_are_longer_than_a_step(corpus):
    size = len(corpus.replies["train"])
    narrow = replace(loader(corpus), batch_tokens=int(np.quantile(loader(corpus).at(np.arange(size))[1], 0.9)))
    assert narrow.epoch().steps == len(list(narrow.steps(0, size)))


def test_an_epoch_says_how_many_of_its_samples_are_skipped(corpus):
    size, narrow = len(corpus.replies["train"]), replace(LAYOUT, max_context=16)
    skipped = size - len(samples_of(corpus, narrow))
    epoch = replace(loader(corpus), sample_layout=narrow).epoch()
    assert skipped and str(epoch).startswith(f"{size:,} samples (about {skipped:,} of them skipped), about ")
    assert "skipped" not in str(replace(loader(corpus), sample_layout=replace(LAYOUT, max_context=4096)).epoch())


def test_an_epoch_has_every_sample_once_and_the_estimated_length(corpus):
    steps = list(loader(corpus).steps(0, len(corpus.replies["train"])))
    assert contents(steps) == sorted(sample.tokens[:-1] for sample in samples_of(corpus, LAYOUT))
    assert all(1000 - LAYOUT.longest < step.tokens <= 1000 for step in steps[:-1])
    assert loader(corpus).steps_between(0, len(corpus.replies["train"])) == pytest.approx(len(steps), abs=1.5)


@pytest.mark.parametrize(("replicas", "multiple", "micro_tokens"), [(2, 1, 200), (3, 4, 64), (16, 2, 1000)])
def test_a_step_has_the_same_samples_however_it_is_shared(corpus, replicas, multiple, micro_tokens):
    whole = list(islice(loader(corpus).steps(0, None), 3))
    shares = [ReplicaShare(replica, replicas, multiple) for replica in range(replicas)]
    parts = [next(loader(corpus, micro_tokens, share).steps(whole[1].position, None)) for share in shares]
    assert contents(parts) == contents(whole[2:])
    assert len({len(part.batches) for part in parts}) == 1 and len(parts[0].batches) % multiple == 0


def test_the_next_item_is_built_before_it_is_asked_for():
    built = threading.Event()

    def items():
        yield 1
        built.set()
        raise OSError("from the thread")

    ahead = built_ahead(items())
    assert next(ahead) == 1 and built.wait(30)
    with pytest.raises(OSError, match="from the thread"):
        next(ahead)
