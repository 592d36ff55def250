import json
import math

import pytest
import torch

from fixtures import REFERENCE, knover_model, reference_json
from megaplato.data.batch import latent_batch
from megaplato.data.utterances import Utterance, entries_in
from megaplato.evaluation import measures, text
from megaplato.evaluation.stop_words import STOP_WORDS
from megaplato.inference.loading import load
from megaplato.ingest.files import Files
from megaplato.objectives import objective_of
from megaplato.objectives.objective import target_log_probabilities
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
    assert text.knowledge_overlap(replies, known, STOP_WORDS) == pytest.approx(
        EXPECTED["knowledge_recall_precision_f1"]
    )
    assert STOP_WORDS.issuperset(EXPECTED["stopwords_present"])


def test_words():
    assert text.words_of("I ’ m well-off, don't go!") == ["i'm", "well-off", ",", "don't", "go", "!"]
    assert text.words_of("我有VIP卡。") == ["我", "有", "vip", "卡", "。"]
    assert text.bleu(["今天天气好"], ["今天天气差"], 1) == pytest.approx(80)


@pytest.fixture
def evaluate(tmp_path, command):
    def run(stored, file, *options, evaluator=None):
        write_model(stored, tmp_path / "model", evaluator)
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
    model, latents, total = stored.build(), stored.spec.objective.latents, 0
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

    def coherences(_model, _mask, samples):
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
