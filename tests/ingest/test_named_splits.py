"""Splits that the names of files, or the keys of a JSON object, give."""

import json
from pathlib import Path

import pytest

from megaplato.data.corpus import Corpus
from megaplato.text.message import SPLITS


@pytest.fixture
def prepared(tmp_path, monkeypatch, command):
    """Writes files whose one reply is their own name, and prepares them. Gives each split's replies, and the log."""
    monkeypatch.chdir(tmp_path)

    def prepared(names, *arguments):
        for name in names:
            path = Path("in", name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"this is the longest message, so they are all copies __eou__ {name} __eou__\n")
        code, _, errors = command("prepare", *(arguments or ["in"]), "--out", "corpus")
        assert code == 0, errors
        corpus = Corpus(Path("corpus"))
        replies = [
            sorted(corpus.tokenizer.decode(corpus.token_ids(reply)) for reply in corpus.replies[split])
            for split in SPLITS
        ]
        return replies, errors

    return prepared


@pytest.mark.parametrize(
    "names",
    [
        ("dialogues_train.txt", "dialogues_validation.txt", "dialogues_test.txt"),
        ("dial.train", "dial.valid", "dial.test"),
        ("train-00000-of-00001", "Dev1.txt", "chatsTest.txt"),
        ("train/a.txt", "val/deep/a.txt", "test/a.txt"),
        ("train/test.txt", "dev/train.txt", "test/train.txt"),
        ("dev/train.txt", "dev/val.txt", "dev/test.txt"),
    ],
)
@pytest.mark.parametrize("how", ["folder", "glob", "named"])
def test_files_keep_the_splits_of_their_names(prepared, names, how):
    given = {"folder": ["in"], "glob": ["in/**"], "named": sorted({f"in/{name.split('/')[0]}" for name in names})}
    replies, errors = prepared(names, *given[how])
    assert replies == [[name] for name in names] and "keep their splits" in errors


def test_only_whole_words_name_a_split(prepared):
    names = ["contest.txt", "developer.txt", "latest.txt", "train.txt", "train_and_test.txt"]
    assert prepared(names)[0] == [names, [], []]


@pytest.mark.parametrize(
    ("names", "is_warned"),
    [(["test_split.csv"], False), (["test.txt", "training_course.txt"], False), (["dev.txt", "test.txt"], True)],
)
def test_with_no_training_file_all_files_train(prepared, names, is_warned):
    replies, errors = prepared(names)
    assert replies == [names, [], []] and ("pooled" in errors) == is_warned


def test_a_file_that_holds_no_dialogue_names_no_split(prepared):
    Path("in").mkdir()
    Path("in/train.py").write_text("import torch\n")
    assert prepared(["dev.txt"])[0] == [["dev.txt"], [], []]


def test_folders_above_the_given_ones_name_no_split(prepared):
    names = ["dev/chats/a.txt", "train.txt"]
    assert prepared(names, "in/dev/chats", "in/train.txt")[0] == [names, [], []]


def test_options_prevail_over_names(prepared):
    replies, errors = prepared(["train.txt", "dev.txt", "test.txt"], "in", "--valid", "in/test.txt")
    assert replies == [["dev.txt", "train.txt"], ["test.txt"], []] and "pooled" in errors
    assert prepared([], "in", "--valid", "in/dev.txt")[0] == [["train.txt"], ["dev.txt"], ["test.txt"]]


def test_a_held_out_file_that_is_also_given_to_an_option_does_not_train(prepared):
    names = ["train.txt", "dev.txt", "test.txt"]
    replies, _ = prepared(names, *(f"in/{name}" for name in names), "--valid", "in/test.txt", "--test", "in/dev.txt")
    assert replies == [["train.txt"], ["test.txt"], ["dev.txt"]]


def test_a_records_own_split_prevails_over_its_files_name(prepared):
    Path("in").mkdir()
    Path("in/test.csv").write_text("context,response,split\na,own,valid\nb,named,\n")
    assert prepared(["train.txt"])[0] == [["train.txt"], ["own"], ["named"]]


def test_converting_keeps_the_splits_of_names(prepared, command):
    expected = [["train.txt"], ["dev.txt"], ["test.txt"]]
    prepared(["train.txt", "dev.txt", "test.txt"])
    Path("all.jsonl").write_text(command("convert", "in")[1])
    assert prepared([], "all.jsonl")[0] == expected


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize("keys", ["version test", "test version", "about version test", "about test version train"])
def test_a_json_object_keeps_its_splits_whatever_the_order_of_its_keys(read, keys, indent):
    values = {"version": 1, "about": {"test": [{}], "by": "me"}, "test": [["a", "b"]], "train": [["c", "d"]]}
    messages = read(json.dumps({key: values[key] for key in keys.split()}, indent=indent))
    expected = [("a", "test"), ("b", "test"), ("c", "train"), ("d", "train")]
    assert [(message.text, message.split) for message in messages] == expected[: 4 if "train" in keys else 2]


def test_a_split_is_found_after_a_long_value_and_is_streamed(read):
    chats = [["a" * 100_000, "b"]] * 170  # more than one record may hold
    messages = read(json.dumps({"about": "x" * 3_000_000, "Test": chats}))
    assert len(messages) == 340 and {message.split for message in messages} == {"test"}


@pytest.mark.parametrize("record", [{"messages": ["a", "b"]}, {"prompt": "a", "response": "b"}])
def test_a_record_may_have_a_key_that_is_named_like_a_split(read, record):
    messages = read(json.dumps(record | {"eval": [{"score": 1}]}, indent=1))
    assert [(message.text, message.split) for message in messages] == [("a", None), ("b", None)]
