"""Sharing does not change the result: whole threads against their replies, each taken alone."""

import cProfile
import hashlib
import os
import pstats
import shutil
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fixtures import ROOT, TOKENIZER, chain, compose_config, loss_and_metrics, objective_for, random_model, tensors_of
from megaplato.config import SampleLayout
from megaplato.data.chats.mixture import samples_for
from megaplato.data.corpus import NODES, SAMPLES, TOKENS, Corpus, seal_corpus
from megaplato.data.layouts import style_of
from megaplato.data.loader import Loader, ReplicaShare
from megaplato.data.mixture import Mixture
from megaplato.data.sample import KNOWLEDGE, RESPONSE, Turn
from megaplato.data.sample_set import SampleSet
from megaplato.data.threads import cutting, index, walking
from megaplato.data.threads.index import ThreadIndex
from megaplato.data.threads.mixture import ThreadMixture
from megaplato.data.trees import INDEX, NODE, NONE
from megaplato.data.utterances import Utterance
from megaplato.errors import UserError
from megaplato.ingest.files import DialogueFiles
from megaplato.ingest.preparing.prepare import prepare
from megaplato.objectives import objective_of
from megaplato.objectives.building import build_network
from megaplato.objectives.generation import generation_batch
from megaplato.storage.model_folder import write_model
from megaplato.text.message import SPLITS

CORPORA = ROOT.parent / "shared/corpora"
LAYOUT = SampleLayout(max_context=24, max_response=8, style="thread")
OPEN, CLOSE = TOKENIZER.opening, TOKENIZER.closing


def stored(folder, parents, lengths=3, speakers=NONE, knowledge=NONE, splits=0):
    """A corpus with these columns and random tokens. A split is a place in SPLITS, or NONE for a node not to learn."""
    nodes = np.full(len(parents), NONE, NODE)
    nodes["parent"], nodes["length"], nodes["speaker"], nodes["knowledge"] = parents, lengths, speakers, knowledge
    nodes["start"] = nodes["length"].cumsum() - nodes["length"]
    folder.mkdir(exist_ok=True)
    nodes.tofile(folder / NODES)
    ((5 + 37 * np.arange(nodes["length"].sum()) ** 2 % 151).astype("<u2")).tofile(folder / TOKENS)
    for number, split in enumerate(SPLITS):
        np.flatnonzero((nodes["parent"] != NONE) & np.equal(splits, number)).astype(INDEX).tofile(
            folder / SAMPLES[split]
        )
    seal_corpus(folder, TOKENIZER, {"highest_role": NONE, "has_knowledge": bool((nodes["knowledge"] != NONE).any())})
    return Corpus(folder)


