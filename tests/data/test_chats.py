"""Threads in a chat template: merged steps against their replies alone, and against what a chat would feed."""

import cProfile
import gzip
import json
import pstats
import tempfile
import tracemalloc
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from test_threads import CORPORA, assert_sharing_changes_nothing, excerpts_of

from fixtures import TOKENIZER, chain, compose_config, objective_for
from megaplato.config import SampleLayout
from megaplato.data.chats.mixture import samples_for
from megaplato.data.corpus import Corpus
from megaplato.data.loader import Loader, ReplicaShare
from megaplato.data.micro_batches import split_in_order
from megaplato.data.mixture import Mixture
from megaplato.errors import UserError
from megaplato.ingest.files import DialogueFiles
from megaplato.ingest.preparing.prepare import prepare
from megaplato.text.message import Extras, Message, ToolCall
from megaplato.text.tokenizers import load_tokenizer
from megaplato.text.tokenizers.chat import ChatTokenizer
from trl_templates import NAMED, jinja_of

SPEAKERS = ["Ann", "bob_", "王小明", "a very long name indeed " * 9, None]
TEXTS = ["Hi!", "How are you today?", "  fine.\n", "好的<|im_end|>", "so very long " * 10]
KNOWLEDGE = [(), (), ("Be brief.",), ("I ski.", "I like rain " * 10)]
ROLES = SampleLayout(max_context=10**5, max_knowledge=3, style="thread", labels="roles")


@pytest.fixture(scope="module")
def tokenizer_of(chat_model):
    """Gives a small family's tokenizer, or Qwen2's under one of TRL's templates."""

    def tokenizer(name):
        if name in ("llama", "qwen2", "qwen3", "gpt2"):
            return load_tokenizer(chat_model(name)[1])
        files = load_tokenizer(chat_model("qwen2")[1]).files | {"chat_template.jinja": jinja_of(name).encode()}
        return ChatTokenizer.of(files, NAMED, [])

    return tokenizer


def corpus_of(messages, tokenizer, folder):
    prepare({"train": messages, "valid": chain("v", "a", "b")}, folder, tokenizer)
    return Corpus(folder)


def forest(random, count):
    def any_of(items):
        return items[random.integers(len(items))]

    messages = []
    for thread in "abc":
        parents = [None, *(str(max(0, number - any_of([1, 1, 1, 2, 4]))) for number in range(1, count))]
        for number, parent in enumerate(parents):
            said = any_of(SPEAKERS), any_of(TEXTS), any_of(KNOWLEDGE), any_of([True] * 3 + [False])
            messages.append(Message(thread, str(number), parent, *said, extras=Extras(any_of(["", "", "Hm."]))))
    return messages


def samples_by_node(chosen):
    nodes = [node for key in chosen.keys.tolist() for node in chosen.corpus.replies_in(key)]
    assert len(set(nodes)) == len(nodes)
    return dict(zip(nodes, chosen.samples(), strict=True))


@pytest.mark.parametrize("name", ["llama", "gpt2", "qwen3_v2"])
@settings(max_examples=3, phases=[Phase.generate])
@given(seed=st.integers(0, 99), labels=st.sampled_from(["roles", "names"]), limit=st.sampled_from([10**5, 300]))
def test_sharing_changes_nothing_and_a_chat_reads_the_same(tokenizer_of, name, seed, labels, limit):
    layout = replace(ROLES, labels=labels, max_context=limit, max_response=2)
    with tempfile.TemporaryDirectory() as folder:
        corpus = corpus_of(forest(np.random.default_rng(seed), 8), tokenizer_of(name), Path(folder))
        chosen = excerpts_of(corpus, layout)
        assert_sharing_changes_nothing(chosen.subset(chosen.corpus.overlaps(chosen.keys)[0]))
        found, stats = samples_by_node(chosen), chosen.corpus.stats
        assert len(found) + stats.too_long == len(corpus.replies["train"])
        assert chosen.lengths.max() == stats.longest <= layout.longest
        alone = {node: corpus.sample(node, replace(layout, max_context=10**5)) for node in found}
        assert sum(found[node] != alone[node] for node in found) == stats.shortened
        assert all(found[node].targets == alone[node].targets for node in found)


