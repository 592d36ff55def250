"""`inspect`, and what `score` and `evaluate` show of tokens and of z."""

import json
import os
import pickle
from collections import Counter
from contextlib import nullcontext
from itertools import combinations
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fixtures import REFERENCE, chain, knover_model, random_model, samples_of
from megaplato.config import SampleLayout
from megaplato.data.corpus import Corpus
from megaplato.evaluation import inspecting, text
from megaplato.ingest.preparing.prepare import prepare_files
from megaplato.parallel.ranks import ALONE
from megaplato.storage.model_folder import read_model, write_model
from megaplato.text.message import SPLITS, Message
from megaplato.training.finetuning import flow, preview
from tool_chats import chat_of, write_lines

TEXTS = [
    "Hi there, how are you today?",
    "Fine 你好",
    "What is your major then?",
    "I study music and I like to ski a lot.",
]


def lines(command, *arguments):
    code, output, errors = command(*arguments)
    assert code == 0, errors
    return [*map(json.loads, output.splitlines())]


@pytest.fixture
def file(tmp_path):
    path = tmp_path / "talk.jsonl"
    path.write_text("\n".join(message.to_json() for message in chain("a", *TEXTS)))
    return path


@pytest.mark.parametrize("layout", [{}, {"style": "plato", "max_turns": 2, "max_utterance": 6}, {"style": "thread"}])
def test_the_rows_are_trainings_and_the_cuts_are_the_rest(stored_as, command, corpus, file, tmp_path, layout):
    model = stored_as(max_context=24, **layout)
    assert command("prepare", file, "--valid", file, "--tokenizer", model, "--out", tmp_path / "corpus")[0] == 0
    samples = samples_of(Corpus(tmp_path / "corpus"), read_model(model).spec.sample_layout)
    records = lines(command, "inspect", model, file, "--json")
    assert len(records) == 3 and records[-1]["cut"][0]["part"] == "reply"
    for count, (record, sample) in enumerate(zip(records, samples, strict=True), 2):
        columns = [[row.get(key, 0) for row in record["rows"]] for key in ("id", "type", "position", "role", "turn")]
        assert columns == list(sample.ids)
        assert [row["id"] for row in record["rows"] if row["learnt"]] == sample.targets
        kept = sum(id_ > corpus.tokenizer.mask for id_ in sample.tokens)
        assert kept + sum(cut["tokens"] for cut in record["cut"]) == sum(
            map(len, corpus.tokenizer.encode(TEXTS[:count]))
        )
    assert TEXTS[-1].endswith(records[-1]["cut"][0]["text"])


def test_what_people_read(stored_as, command, tmp_path):
    file = tmp_path / "talk.jsonl"
    first, long, last = chain("a", "Hi \x1b[31m", "so " * 50, "Bye")
    long.knowledge = ("I ski.", "I swim " * 20)
    file.write_text("\n".join(message.to_json() for message in (first, long, last)))
    code, output, _ = command("inspect", stored_as("latent", max_knowledge=12), file)
    assert code == 0 and "\x1b" not in output and "[z]" in output and "Training skips it" in output
    assert 'left out: "I swim' in output and 'left out: "I ski' not in output and "Cut from reply" in output
    assert " yes" not in command("inspect", stored_as("coherence"), file, "--limit=1")[1] and " yes" in output


def test_the_splits_are_said_to_be_finetunes(stored_as, command, tmp_path):
    """`prepare` splits the same files differently, so a model from `train` may have been trained on any of them."""
    messages = [each for number in range(40) for each in chain(str(number), f"Hi {number}", f"Bye {number}")]
    file = write_lines(tmp_path / "talk.jsonl", [each.to_json() for each in messages])
    output = command("inspect", stored_as(), file, "--limit=40")[1]
    assert "finetune would hold out its thread for testing" in output and "held out" not in output
    assert "have 40 reply(s), of which finetune would hold out " in output


