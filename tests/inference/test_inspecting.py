"""`inspect`, and what `score` and `evaluate` show of tokens and of z."""

import json
from collections import Counter
from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fixtures import REFERENCE, chain, knover_model, random_model, samples_of
from megaplato.config import SampleLayout
from megaplato.data.corpus import Corpus
from megaplato.evaluation import text
from megaplato.storage.model_folder import read_model, write_model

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