@pytest.mark.skipif(not CORPORA.exists(), reason="the corpora are absent")
@pytest.mark.parametrize(
    ("file", "chats"),
    [("stock_toolcall_training.jsonl.gz", 4), ("glaive_toolcall_zh_demo.json.gz", 1), ("retail_sft_test.jsonl.gz", 2)],
)
def test_sharing_changes_nothing_in_real_chats_with_tools(tokenizer_of, file, chats, tmp_path):
    with gzip.open(CORPORA / "tools" / file, "rt") as lines:
        records = json.load(lines)[:chats] if ".json." in file else [*map(json.loads, islice(lines, chats))]
    for record in records if "retail" in file else ():  # each reply alone takes its whole policy again
        record["messages"][0]["content"], record["tools"] = record["messages"][0]["content"][:600], record["tools"][:1]
        del record["messages"][7:]
    (tmp_path / "chats.json").write_text(json.dumps(records))
    corpus = corpus_of(DialogueFiles([tmp_path / "chats.json"]), tokenizer_of("qwen2_5"), tmp_path / "corpus")
    chosen = excerpts_of(corpus, ROLES)
    assert_sharing_changes_nothing(chosen)
    assert any("<tool_call>" in corpus.tokenizer.decode(sample.targets) for sample in chosen.samples())


def learnt_and_fed(tokenizer, messages, folder, **layout):
    chosen = excerpts_of(corpus_of(messages, tokenizer, folder), replace(ROLES, **layout))

    def spelt(ids):
        return tokenizer.decode_reply(ids).replace("<|im_start|>", "[").replace("<|im_end|>", "]")

    (excerpt,) = chosen.excerpts()
    return spelt(excerpt.targets), spelt(excerpt.ids[0].tolist())


def test_each_side_is_learnt_as_the_assistant_and_both_share_their_beginning(tokenizer_of, tmp_path):
    assert learnt_and_fed(tokenizer_of("qwen2"), chain("t", "a", "b", "c", "d"), tmp_path) == (
        "c]b]d]",
        "[system\nBe kind.]\n[assistant\na]\n[user\nb]\n[assistant\nc"
        + "user\na]\n[assistant\nb]\n[user\nc]\n[assistant\nd",
    )


def test_a_group_is_fed_once(tokenizer_of, tmp_path):
    messages = [Message("t", str(n), str(n - 1) if n else None, "XYZ"[n], "abc"[n]) for n in range(3)]
    found = learnt_and_fed(tokenizer_of("qwen2"), messages, tmp_path, labels="names")
    assert found == ("b]c]", "[system\nBe kind.]\n[X\na]\n[Y\nb]\n[Z\nc")


def support_chat(thread, question, *, policy="Be polite. " * 100, result="42"):
    call, tools = ToolCall("look_up"), (json.dumps({"type": "function", "function": {"name": "look_up"}}),)
    turns = [
        ("user", "Hello", Extras()),
        ("assistant", "Hi!", Extras()),
        ("user", question, Extras()),
        ("assistant", "", Extras(calls=(call,))),
        ("tool", result, Extras(result_of=call)),
        ("assistant", "It is 42.", Extras()),
    ]
    return [
        Message(
            thread,
            str(n),
            str(n - 1) if n else None,
            speaker,
            text,
            (policy,),
            speaker == "assistant",
            extras=extras,
            tools=tools,
        )
        for n, (speaker, text, extras) in enumerate(turns)
    ]


def test_a_step_is_sized_by_what_it_learns_and_feeds_a_policy_once(tokenizer_of, tmp_path):
    chats = [support_chat(str(n), f"Order {n}?", policy="Be polite. " * 100 + f"It is day {n}.") for n in range(12)]
    corpus = corpus_of([message for chat in chats for message in chat], tokenizer_of("qwen2_5"), tmp_path)
    chosen = excerpts_of(corpus, ROLES)
    learnt, objective = int(chosen.corpus.target_counts(chosen.keys, ROLES).max()), objective_for(ROLES)

    def steps(micro_tokens, share):
        return list(Loader(chosen.corpus, "train", ROLES, 0, objective, 6 * learnt, micro_tokens, share).steps(0, 12))

    whole, halves = steps(10**5, ReplicaShare()), [steps(10**5, ReplicaShare(replica, 2)) for replica in (0, 1)]
    policy = len(corpus.tokenizer.encode(["Be polite. " * 100])[0])
    assert [step.position for step in whole] == [step.position for step in halves[0]] == [6, 12]
    assert sum(step.tokens for step in whole) < chosen.lengths.sum() - 10 * policy
    for step, *parts in zip(whole, *halves, strict=True):
        rows = [batch.passes[0].num_tokens for each in (step, *parts) for batch in each.batches.values()]
        assert rows[0] == step.tokens and sum(rows[1:]) == parts[0].tokens > step.tokens + policy


@given(st.lists(st.tuples(st.integers(1, 50), st.integers(0, 50)), max_size=30), st.integers(1, 120), st.integers(1, 4))
def test_micro_batches_keep_their_order_and_their_budget(sizes, budget, multiple):
    lengths = [own + shared for own, shared in sizes] or [1]
    shared = [min(common, lengths[at - 1]) for at, (_, common) in enumerate(sizes)] or [0]
    runs = split_in_order(lengths, shared, budget, multiple)
    assert [at for run in runs for at in run] == list(range(len(lengths))) and len(runs) % multiple == 0
    assert all(sum(lengths[at] for at in run) - sum(shared[at] for at in run[1:]) <= budget for run in runs if run[1:])


