"""False pairs, masks and the curriculum."""

from dataclasses import replace

import numpy as np
import pytest
from test_loader import LAYOUT, contents, loader

from fixtures import chain, knover_tokenizer
from megaplato.config import ObjectiveConfig
from megaplato.data.builder import Builder
from megaplato.data.corpus import Corpus
from megaplato.data.curriculum import Curriculum
from megaplato.data.mixture import Mixture
from megaplato.errors import UserError
from megaplato.ingest.preparing.prepare import prepare


def builder(corpus, objective, layout=LAYOUT):
    return Builder(Mixture([[corpus]]), "train", layout, ObjectiveConfig(objective), 0)


def usable(corpus, layout=LAYOUT):
    replies = corpus.replies["train"]
    return replies[corpus.lengths(replies, layout) > 0]


def corpus_of(replies, folder):
    messages = [message for number, reply in enumerate(replies) for message in chain(str(number), "soup", reply)]
    prepare({"train": messages, "valid": chain("v", "a", "b")}, folder, knover_tokenizer())
    return Corpus(folder)


def test_a_false_reply_never_reads_like_the_true_one(tmp_path):
    corpus = corpus_of(["red"] * 18 + ["two", "salt"], tmp_path / "corpus")
    replies = np.tile(corpus.replies["train"], 10)
    negatives = builder(corpus, "coherence").negatives(replies, np.arange(len(replies)))
    assert all(corpus.pieces(true) != corpus.pieces(false) for true, false in zip(replies, negatives, strict=True))
    assert len({*negatives[::20]}) == 2, "each epoch draws anew"
    corpus = corpus_of(["red"] * 3, tmp_path / "corpus")
    with pytest.raises(UserError, match="nearly every reply"):
        builder(corpus, "coherence").negatives(corpus.replies["train"], np.arange(3))


@pytest.mark.parametrize("objective", ["generation", "latent", "plato", "coherence"])
def test_rows_are_known_ahead(corpus, objective):
    layout = replace(LAYOUT, style="plato", max_turns=15) if objective == "plato" else LAYOUT
    made, replies, positions = builder(corpus, objective, layout), usable(corpus, layout)[:200], np.arange(200)
    widest = max(part.tokens for part in made.build(replies, positions).passes)
    assert widest == made.rows(replies, positions, corpus.lengths(replies, layout)).sum()


def test_masking_rates(corpus):
    replies, tokenizer = usable(corpus), corpus.tokenizer
    batch = builder(corpus, "coherence").build(replies, np.arange(len(replies)))
    (part,), targets = batch.passes, batch.targets.ids
    shown = part.ids[0, part.read_rows[part.predictors]]
    words = ((part.ids[0] != tokenizer.opening) & (part.ids[0] != tokenizer.closing)).sum()
    assert len(targets) / words == pytest.approx(0.15, abs=0.005)
    assert (shown == tokenizer.mask).float().mean() == pytest.approx(0.8, abs=0.015)
    assert (shown == targets).float().mean() == pytest.approx(0.1, abs=0.015)
    assert targets.min() > tokenizer.mask and batch.labels.float().mean() == 0.5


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