def forest(folder, seed, count):
    """Chains and bushes in no order, with empty and long turns, several speakers, and knowledge of several kinds."""
    random = np.random.default_rng(seed)
    parents = np.arange(count) - random.choice([1, 1, 1, 2, 3, 6], count)
    parents[(parents < 0) | (random.random(count) < 0.05)] = NONE
    speakers = random.choice([NONE, 7, 8, 9][seed % 2 :], count)
    # The last four nodes are sentences: three in a row, and one alone.
    knowledge = [np.where(speakers == 7, count + 2, count + 3), random.choice([NONE, *range(count, count + 4)], count)]
    places = random.permutation(count)
    order = places.argsort()
    return stored(
        folder,
        [*np.where(parents == NONE, NONE, places[parents])[order], NONE, count, count + 1, NONE],
        random.choice([0, 1, 2, 3, 5, 9, 30], count + 4),
        [*speakers[order], *[NONE] * 4],
        [*knowledge[seed // 2 % 2][order], *[NONE] * 4],
        [*random.choice([0, 0, 0, 0, 0, 1, NONE], count), *[NONE] * 4],
    )


def excerpts_of(corpus, layout, split="train", count=None):
    mixture = samples_for(Mixture([[corpus]]), layout)
    keys = mixture.keys(split, np.arange(mixture.size(split))[:count])
    return SampleSet(mixture, split, layout, 0, keys, np.arange(len(keys)), mixture.lengths(keys, layout))


def assert_sharing_changes_nothing(chosen):
    stored_model = random_model(chosen.corpus.tokenizer, chosen.sample_layout, roles=4, hidden=16, heads=2)
    found = []
    for batch in objective_of(stored_model.spec).batch(chosen), generation_batch(chosen.samples()):
        model = build_network(stored_model)
        loss, _ = loss_and_metrics(model, batch)
        loss.backward()
        found.append({"loss": loss.detach(), **tensors_of(model, lambda parameter: parameter.grad)})
    torch.testing.assert_close(*found, rtol=1e-5, atol=1e-5)


layouts = st.builds(
    SampleLayout,
    style=st.just("thread"),
    max_context=st.integers(3, 60),
    max_response=st.integers(2, 20),
    max_knowledge=st.sampled_from([0, 3, 12]),
    max_turns=st.sampled_from([None, None, 1, 2, 5]),
    knowledge_position=st.sampled_from(["before_context", "after_context"]),
    knowledge_order=st.sampled_from(["original", "reversed"]),
    knowledge_truncate=st.sampled_from(["left", "right"]),
)


@given(layout=layouts, seed=st.integers(0, 10**6), count=st.integers(10, 50))
def test_loss_and_gradients_are_those_of_each_reply_alone(layout, seed, count):
    with tempfile.TemporaryDirectory() as folder:
        assert_sharing_changes_nothing(excerpts_of(forest(Path(folder), seed, count), layout))


@pytest.mark.parametrize(
    "name", ["formats/oasst_trees.jsonl", "ubuntu_irc/dev.jsonl.gz", "convokit_reddit", "personachat", "kdconv"]
)
def test_the_same_on_real_trees(tmp_path, name):
    if not (CORPORA / name).exists():
        pytest.skip("the real corpora are not here")
    messages = [replace(each, split=None) for each, _ in zip(DialogueFiles([CORPORA / name]), range(400), strict=False)]
    prepare({"train": messages}, tmp_path, 2000)
    layout = compose_config([f"data.path={tmp_path}", "data.style=thread", "data.max_context=256"]).data.sample_layout
    chosen = excerpts_of(Corpus(tmp_path), layout, count=8)
    assert chosen.lengths.sum() <= sum(len(sample.tokens) - 1 for sample in chosen.samples())
    assert_sharing_changes_nothing(chosen)


@given(layout=layouts, seed=st.integers(0, 10**6), count=st.integers(1, 80))
def test_every_target_is_learnt_once_in_excerpts_that_fit(layout, seed, count):
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(walking, "_NODES_AT_ONCE", 16)
        corpus = forest(Path(folder), seed, count)
        for split in SPLITS:
            chosen = excerpts_of(corpus, layout, split)
            learnt = [reply for key in chosen.keys.tolist() for reply in chosen.corpus.replies_in(key)]
            assert sorted(learnt) == corpus.replies[split].tolist()
            excerpts = chosen.excerpts()
            assert [len(each.ends) for each in excerpts] == chosen.lengths.tolist()
            assert [len(each.targets) for each in excerpts] == chosen.corpus.target_counts(chosen.keys, layout).tolist()
            assert all(
                len(each.ends) <= layout.longest and each.ids[2].max() < style_of(layout).positions for each in excerpts
            )


@given(layout=layouts, lengths=st.lists(st.sampled_from([0, 1, 2, 5, 9, 40, 70]), min_size=1, max_size=30))
def test_a_reply_sees_the_end_of_its_path_and_half_of_what_it_may(layout, lengths):
    turns = [Turn([100 * number + at + 10 for at in range(length)]) for number, length in enumerate(lengths)]
    sample = style_of(layout).lay_out(turns[::-1], Turn([5]), [], TOKENIZER)
    context, whole = sample.tokens[: sample.prefix], [piece for turn in turns for piece in turn.token_ids]
    pieces = [token for token in context if token not in (OPEN, CLOSE)]
    assert pieces == whole[len(whole) - len(pieces) :]
    assert len(context) <= layout.max_context and 1 <= context.count(OPEN) <= (layout.max_turns or len(turns))
    has_half = len(context) >= min(layout.max_context / 2, len(whole) + 2 * len(turns))
    assert has_half or context.count(OPEN) >= layout.max_turns / 2


def test_the_layout():
    history = [Turn([13], "ann"), Turn([11, 12], "bob"), Turn([10], "ann")]
    sample = style_of(replace(LAYOUT, max_knowledge=8)).lay_out(history, Turn([14], "cy"), [[20]], TOKENIZER)
    turns = [[10], [11, 12], [13], [20], [14]]
    assert sample.tokens == [token for pieces in turns for token in (OPEN, *pieces, CLOSE)]
    assert sample.types == [RESPONSE] * 10 + [KNOWLEDGE] * 3 + [RESPONSE] * 3
    assert sample.roles == [0] * 3 + [1] * 4 + [0] * 3 + [0] * 3 + [2] * 3
    assert (sample.positions, sample.prefix, sample.is_causal) == ([*range(16)], 13, True)


@pytest.mark.parametrize(
    ("speakers", "given_roles", "roles"),
    [
        ([None] * 12, [None] * 12, [0, 1] * 6),
        ("aabcbaabcbab", [None] * 12, [0, 0, 1, 2, 1, 0, 0, 1, 2, 1, 0, 1]),
        ("abcdeabcdeab", [None] * 12, [0, 1, 2, 3, 4, 0, 1, 2, 3, 4, 0, 1]),
        (["a", "b", "c", None], [None] * 4, [0, 1, 2, 1]),
        ([None] * 4, [2, 1, 2, 0], [0, 1, 0, 2]),
    ],
)
def test_speakers_are_numbered_from_the_root_and_keep_their_numbers_past_a_cut(speakers, given_roles, roles):
    turns = [Turn([10], *each) for each in zip(speakers, given_roles, strict=True)]
    samples = [style_of(LAYOUT).lay_out(turns[:at][::-1], turns[at], [], TOKENIZER) for at in range(len(turns))]
    assert [sample.roles[-1] for sample in samples] == roles


def test_a_thread_that_fits_is_fed_once(tmp_path):
    chosen = excerpts_of(stored(tmp_path, [NONE, 0, 0, 1], lengths=1), LAYOUT)
    (excerpt,) = chosen.excerpts()
    assert excerpt.ids[2].tolist() == [0, 1, 2, 3, 4, 5, 6, 7, 3, 4]
    assert excerpt.ends.tolist() == [10, 10, 10, 8, 8, 8, 8, 8, 10, 10]
    assert excerpt.output_tokens.tolist() == [3, 4, 6, 7, 8, 9]


def test_text_is_laid_out_as_the_corpus_is(corpus):
    """So a chat sees what training saw, also where a long dialogue is cut."""
    layout, said = replace(LAYOUT, max_context=64), {NONE: None}
    for node in range(300):
        _, parent, _, _, speaker, _ = corpus.nodes[node].item()
        said[node] = Utterance(corpus.tokenizer.decode(corpus.token_ids(node)), said[parent], speaker)
    for node in np.random.default_rng(0).permutation(corpus.replies["train"][corpus.replies["train"] < 300]):
        assert said[node].sample(layout, corpus.tokenizer) == corpus.sample(node, layout)


def calls_and_objects(corpus):
    """Of cutting it up: the calls, which stand for time, and the most objects that were alive at once."""
    calls = cProfile.Profile()
    before, most, replies = sys.getallocatedblocks(), 0, 0
    with calls:
        for number, cut in enumerate(cutting.ThreadCutter(corpus, LAYOUT, corpus.folder).excerpts()):
            replies += cut.replies
            if number % 500 == 0:
                most = max(most, sys.getallocatedblocks() - before)
    assert replies == len(corpus.nodes) - 1
    return pstats.Stats(calls).total_calls, most


@pytest.mark.parametrize("shape", ["chain", "star"])
def test_100_000_replies_take_linear_time_and_flat_memory(tmp_path, shape):
    found = []
    for count in 10_000, 100_000:
        parents = np.arange(-1, count) if shape == "chain" else [NONE, *[0] * count]
        found.append(calls_and_objects(stored(tmp_path / str(count), parents, lengths=1)))
    (few_calls, few_objects), (calls, objects) = found
    assert calls < 10.5 * few_calls and objects < max(0, few_objects) + 5000


def test_threads_are_cut_as_in_every_release(tmp_path):
    """Or a run that is resumed after an upgrade would repeat some replies and miss others."""
    corpus, digest = Corpus(shutil.copytree(ROOT / "tests/stored/1/corpus", tmp_path / "old")), hashlib.sha256()
    count = 400
    numbers = np.arange(count)
    parents = np.maximum(NONE, numbers - 1 - numbers**2 % 7 % 3)
    tree = stored(tmp_path / "new", parents, numbers**3 % 11, numbers**2 % 5, np.where(numbers % 3, NONE, 0))
    for each in corpus, tree:
        for position in "before_context", "after_context":
            for excerpt in excerpts_of(each, replace(LAYOUT, max_knowledge=5, knowledge_position=position)).excerpts():
                digest.update(repr([np.asarray(part).tolist() for part in excerpt]).encode())
    assert digest.hexdigest()[:16] == "22662e13b1a9e5e1"


def test_the_index_is_built_once_by_one_of_several(tmp_path, monkeypatch):
    corpus, built, build = forest(tmp_path, 0, 50), [], ThreadIndex._build
    monkeypatch.setattr(ThreadIndex, "_build", lambda *arguments: built.append(build(*arguments)))
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(lambda _: ThreadIndex(corpus, LAYOUT).folder, range(4)))) == 1
    ThreadIndex(corpus, replace(LAYOUT, knowledge_order="reversed"))
    assert len(built) == 1
    ThreadIndex(corpus, replace(LAYOUT, max_context=25))
    assert len(built) == 2