@pytest.fixture
def finetune_feeds(command, monkeypatch, tmp_path):
    """Runs `finetune` up to its first step, and gives the split, the ids and the targets of each of its samples."""
    fed = []

    def note(job, runs, *_):
        samples, layout = flow.open_corpus(runs.whole, job), runs.whole.data.sample_layout
        for split in SPLITS:
            for key in samples.keys(split, np.arange(samples.size(split))).tolist():
                fed.extend((split, each.tokens, each.targets) for each in samples.samples_in(key, layout))

    def run(source, file, *options):
        job = SimpleNamespace(ranks=ALONE, device=torch.device("cpu"), per_node=1, on_host=1, cpus_have_bf16=False)
        monkeypatch.setattr(flow, "joined_job", lambda _: nullcontext(job))
        monkeypatch.setattr(flow, "train_in", note)
        monkeypatch.setattr("megaplato.training.data.fit_to_memory", lambda _, samples, __: samples)
        monkeypatch.setattr("megaplato.cli.finetune.stop_request", lambda **_: SimpleNamespace(immediate=nullcontext))
        _, _, errors = command("finetune", file, "--from", source, "--out", tmp_path / "run", *options)
        assert fed, errors
        return sorted(fed)

    return run


def group():
    """Its first thread outgrows the model's 512 positions."""
    for thread, turns in enumerate([40, *[4] * 5]):
        for at in range(turns):
            said = f"{TEXTS[at % 4]} {thread} {at}"
            yield Message(f"t{thread}", f"m{at}", f"m{at - 1}" if at else None, "ABAC"[at % 4] + "nn", said).to_json()


def with_addresses():
    for number in range(6):
        texts = [f"I am jo{number}@mail.org, not help@shop.org", f"Hi, jo{number}@mail.org", "Bye", "    Bye"]
        yield json.dumps(
            {"messages": [{"role": ("user", "assistant")[at % 2], "content": each} for at, each in enumerate(texts)]}
        )


@pytest.mark.parametrize(
    ("records", "options", "seen", "unseen"),
    [
        (group, [], ["<|im_start|>Cnn↵", "speak as Ann", "Cut from turn -", "turn(s)]"], ["assistant"]),
        (
            lambda: (chat_of(number) for number in range(6)),
            ["--template=chatml"],
            ["in loss > <tool_call>↵", "| <tool_response>↵", "more tokens]", "tokens, as above]", "skips none"],
            ["> <tool_response>"],
        ),
        (
            with_addresses,
            ["--keep=help@shop.org"],
            ["help@shop.org", "in loss >     Bye", "hold out its"],
            ["mail.org"],
        ),
    ],
)
def test_it_shows_what_finetune_feeds(
    finetune_feeds, chat_model, command, tmp_path, monkeypatch, records, options, seen, unseen
):
    source, file = chat_model("qwen2")[0], write_lines(tmp_path / "talk.jsonl", records())
    monkeypatch.setattr(inspecting, "describe", Mock(wraps=inspecting.describe))
    # The processes that read large files get their options as a pickle.
    monkeypatch.setattr(preview, "prepare_files", lambda *given: prepare_files(*pickle.loads(pickle.dumps(given))))
    _, output, _ = command("inspect", source, file, "--limit=99", *options)
    assert [each for each in seen if each not in output] == [] == [each for each in unseen if each in output]
    (inspection,) = inspecting.describe.call_args.args
    shown = [*inspecting.records(inspection)]
    ids = (
        (each["split"], [row["id"] for row in each["rows"]], [row["id"] for row in each["rows"] if row["learnt"]])
        for each in shown
    )
    assert sorted(ids) == finetune_feeds(source, file, *options)
    if records is group:
        cut = [each["text"] for each in shown[38]["cut"]]
        assert cut == [f"{TEXTS[at % 4]} 0 {at}" for at in reversed(range(len(cut)))]
        fed = inspection.tokenizer.decode([row["id"] for row in shown[38]["rows"]])
        assert cut[0] + "\n" not in fed and f"{TEXTS[len(cut) % 4]} 0 {len(cut)}\n" in fed
        assert "| [" not in inspecting.describe(inspection, is_whole=True)


