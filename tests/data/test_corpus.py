import random
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fixtures import knover_tokenizer
from megaplato.config import SampleLayout
from megaplato.data.corpus import Corpus
from megaplato.data.layout import Turn, lay_out
from megaplato.data.message import Message
from megaplato.data.preparing.prepare import prepare
from megaplato.errors import UserError
from megaplato.terminal import start_logging

TOKENIZER = knover_tokenizer()

layouts = st.builds(
    SampleLayout,
    max_context=st.integers(3, 40),
    max_response=st.integers(2, 12),
    max_knowledge=st.sampled_from([0, 3, 10, 30]),
    max_turns=st.none() | st.integers(1, 3),
    truncate_first_turn=st.booleans(),
    knowledge_truncate=st.sampled_from(["left", "right"]),
    style=st.sampled_from(["plato2", "plato"]),
    max_utterance=st.integers(1, 8),
    max_sentence=st.integers(1, 8),
)


def chain(thread, *texts):
    return [
        Message(thread, str(i), str(i - 1) if i else None, None, text, source=f"line {i + 1}")
        for i, text in enumerate(texts)
    ]


@pytest.fixture(scope="module")
def forest(tmp_path_factory):
    """Random trees, shuffled so that children often come before their parents."""
    draw = random.Random(0)

    def text():
        return " ".join(draw.choices(["soup", "salt", "red", "two"], k=draw.randint(1, 9)))

    messages = [
        Message(str(thread), str(i), str(draw.randrange(i)) if i else None, draw.choice("abc"), text(), knowledge)
        for thread in range(12)
        for i in range(12)
        for knowledge in [tuple(text() for _ in range(draw.randrange(3)))]
    ]
    draw.shuffle(messages)
    folder = tmp_path_factory.mktemp("forest") / "corpus"
    prepare({"train": messages, "valid": chain("v", "a", "b")}, folder, TOKENIZER)
    return messages, Corpus(folder)


@given(layout=layouts)
def test_a_sample_is_its_path_to_the_root_and_its_size_is_known_ahead(forest, layout):
    messages, corpus = forest
    by_id = {(message.thread, message.id): message for message in messages}

    def path(message):
        while message:
            yield Turn(TOKENIZER.encode([message.text])[0], message.speaker)
            message = by_id.get((message.thread, message.parent))

    replies = [message for message in messages if message.parent]
    sizes = corpus.lengths(corpus.replies["train"], layout)
    for message, node, size in zip(replies, corpus.replies["train"], sizes, strict=True):
        reply, *history = path(message)
        sample = corpus.sample(node, layout)
        assert sample == lay_out(history, reply, TOKENIZER.encode(message.knowledge), layout, TOKENIZER)
        assert size == (len(sample.tokens) - 1 if sample else 0)


def test_the_split_is_by_thread_in_any_order(tmp_path):
    messages = [message for i in range(100) for message in chain(str(i), "hi", f"thread {i}", f"thread {i}")]

    def texts(messages, split):
        prepare({"train": messages}, tmp_path / "corpus", 300)
        corpus = Corpus(tmp_path / "corpus")
        return {corpus.tokenizer.decode(next(corpus.path_to_root(reply)).pieces) for reply in corpus.replies[split]}

    valid = texts(messages, "valid")
    assert len(valid) == 5 and len(valid | texts(messages, "train")) == 100 and len(texts(messages, "train")) == 95
    assert valid == texts(messages[::-1], "valid")


def test_copies_of_a_dialogue_stay_on_one_side(tmp_path):
    messages = [message for i in range(200) for message in chain(str(i), "hi", f"dialogue {i % 100}")]
    prepare({"train": messages}, tmp_path / "corpus", 300)
    corpus = Corpus(tmp_path / "corpus")
    train, valid = ({tuple(corpus.pieces(reply)) for reply in corpus.replies[split]} for split in ("train", "valid"))
    assert len(valid) == 5 and not train & valid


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


def test_a_corpus_that_was_copied_in_part_is_refused(tmp_path):
    prepare({"train": chain("t", "a", "b")}, tmp_path / "corpus", TOKENIZER)
    (tmp_path / "corpus/tokens.bin").write_bytes(b"")
    with pytest.raises(UserError, match=r"tokens\.bin is missing or has the wrong size"):
        Corpus(tmp_path / "corpus")