def test_a_read_only_corpus_has_its_index_in_the_cache(tmp_path, monkeypatch):
    corpus = forest(tmp_path / "corpus", 0, 50)
    before = sorted(corpus.folder.iterdir())
    monkeypatch.setattr(index, "user_cache_path", lambda *_, **__: tmp_path)
    monkeypatch.setattr(os, "access", lambda path, _: Path(path) != corpus.folder)
    assert ThreadIndex(corpus, LAYOUT).folder.parent == tmp_path and sorted(corpus.folder.iterdir()) == before


def test_preparing_again_replaces_the_index_but_no_file_of_the_users(tmp_path):
    def prepared():
        prepare({"train": [*chain("a", "hi", "you"), *chain("b", "so", "what")]}, tmp_path, TOKENIZER)
        return Corpus(tmp_path)

    folder = ThreadIndex(prepared(), LAYOUT).folder
    (folder / "notes.txt").touch()
    with pytest.raises(UserError, match=r"notes\.txt"):
        prepared()
    (folder / "notes.txt").unlink()
    (tmp_path / f".{folder.name}.megaplato-writing/new").mkdir(parents=True)  # as a killed build leaves it
    assert prepared() and not list(tmp_path.glob("*threads-*"))


def test_another_corpus_s_index_is_refused(tmp_path):
    ours, theirs = (ThreadIndex(forest(tmp_path / str(seed), seed, 50), LAYOUT).folder for seed in (0, 1))
    shutil.copytree(theirs, ours, dirs_exist_ok=True)
    with pytest.raises(UserError, match=f"Delete {ours}"):
        ThreadIndex(Corpus(tmp_path / "0"), LAYOUT)