def test_it_names_the_replies_that_are_left_and_says_which_are_skipped(chat_model, command, tmp_path, monkeypatch):
    long = chain("long", "Hi", "so " * 600, "Bye")
    file = write_lines(tmp_path / "talk.jsonl", [each.to_json() for each in [*long, *chain("z", *TEXTS)]])
    given = chat_model("qwen2")[1], write_lines(tmp_path / "tools.jsonl", [chat_of(0)]), file
    shown = lines(command, "inspect", *given, "--json", "--limit=9")
    names = [(each.thread, each.id, each.text) for each in [*long[1:], *chain("z", *TEXTS)[1:]]]
    assert [(each["thread"], each["id"], each["text"]) for each in shown] == names
    assert ["skipped" in each for each in shown] == [True, True, False, False, False]

    monkeypatch.setattr(preview, "_SURVEYED", 4)
    pipe, end = os.pipe()
    os.write(end, file.read_bytes())
    os.close(end)
    _, output, _ = command("inspect", given[0], f"/dev/fd/{pipe}", "--whole")
    os.close(pipe)
    assert "skips 2 of the first 4. For each, with the message before" in output and "Thread 3, reply 4" in output


def test_score_spells_the_tokens_that_it_scores(stored_as, chat_model, command, file):
    for model in stored_as(max_response=40), chat_model("qwen2")[1]:
        inspected = lines(command, "inspect", model, file, "--json")
        for scored, shown in zip(lines(command, "score", model, file), inspected, strict=True):
            assert scored["tokens"] == [row["token"] for row in shown["rows"] if row["learnt"]]
            assert len(scored["tokens"]) == len(scored["token_logprobs"])
        spelt = "".join(scored["tokens"][:-1]).replace("▁", " ").replace("Ġ", " ")
        assert spelt.strip() == TEXTS[-1]


def test_each_zs_share_is_what_score_and_generate_give(command, tmp_path, corpus):
    write_model(random_model(corpus.tokenizer, SampleLayout(), "latent"), tmp_path / "model")
    given = tmp_path / "model", REFERENCE / "xl/input.tsv"
    scored = lines(command, "score", *given)
    written = lines(command, "generate", *given, "--seed=0", "--max-tokens=3")
    chosen = Counter(max(line["candidates"], key=lambda each: each["score"])["z"] for line in written)
    entries = json.loads(command("evaluate", *given, "--json", "--max-tokens=3")[1])["latents"]
    assert sorted(entry["z"] for entry in entries) == [0, 1, 2, 3] and entries[0]["typical"]
    for entry in entries:
        z = entry["z"]
        own = [at for at, line in enumerate(scored) if np.argmax(line["posterior"]) == z]
        own.sort(key=lambda at: -scored[at]["posterior"][z])
        assert (entry["share"], entry["chosen"]) == (len(own) / len(scored), chosen[z] / len(scored))
        assert entry["typical"] == [scored[at]["text"] for at in own[:3]]
        assert bool(entry["written"]) == bool(own or chosen[z])
        assert not own or entry["written"][0] == written[own[0]]["candidates"][z]["text"]
    assert f"z={entries[0]['z']}: " in command("evaluate", *given, "--max-tokens=3")[1]


@given(st.text("abc", max_size=7), st.text("abc", min_size=1, max_size=7))
def test_rouge_l_and_word_f1_by_brute_force(reply, reference):
    def subsequences(words):
        return {each for size in range(len(words) + 1) for each in combinations(words, size)}

    words = len(reply) + len(reference)
    assert text.rouge_l(reply, reference) == 2 * max(map(len, subsequences(reply) & subsequences(reference))) / words
    assert text.word_f1(reply, reference) == 2 * sum(min(reply.count(w), reference.count(w)) for w in "abc") / words


def test_evaluate_takes_the_mean_of_each_replys_overlap(command, tmp_path):
    write_model(knover_model("xl"), tmp_path / "model")
    file, options = tmp_path / "pairs.jsonl", ("--strategy=greedy", "--max-tokens=8")
    file.write_text(json.dumps({"src": "how are you", "tgt": "a"}))
    words = text.words_of(lines(command, "generate", tmp_path / "model", file, *options)[0]["response"])
    references = " ".join(words) + "!", "unheard"
    file.write_text("\n".join(json.dumps({"src": "how are you", "tgt": each}) for each in references))
    found = json.loads(command("evaluate", tmp_path / "model", file, "--json", *options)[1])
    assert (found["word_f1"], found["rouge_l"]) == (50, 50)
