"""False pairs, masks and the curriculum."""

from dataclasses import replace

import numpy as np
import pytest
from test_loader import LAYOUT, contents, loader

from fixtures import PLAIN_OBJECTIVES, chain, knover_tokenizer, objective_for, sample_set
from megaplato.data.corpus import Corpus
from megaplato.data.curriculum import Curriculum
from megaplato.errors import UserError
from megaplato.ingest.preparing.prepare import prepare


def corpus_of(replies, folder):
    messages = [message for number, reply in enumerate(replies) for message in chain(str(number), "soup", reply)]
    prepare({"train": messages, "valid": chain("v", "a", "b")}, folder, knover_tokenizer())
    return Corpus(folder)


def test_a_false_reply_never_reads_like_the_true_one(tmp_path):
    corpus = corpus_of(["red"] * 18 + ["two", "salt"], tmp_path / "corpus")
    chosen = sample_set(corpus, LAYOUT)
    chosen = replace(chosen.subset(np.tile(range(20), 10)), positions=np.arange(200))
    negatives = chosen.negative_replies()
    pairs = zip(chosen.keys, negatives, strict=True)
    assert all(corpus.token_ids(true) != corpus.token_ids(false) for true, false in pairs)
    assert len({*negatives[::20]}) == 2, "each epoch draws anew"
    corpus = corpus_of(["red"] * 3, tmp_path / "corpus")
    with pytest.raises(UserError, match="nearly every reply"):
        sample_set(corpus, LAYOUT).negative_replies()


@pytest.mark.parametrize("objective", PLAIN_OBJECTIVES)
def test_rows_are_known_ahead(corpus, objective):
    layout = replace(LAYOUT, style="plato", max_turns=15) if objective == "plato" else LAYOUT
    made, chosen = objective_for(layout, objective), sample_set(corpus, layout, 200)
    assert max(part.num_tokens for part in made.batch(chosen).passes) == made.token_counts(chosen).sum()
    assert made.token_counts(chosen).max() <= (layout.longest + made.slots_per_pair) * made.pairs_per_sample


def test_masking_rates(corpus):
    tokenizer = corpus.tokenizer
    batch = objective_for(LAYOUT, "coherence").batch(sample_set(corpus, LAYOUT))
    (part,), targets = batch.passes, batch.targets.ids
    shown = part.ids[0, part.output_tokens[part.predictors]]
    words = ((part.ids[0] != tokenizer.opening) & (part.ids[0] != tokenizer.closing)).sum()
    assert len(targets) / words == pytest.approx(0.15, abs=0.005)
    assert (shown == tokenizer.mask).float().mean() == pytest.approx(0.8, abs=0.015)
    assert (shown == targets).float().mean() == pytest.approx(0.1, abs=0.015)
    assert targets.min() > tokenizer.mask and batch.extras["labels"].float().mean() == 0.5


def test_the_curriculum_widens_and_then_has_every_sample(corpus):
    plain, size = loader(corpus), len(corpus.replies["train"])

    def length(indices):
        lengths = corpus.lengths(corpus.replies["train"][indices], LAYOUT)
        return np.where(lengths > 0, lengths, np.nan)

    easing = replace(plain, curriculum=Curriculum.of(size * 3 // 2, length, size))
    steps = list(easing.steps(0, easing.first_epoch))
    first, middle, last = (np.mean([*map(len, contents([steps[i]]))]) for i in (0, len(steps) // 3, -2))
    print(first, middle, last)
    assert first < 0.7 * last and first < middle < last
    assert contents(easing.steps(easing.first_epoch, easing.first_epoch + size)) == contents(plain.steps(0, size))
    assert easing.steps_between(0, easing.first_epoch) == pytest.approx(len(steps), rel=0.03)
