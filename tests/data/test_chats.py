"""Threads in a chat template: whole excerpts against their replies alone, and against what a chat would feed."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from test_threads import assert_sharing_changes_nothing, excerpts_of

from fixtures import TOKENIZER, chain
from megaplato.config import SampleLayout
from megaplato.data.corpus import Corpus
from megaplato.data.layouts.framing import framing_of
from megaplato.errors import UserError
from megaplato.evaluation.dialogues import entries_of
from megaplato.ingest.preparing.prepare import prepare
from megaplato.text.message import Message
from megaplato.text.tokenizers import load_tokenizer

SPEAKERS = ["Ann", "bob_", "王小明", "a very long name indeed " * 9, None]
TEXTS = ["Hi!", "How are you today?", "fine.", "好的", "so very long " * 40]
KNOWLEDGE = [(), (), ("Be brief.",), ("I ski.", "I like rain " * 30)]


def corpus_of(messages, tokenizer, folder):
    prepare({"train": messages, "valid": chain("v", "a", "b")}, folder, tokenizer)
    return Corpus(folder)


def tree(random, count):
    def any_of(items):
        return items[random.integers(len(items))]

    parents = [None, *(str(max(0, number - any_of([1, 1, 1, 2, 4]))) for number in range(1, count))]
    return [
        Message(
            "t", str(number), parent, any_of(SPEAKERS), any_of(TEXTS), any_of(KNOWLEDGE), any_of([True] * 3 + [False])
        )
        for number, parent in enumerate(parents)
    ]


@pytest.mark.parametrize("family", ["llama", "qwen3", "gpt2"])
@settings(max_examples=6, phases=[Phase.generate])
@given(
    seed=st.integers(0, 99),
    layout=st.builds(
        SampleLayout,
        style=st.just("thread"),
        labels=st.sampled_from(["roles", "names"]),
        max_context=st.integers(150, 300),
        max_response=st.integers(2, 40),
        max_knowledge=st.sampled_from([0, 20]),
        knowledge_truncate=st.sampled_from(["left", "right"]),
    ),
)
def test_sharing_changes_nothing_and_a_chat_reads_the_same(chat_model, family, seed, layout):
    tokenizer = load_tokenizer(chat_model(family)[1])
    with tempfile.TemporaryDirectory() as folder:
        corpus = corpus_of(tree(np.random.default_rng(seed), 24), tokenizer, Path(folder))
        chosen = excerpts_of(corpus, layout)
        assert_sharing_changes_nothing(chosen)
        assert chosen.lengths.tolist() == [len(excerpt.ends) for excerpt in chosen.excerpts()]
        assert chosen.lengths.max() <= layout.longest and len(chosen.samples()) == len(corpus.replies["train"])
        for entry in entries_of(corpus, "train"):
            assert entry.utterance.fitted(layout, tokenizer) == corpus.sample(int(entry.id), layout)


def learnt_and_fed(chat_model, family, messages, folder, labels="roles"):
    tokenizer = load_tokenizer(chat_model(family)[1])
    layout = SampleLayout(max_context=300, style="thread", labels=labels)
    excerpts = excerpts_of(corpus_of(messages, tokenizer, folder), layout).excerpts()

    def spelt(ids):
        return (
            "".join(map(tokenizer.token, ids))
            .replace("Ċ", "\n")
            .replace("<|im_start|>", "[")
            .replace("<|im_end|>", "]")
        )

    return sorted((spelt(each.targets), spelt(each.ids[0].tolist())) for each in excerpts)


def test_each_side_is_learnt_as_the_assistant_with_its_end_token_and_no_line_feed(chat_model, tmp_path):
    start = "[system\nBeĠkind.]\n"
    assert learnt_and_fed(chat_model, "qwen2", chain("t", "a", "b", "c", "d"), tmp_path) == [
        ("b]d]", start + "[user\na]\n[assistant\nb]\n[user\nc]\n[assistant\nd"),
        ("c]", start + "[assistant\na]\n[user\nb]\n[assistant\nc"),
    ]


def test_a_reply_with_a_block_for_reasoning_is_a_leaf_beside_its_bare_copy(chat_model, tmp_path):
    messages = [Message("t", str(n), str(n - 1) if n else None, "XY"[n % 2], "abc"[n]) for n in range(3)]
    think = "<think>\n\n</think>\n\n"
    assert learnt_and_fed(chat_model, "qwen3", messages, tmp_path, "names") == [
        ("b]c]", f"[X\na]\n[Y\n{think}b[Y\nb]\n[X\n{think}c")
    ]


def test_a_layout_that_the_tokenizer_cannot_serve_is_refused(chat_model):
    with pytest.raises(UserError, match="needs a tokenizer with a chat template"):
        framing_of(SampleLayout(style="thread", labels="roles"), TOKENIZER)
    with pytest.raises(UserError, match="needs at least"):
        framing_of(SampleLayout(max_context=20, style="thread", labels="roles"), load_tokenizer(chat_model("llama")[1]))