@pytest.mark.parametrize("name", ["index.json", "segments.bin", "excerpts.bin", "train.samples", "checksums.bin"])
@pytest.mark.parametrize("damage", [lambda old: old[:-2], lambda old: bytes([old[0] ^ 1]) + old[1:]])
def test_a_damaged_index_is_refused_with_a_remedy_that_works(tmp_path, name, damage):
    corpus = forest(tmp_path, 0, 50)
    folder = ThreadIndex(corpus, LAYOUT).folder
    (folder / name).write_bytes(damage((folder / name).read_bytes()))
    with pytest.raises(UserError, match=f"Delete {folder}, which is then built again"):
        excerpts_of(corpus, LAYOUT).excerpts()
    shutil.rmtree(folder)
    assert excerpts_of(corpus, LAYOUT).excerpts()


def test_replies_that_no_root_leads_to_are_damage(tmp_path):
    with pytest.raises(UserError, match="do not form trees"):
        ThreadIndex(stored(tmp_path, [NONE, 0, 3, 2]), LAYOUT)
    assert not list(tmp_path.glob("threads-*"))


def test_weights_share_out_replies_and_not_excerpts(tmp_path):
    pairs = stored(tmp_path / "pairs", [NONE if node % 2 == 0 else node - 1 for node in range(400)], lengths=1)
    fives = stored(tmp_path / "fives", [NONE if node % 6 == 0 else node - 1 for node in range(600)], lengths=1)
    mixture = ThreadMixture(Mixture([[pairs], [fives]], [1, 3]), LAYOUT)
    loader = Loader(mixture, "train", LAYOUT, 0, objective_for(LAYOUT), 300, 100, ReplicaShare())
    keys, _ = loader.at(np.arange(loader.epoch_size))
    sizes = np.array([len(mixture.replies_in(key)) for key in keys.tolist()])
    assert sizes[sizes == 5].sum() / sizes.sum() == pytest.approx(0.75, abs=0.01)
    assert sum(step.reply_tokens for step in loader.steps(0, loader.epoch_size)) == 2 * sizes.sum()


