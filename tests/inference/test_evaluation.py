import json
import math
from dataclasses import replace

import pytest
import torch

from fixtures import REFERENCE, ROOT, knover_model, reference_json
from megaplato.data.utterances import Utterance
from megaplato.evaluation import measures, text
from megaplato.evaluation.dialogues import entries_in
from megaplato.evaluation.stop_words import STOP_WORDS
from megaplato.inference.loading import load
from megaplato.ingest.files import Files
from megaplato.objectives import objective_of
from megaplato.objectives.building import build_network
from megaplato.objectives.latent import latent_batch
from megaplato.objectives.prediction import target_log_probabilities
from megaplato.storage.model_folder import write_model

EXPECTED = reference_json("metrics.json")


def test_platos_metrics():
    for case in EXPECTED["bleu"]:
        found = text.inflated_bleu(text.words_of(case["hypothesis"]), text.words_of(case["reference"]))
        assert found == pytest.approx(case["bleu_1_2"], abs=1e-6)
    replies = [*map(text.words_of, EXPECTED["hypotheses"])]
    within = [sum(text.distinct([reply], size) for reply in replies) / len(replies) for size in (1, 2)]
    pooled = [text.distinct(replies, size) for size in (1, 2)]
    assert within + pooled == pytest.approx(EXPECTED["distinct_intra1_intra2_inter1_inter2"], abs=1e-6)
    known = [text.words_of(" ".join(sentences)) for sentences in EXPECTED["knowledge"]]
    assert text.knowledge_overlap(replies, known, EXPECTED["stopwords_present"]) == pytest.approx(
        EXPECTED["knowledge_recall_precision_f1"]
    )


def test_our_stop_list_leaves_the_words_that_carry_knowledge():
    for sentence, content in ("She doesn't swim in the lake.", ["swim", "lake"]), ("我也养猫。", ["养", "猫"]):
        assert [word for word in text.words_of(sentence) if word not in STOP_WORDS] == content


def test_words():
    assert text.words_of("I ’ m well-off, don't go!") == ["i'm", "well-off", ",", "don't", "go", "!"]
    assert text.words_of("我有VIP卡。") == ["我", "有", "vip", "卡", "。"]
    assert text.bleu(["今天天气好"], ["今天天气差"], 1) == pytest.approx(80)


@pytest.fixture
def evaluate(tmp_path, command):
    def run(stored, file, *options, evaluator=None):
        write_model(replace(stored, evaluator=evaluator), tmp_path / "model")
        code, output, errors = command("evaluate", tmp_path / "model", file, "--json", *options)
        assert code == 0, errors
        return json.loads(output)

    return run


def test_a_generator(evaluate, command, tmp_path):
    file, expected = REFERENCE / "xl/input.tsv", reference_json("xl/expected.json")
    found = evaluate(knover_model("xl"), file, "--strategy", "greedy", "--max-tokens", 12)
    values = [value for row in expected["teacher_forced"]["token_logprobs"] for value in row]
    assert found["perplexity"] == pytest.approx(math.exp(-sum(values) / len(values)), rel=1e-4)
    replies = [text.words_of(result["best"]) for result in expected["decoding"]["greedy"]["results"]]
    assert found["distinct_1"] == text.distinct(replies, 1) and "knowledge_f1" in found
    code, output, _ = command("evaluate", tmp_path / "model", file, "--limit", 2)
    assert code == 0 and "2  samples" in output and "inflated" in output


def test_a_latent_models_perplexity_is_marginal(evaluate):
    stored, file = knover_model("latent"), REFERENCE / "latent/input.tsv"
    found = evaluate(stored, file, "--max-tokens", 3, evaluator=knover_model("nsp"))
    model, latents, total = build_network(stored), stored.spec.objective.latents, 0
    for entry in entries_in(Files([file])):
        if entry.is_target:
            batch = latent_batch(
                [entry.utterance.sample(stored.spec.sample_layout, stored.tokenizer)] * latents, [], None, 0
            )
            states = objective_of(stored.spec).states(model, batch, 1, torch.eye(latents))
            total += target_log_probabilities(model, batch, states).view(latents, -1).double().sum(1).exp().mean().log()
    assert found["perplexity"] == pytest.approx(math.exp(-total.item() / found["tokens"]), rel=1e-5)
    assert found["posterior_perplexity"] != found["perplexity"] and "accuracy" in found and "recall_at_1" not in found


