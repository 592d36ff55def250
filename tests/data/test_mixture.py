from collections import Counter

import numpy as np
import pytest
from test_loader import LAYOUT, contents

from fixtures import TOKENIZER, chain, compose_config, objective_for
from megaplato.data.loader import Loader, ReplicaShare
from megaplato.data.mixture import Mixture
from megaplato.data.sample_set import SampleSet
from megaplato.errors import UserError
from megaplato.ingest.preparing.prepare import CorpusRecipe, prepare
from megaplato.ingest.preparing.splits import CorpusPart
from megaplato.terminal import start_logging


def dialogues(word, count):
    return [message for n in range(count) for message in chain(f"{word}{n}", word, f"{word} {'red ' * (n % 9)}{n}")]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixed")
    for name, word, count, part in [
        ("large", "soup", 90, None),
        ("small", "salt", 10, None),
        *((f"parts/{n}", "soup", 90, CorpusPart(n, 2)) for n in (1, 2)),
    ]:
        prepare(
            {"train": dialogues(word, count), "valid": dialogues("v", 1)},
            folder / name,
            TOKENIZER,
            CorpusRecipe(part=part),
        )
    return folder


def loader(paths):
    mixture = Mixture.open(compose_config([f"data.path={paths}"]).data.path)
    return Loader(mixture, "train", LAYOUT, 0, objective_for(LAYOUT), 300, 100, ReplicaShare())


def test_parts_train_as_the_whole(folder, capfd):
    whole = contents(loader(folder / "large").steps(0, 90))
    for paths in folder / "parts", f"[{folder}/parts/1,{folder}/parts/2]":
        assert contents(loader(paths).steps(0, 90)) == whole
    start_logging()
    loader(folder / "parts/1")
    assert "lacks 1 part(s) of a corpus, such as 2/2" in capfd.readouterr().err


def test_weights_are_shares_of_the_samples_and_every_sample_gets_its_turn(folder):
    mixed = loader(f"{{{folder}/parts:3,{folder}/small:7}}")
    corpus = mixed.corpus
    assert (corpus.order("train", np.arange(100), 0) >= 90).sum() == 70
    assert Counter(corpus.order("train", np.arange(300), 0)) == {n: 1 if n < 90 else 21 for n in range(100)}
    replies, lengths = mixed.at(np.arange(100))
    chosen = SampleSet(corpus, "train", LAYOUT, 0, replies, np.arange(100), lengths)
    for true, false in zip(replies, chosen.negative_replies(), strict=True):
        said = [TOKENIZER.decode(corpus.token_ids(reply)) for reply in (true, false)]
        assert said[0][:4] == said[1][:4] and said[0] != said[1]


def test_parts_of_two_divisions_are_refused(tmp_path):
    for part in CorpusPart(1, 2), CorpusPart(2, 3):
        sources = {"train": dialogues("soup", 30), "valid": dialogues("v", 1)}
        prepare(sources, tmp_path / str(part.number), TOKENIZER, CorpusRecipe(part=part))
    with pytest.raises(UserError, match="holds parts of 2 and of 3"):
        loader(tmp_path)


def test_mistakes(folder, corpus):
    with pytest.raises(UserError, match="another tokenizer"):
        loader(f"[{folder}/small,{corpus.folder}]")
    for paths in "[]", "{a:0}", "{a:b}":
        with pytest.raises(UserError, match=r"data\.path must be"):
            loader(paths)