@pytest.mark.parametrize(("kinds", "position"), [(1, "before_context"), (2, "before_context"), (9, "after_context")])
def test_knowledge_goes_on_the_side_where_it_takes_fewer_rows(tmp_path, kinds, position):
    """One system prompt, a persona for each of two speakers, or a fact for each message."""
    parents = [*range(-1, 9), *[NONE] * 9]
    corpus = stored(tmp_path, parents, 6, knowledge=[*(10 + np.arange(10) % kinds), *[NONE] * 9])
    keys = [f"data.path={tmp_path}", "data.style=thread"]
    layouts = [compose_config([*keys, f"data.knowledge_position={each}_context"]).data for each in ("before", "after")]
    best = min(layouts, key=lambda layout: excerpts_of(corpus, layout).lengths.sum())
    assert compose_config(keys).data.knowledge_position == best.knowledge_position == position


def test_all_corpora_count_for_that_choice_and_a_model_with_no_knowledge_does_not(tmp_path):
    for name, kinds, turns in ("personas", 2, 4), ("facts", 20, 20):
        knowledge = [*(turns + np.arange(turns) % kinds), *[NONE] * 20]
        stored(tmp_path / name, [*range(-1, turns - 1), *[NONE] * 20], 6, knowledge=knowledge)
    write_model(random_model(TOKENIZER, LAYOUT), tmp_path / "model")

    def position(*keys):
        return compose_config(["data.style=thread", *keys]).data.knowledge_position

    assert position(f"data.path=[{tmp_path}/personas,{tmp_path}/facts]") == "after_context"
    start = "+experiment=finetune", f"init.path={tmp_path}/model"
    assert position(*start, f"data.path={tmp_path}/personas") == "before_context"
