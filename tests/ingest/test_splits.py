import json
from dataclasses import replace

import pytest

from fixtures import TOKENIZER, chain
from megaplato.data.corpus import Corpus
from megaplato.errors import UserError
from megaplato.ingest.preparing import splits
from megaplato.ingest.preparing.prepare import CorpusRecipe, prepare, prepare_chitchat
from megaplato.terminal import start_logging


def test_the_split_is_by_thread_in_any_order(tmp_path):
    messages = [message for i in range(100) for message in chain(str(i), "hi", f"thread {i}", f"thread {i}")]

    def texts(messages, split):
        prepare({"train": messages}, tmp_path / "corpus", 300)
        corpus = Corpus(tmp_path / "corpus")
        return {corpus.tokenizer.decode(next(corpus.path_to_root(reply)).token_ids) for reply in corpus.replies[split]}

    valid = texts(messages, "valid")
    assert len(valid) == 5 and len(valid | texts(messages, "train")) == 100 and len(texts(messages, "train")) == 95
    assert valid == texts(messages[::-1], "valid")


def test_copies_of_a_dialogue_stay_on_one_side(tmp_path):
    messages = [message for i in range(200) for message in chain(str(i), "hi", f"dialogue {i % 100}")]
    prepare({"train": messages}, tmp_path / "corpus", 300)
    corpus = Corpus(tmp_path / "corpus")
    train, valid = ({tuple(corpus.token_ids(reply)) for reply in corpus.replies[split]} for split in ("train", "valid"))
    assert len(valid) == 5 and not train & valid


def held_out(folder, numbers):
    """Prepares a thread for each number, and gives the numbers that train and those that validate."""
    messages = [message for i, n in enumerate(numbers) for message in chain(str(i), "hi", f"dialogue {n}")]
    prepare({"train": messages}, folder, 300)
    corpus = Corpus(folder)
    return [
        sorted(int(corpus.tokenizer.decode(corpus.token_ids(reply)).split()[1]) for reply in corpus.replies[split])
        for split in ("train", "valid")
    ]


def test_a_threads_side_does_not_depend_on_the_other_threads(tmp_path):
    _, valid = held_out(tmp_path / "corpus", range(2000))
    assert 80 < len(valid) < 120
    for some in range(500), range(500, 1300), range(0, 2000, 7):
        assert held_out(tmp_path / "corpus", some)[1] == [number for number in valid if number in some]


@pytest.mark.parametrize("cap", [5000, 20])
def test_copies_are_never_parted(tmp_path, monkeypatch, cap):
    monkeypatch.setattr(splits, "_MAX_VALID_THREADS", cap)
    train, valid = held_out(tmp_path / "corpus", [*range(211)] * 7)
    assert 0 < len(valid) <= cap and not {*train} & {*valid}


def test_more_copies_than_the_cap_train_and_crowd_out_no_others(tmp_path, monkeypatch):
    monkeypatch.setattr(splits, "_MAX_VALID_THREADS", 20)
    _, valid = held_out(tmp_path / "corpus", range(100))
    for number in valid[:3]:
        assert held_out(tmp_path / "corpus", [*range(100), *[number] * 20])[1] == [n for n in valid if n != number]


def test_neither_side_is_left_empty(tmp_path, capfd):
    start_logging()
    train, valid = held_out(tmp_path / "corpus", range(100))
    assert "other files" not in capfd.readouterr().err
    for numbers, sizes in (train[:3], [4, 2]), (valid[:3], [2, 4]):
        assert [len(side) for side in held_out(tmp_path / "corpus", numbers * 2)] == sizes
        assert "other files" in capfd.readouterr().err
    assert held_out(tmp_path / "corpus", [1, 1]) == [[1, 1], []] and "none is held out" in capfd.readouterr().err


def three_splits(folder, numbers, **given):
    """As `held_out`, with a test split. `given` has the numbers of the splits that are given."""
    sources = {
        split: [message for i, n in enumerate(own) for message in chain(str(i), "hi", f"dialogue {n}")]
        for split, own in ({"train": numbers} | given).items()
    }
    prepare(sources, folder, 300, CorpusRecipe(test_share=0.05))
    corpus = Corpus(folder)
    return [
        sorted(int(corpus.tokenizer.decode(corpus.token_ids(reply)).split()[1]) for reply in corpus.replies[split])
        for split in ("train", "valid", "test")
    ]


def test_a_test_split_takes_other_threads_than_validation_and_none_that_are_given(tmp_path):
    train, valid, test = three_splits(tmp_path, range(600))
    assert valid == held_out(tmp_path, range(600))[1] and 20 < len(test) < 40
    assert sorted(train + valid + test) == [*range(600)]
    assert three_splits(tmp_path, range(600), test=[1000]) == [sorted(train + test), valid, [1000]]
    assert three_splits(tmp_path, range(600), valid=[1000]) == [[*range(600)], [1000], []]
    # With few threads, validation comes first, and training is never left empty.
    for numbers, sizes in (train[:60], [54, 1, 5]), (train[:9], [8, 1, 0]), (test[:2], [1, 1, 0]):
        assert [*map(len, three_splits(tmp_path, numbers))] == sizes


def test_nothing_is_dropped_in_silence(tmp_path, command):
    messages = chain("t", "a", "b", "c", " ")
    messages += [messages[1], replace(messages[2], id="9", parent="lost")]
    (tmp_path / "file").write_text("\n".join(message.to_json() for message in messages))
    code, output, errors = command("prepare", tmp_path / "file", "--out", tmp_path / "corpus")
    assert code == 0 and "train: 2 samples" in output
    for note in (
        "repeat an earlier",
        "are empty or deleted",
        "become roots",
        "none is held out",
        "too small for 8,001 ids",
    ):
        assert note in errors


@pytest.mark.parametrize(
    ("messages", "complaint"),
    [
        ([*chain("t", "a", "b"), *chain("t", "other")], "already has another message with the id 0"),
        (chain("t", "alone"), "hold no reply"),
        ([], "hold no messages"),
    ],
)
def test_a_failure_leaves_the_earlier_corpus(tmp_path, messages, complaint):
    folder = tmp_path / "corpus"
    prepare({"train": chain("t", "a", "b")}, folder, TOKENIZER)
    before = Corpus(folder).fingerprint
    with pytest.raises(UserError, match=complaint):
        prepare({"train": messages}, folder, TOKENIZER)
    assert Corpus(folder).fingerprint == before


def test_a_folder_with_the_users_files_is_not_replaced(tmp_path):
    prepare({"train": chain("t", "a", "b")}, tmp_path / "corpus", TOKENIZER)
    for folder in tmp_path / "corpus", tmp_path:
        (folder / "notes.txt").write_text("mine")
        with pytest.raises(UserError, match="would be lost"):
            prepare({"train": chain("t", "a", "b")}, folder, TOKENIZER)
        assert (folder / "notes.txt").read_text() == "mine"


def test_a_lossy_tokenizer_says_how_much_it_loses(tmp_path, capfd):
    start_logging()
    prepare({"train": chain("t", "soup", "你好")}, tmp_path / "corpus", TOKENIZER)
    assert "1 of 2 texts lose characters" in capfd.readouterr().err


def test_the_quick_start_has_the_corpus_that_release_b8d82fb_made(tmp_path):
    assert " --" not in prepare_chitchat(tmp_path / "corpus"), "`train` prints this, and has none of prepare's options"
    report = json.loads((tmp_path / "corpus/report.json").read_text())
    assert (report["splits"]["valid"]["threads"], report["splits"]["valid"]["samples"]) == (177, 3856)
