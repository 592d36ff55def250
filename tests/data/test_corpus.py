import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fixtures import ROOT, TOKENIZER, chain
from megaplato.config import SampleLayout
from megaplato.data.corpus import Corpus
from megaplato.data.layouts import style_of
from megaplato.data.sample import TextTurn, Turn
from megaplato.errors import UserError
from megaplato.ingest.preparing.prepare import prepare
from megaplato.text.message import Extras, Message, ToolCall
from megaplato.text.tokenizers import load_tokenizer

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
        assert sample == style_of(layout).lay_out(history, reply, TOKENIZER.encode(message.knowledge), TOKENIZER)
        assert size == (len(sample.tokens) - 1 if sample else 0)


def test_a_corpus_that_was_copied_in_part_is_refused(tmp_path):
    prepare({"train": chain("t", "a", "b")}, tmp_path / "corpus", TOKENIZER)
    (tmp_path / "corpus/tokens.bin").write_bytes(b"")
    with pytest.raises(UserError, match=r"tokens\.bin is missing or has the wrong size"):
        Corpus(tmp_path / "corpus")


@pytest.mark.parametrize("bytes_to_check", [0, 2**20])
def test_the_stored_corpus_with_tools_opens_whole(bytes_to_check):
    corpus = Corpus(ROOT / "tests/stored/3/tool-corpus", bytes_to_check)
    call = ToolCall("tide", '{"port": "Cádiz"}', "call_1")
    assert [corpus.text_turn(node) for node in range(6)] == [
        TextTurn("Can we sail from Cádiz?", "user"),
        TextTurn("", "assistant", extras=Extras("It depends on the tide.", (call,))),
        TextTurn('{"high": "noon"}', "tool", extras=Extras(result_of=call._replace(arguments="{}"))),
        TextTurn("Yes, at noon.", "assistant"),
        TextTurn("Finish it.", "user"),
        TextTurn("    return fare", "assistant"),
    ]
    assert corpus.replies["train"].tolist() == [1, 3] and corpus.has_tool_calls
    assert [corpus.knowledge_texts(node) for node in (3, 5)] == [("You sell tickets.\n\nBe brief.\n",), ()]
    assert [[json.loads(tool)["function"]["name"] for tool in corpus.tools(node)] for node in (3, 5)] == [["tide"], []]


@pytest.mark.parametrize("name", ["records.bin", "records.index"])
def test_a_damaged_record_is_found_when_it_is_read(tmp_path, monkeypatch, name):
    tokenizer = load_tokenizer(ROOT / "tests/stored/3/tool-corpus")
    prepare({"train": chain("t", *(f"  line {number}" for number in range(500)))}, tmp_path / "corpus", tokenizer)
    content = bytearray((tmp_path / "corpus" / name).read_bytes())
    content[5000] ^= 1
    (tmp_path / "corpus" / name).write_bytes(content)
    monkeypatch.setattr("megaplato.data.corpus._SPOT_CHECKS", 1)
    corpus = Corpus(tmp_path / "corpus", bytes_to_check=0)
    with pytest.raises(UserError, match=f"{name} is damaged"):
        for node in range(500):
            assert corpus.text_turn(node).text == f"  line {node}"