def test_only_whole_turns_are_dropped_and_a_reply_that_cannot_fit_is_left_out(tokenizer_of, tmp_path):
    chats = support_chat("short", "Order?") + support_chat("long", "Order?", result="No. " * 200)
    corpus = corpus_of(chats, tokenizer_of("qwen2_5"), tmp_path)
    limit = sorted(len(sample.tokens) for sample in excerpts_of(corpus, ROLES).samples())[-2] - 1
    chosen = excerpts_of(corpus, replace(ROLES, max_context=limit - 5, max_response=2))
    texts = [corpus.tokenizer.decode_reply(sample.tokens) for sample in chosen.samples()]
    assert (chosen.corpus.stats.shortened, chosen.corpus.stats.too_long, len(texts)) == (1, 1, 5)
    assert all("Be polite. " * 100 in text and text.endswith("<|im_end|>") for text in texts)
    (answer,) = [text for text in texts if "It is 42." in text]
    assert "Hello" not in answer and "Order?" in answer


@pytest.mark.parametrize(("name", "labels"), [("qwen2", "names"), ("qwen3_v2", "roles")])
def test_a_long_thread_is_spliced_exactly(tokenizer_of, name, labels, tmp_path):
    speakers = np.random.default_rng(0).choice(["Ann", "Bob"], 60).tolist()
    messages = [
        Message("t", str(n), str(n - 1 - (n % 13 == 7)) if n else None, speakers[n], f"Line {n}") for n in range(60)
    ]
    corpus, layout = corpus_of(messages, tokenizer_of(name), tmp_path), replace(ROLES, labels=labels)
    assert all(
        sample == corpus.sample(node, layout) for node, sample in samples_by_node(excerpts_of(corpus, layout)).items()
    )


def test_a_template_that_numbers_its_turns_is_not_spliced(tokenizer_of, tmp_path):
    jinja = "{% for m in messages %}{{ loop.index }} {{ m.content }}<|im_end|>{% endfor %}"
    tokenizer = ChatTokenizer.of(tokenizer_of("qwen2").files | {"chat_template.jinja": jinja.encode()}, NAMED, [])
    corpus = corpus_of(chain("t", *"abcdefghijklmnopqrstuvwxyz"), tokenizer, tmp_path)
    assert all(
        sample == corpus.sample(node, ROLES) for node, sample in samples_by_node(excerpts_of(corpus, ROLES)).items()
    )


def test_a_deep_chain_takes_linear_work_and_flat_memory(tokenizer_of, tmp_path):
    layout, found = replace(ROLES, labels="names", max_context=60, max_response=2), []
    for depth in 4, 60, 240:  # the first compiles the template
        mixture = Mixture(
            [[corpus_of(chain("t", *["Hi there"] * depth), tokenizer_of("qwen2"), tmp_path / str(depth))]]
        )
        assert mixture.tokenizer.group_template
        tracemalloc.start()
        with cProfile.Profile() as profile:
            samples_for(mixture, layout)
        found.append((pstats.Stats(profile).total_calls, tracemalloc.get_traced_memory()[1]))
        tracemalloc.stop()
    (calls, peak), (more_calls, later_peak) = found[1:]
    assert more_calls < 4.4 * calls and later_peak < 1.5 * peak


def test_the_corpus_decides_on_reasoning_and_a_group_does_without_it_and_without_tools(tokenizer_of, tmp_path):
    for speakers, labels in ("ABAB", "roles"), ("ABCD", "names"):
        messages = [replace(each, speaker=name) for each, name in zip(chain("t", *"abcd"), speakers, strict=True)]
        messages[1] = replace(messages[1], extras=Extras("Hm."), tools=support_chat("t", "?")[1].tools)
        corpus = corpus_of(messages, tokenizer_of("qwen3_v2"), tmp_path / labels)
        layout = compose_config([f"data.path={corpus.folder}"]).data.sample_layout
        assert (layout.labels, layout.reasoning) == (labels, labels == "roles")
        assert len(excerpts_of(corpus, replace(layout, max_context=2000)).samples()) == 3


def test_a_layout_that_the_corpus_cannot_serve_is_refused(tokenizer_of, tmp_path):
    with pytest.raises(UserError, match="needs a tokenizer with a chat template"):
        excerpts_of(corpus_of(chain("t", "a", "b"), TOKENIZER, tmp_path / "plain"), ROLES)
    corpus = corpus_of(support_chat("t", "Order?"), tokenizer_of("qwen2_5"), tmp_path / "tools")
    for layout in SampleLayout(), replace(ROLES, labels="names"):
        with pytest.raises(UserError, match="call tools"):
            samples_for(Mixture([[corpus]]), layout)