@pytest.mark.parametrize(
    ("true", "false", "accuracy", "recall"), [(0.9, 0.1, 1, 1), (0.9, 0.8, 0.5, 1), (0.4, 0.4, 0.5, 0)]
)
def test_selection_knows_true_replies_from_false(monkeypatch, true, false, accuracy, recall):
    """A reply is true if it repeats its context, and most of the pool reads alike."""
    pool = [
        Utterance(word, Utterance(word)) for word in ["a", "b", "c", "d", "e", "f", "g", "h", "i", "t"] + ["a"] * 30
    ]

    def coherences(_ranker, samples):
        return [true if each.tokens[: each.prefix] == each.tokens[each.prefix :] else false for each in samples]

    monkeypatch.setattr(measures, "coherences", coherences)
    found = measures.selection(load(knover_model("nsp"), "cpu", None), pool, pool, 0)
    assert found == {"accuracy": accuracy, "recall_at_1": recall}


def test_a_corpus_measures_as_its_files_do(evaluate, command, tmp_path):
    stored, file = knover_model("xl"), REFERENCE / "xl/input.tsv"
    options = "--strategy", "greedy", "--max-tokens", 3
    expected = evaluate(stored, file, *options)
    assert command("prepare", file, "--test", file, "--tokenizer", tmp_path / "model", "--out", tmp_path / "c")[0] == 0
    assert evaluate(stored, tmp_path / "c", *options) == pytest.approx(expected)


def test_a_corpus_with_nothing_held_out_says_so(command, tmp_path):
    model = ROOT / "tests/stored/1/run"
    (tmp_path / "chat").write_text("a __eou__ b __eou__\n")
    assert command("prepare", tmp_path / "chat", "--tokenizer", model, "--out", tmp_path / "c")[0] == 0
    for verb in "evaluate", "generate", "score":
        assert "has no test or validation samples" in command(verb, model, tmp_path / "c")[2]


def test_a_corpus_gives_each_reply_its_thread(command, tmp_path):
    model, file = ROOT / "tests/stored/1/run", tmp_path / "chats"
    file.write_text("a __eou__ b __eou__ c __eou__\nd __eou__ e __eou__\n")
    assert command("prepare", file, "--test", file, "--tokenizer", model, "--out", tmp_path / "c")[0] == 0
    first, second, third = (
        json.loads(line)["thread"] for line in command("generate", model, tmp_path / "c")[1].splitlines()
    )
    assert first == second != third and isinstance(first, str)


@pytest.mark.parametrize("verb", ["score", "generate", "evaluate"])
def test_repeated_ids_and_cycles_are_handled_as_prepare_does(command, tmp_path, verb):
    rows = [(1, 2, "a"), (2, 1, "b"), (2, 1, "other")]
    lines = (json.dumps({"thread": "t", "id": id_, "parent": parent, "text": text}) for id_, parent, text in rows)
    (tmp_path / "file").write_text("\n".join(lines))
    arguments = verb, ROOT / "tests/stored/1/run", tmp_path / "file"
    assert "--skip-malformed" in command(*arguments)[2]
    code, output, errors = command(*arguments, "--skip-malformed")
    assert code == 0 and "cycle" in errors
    assert output.split()[:2] == ["1", "samples"] if verb == "evaluate" else json.loads(output)["id"] == "2"


def test_measuring_several_splits_together_is_warned_of(command, tmp_path):
    for split in "train", "test":
        (tmp_path / f"dialogues_{split}.txt").write_text(f"a __eou__ {split} __eou__\n")
    model = ROOT / "tests/stored/1/run"
    assert "several splits (train, test)" in command("evaluate", model, tmp_path)[2]
    assert "splits" not in command("evaluate", model, tmp_path / "dialogues_test.txt")[2]
