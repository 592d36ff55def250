"""What was stored in each version of each format must open whole. Never regenerate these samples."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from fixtures import logits_of, samples_of
from jobs import Job, Run
from megaplato.data.corpus import Corpus
from megaplato.objectives.building import build_network
from megaplato.objectives.generation import generation_batch
from megaplato.storage.locate import open_checkpoint, open_model

STORED = Path(__file__).parents[1] / "stored/1"


def test_corpus():
    corpus = Corpus(STORED / "corpus")
    reply = corpus.replies["train"][1]
    turns = [(corpus.tokenizer.decode(turn.pieces), turn.speaker, turn.role) for turn in corpus.path_to_root(reply)]
    assert turns == [
        ("Then we walk. 好！", 2, 0),
        ("Yes, the wind is strong.", 1, None),
        ("Is the ferry late?", 0, None),
    ]
    knowledge = corpus.path_to_root(corpus.nodes["knowledge"][reply])
    assert [corpus.tokenizer.decode(sentence.pieces) for sentence in knowledge] == ["It is near.", "I like rain."]


def test_corpus_with_checksums():
    corpus = Corpus(STORED / "checked-corpus")
    (reply,) = corpus.replies["train"]
    texts = [corpus.tokenizer.decode(turn.pieces) for turn in corpus.path_to_root(reply)]
    assert texts == ["Yes, the wind is strong.", "Is the ferry late?"]


@pytest.mark.parametrize("open_", [open_model, open_checkpoint])
def test_model_and_checkpoint_give_the_loss_that_the_run_logged(open_):
    model, corpus = build_network(open_(STORED / "run")), Corpus(STORED / "corpus")
    batch = generation_batch(samples_of(corpus, model.spec.sample_layout))
    loss = torch.nn.functional.cross_entropy(logits_of(model, batch), batch.targets.ids)
    assert loss.item() == pytest.approx(Run(corpus.folder, STORED / "run").metrics()[-1]["valid/loss"], rel=1e-5)


@pytest.mark.parametrize("source", ["latent-run/model", "latent-run/checkpoints/step-00000002", "checked-model"])
def test_a_latent_model_scores_as_it_did(source, command):
    code, output, errors = command("score", STORED / source, STORED / "pair.tsv", "--device", "cpu")
    assert code == 0, errors
    found, expected = json.loads(output), json.loads((STORED / "latent-score.json").read_text())
    for key in "token_logprobs", "posterior":
        assert found[key] == pytest.approx(expected[key], abs=1e-5)


LATENT = ["model.layers=2", "objective.name=latent", "objective.latents=3", "valid.replies=0"]


@pytest.mark.parametrize(
    ("name", "settings", "ranks", "expected"),
    [
        ("run", [], 1, "loss-at-step-4.txt"),
        ("latent-run", LATENT, 1, "latent-loss-at-step-4.txt"),
        ("latent-run", [*LATENT, "parallel.pp=2"], 2, "latent-loss-at-step-4.txt"),
    ],
)
def test_a_run_goes_on_as_it_would_have(name, settings, ranks, expected, tmp_path):
    run = Run(STORED / "corpus", shutil.copytree(STORED / name, tmp_path / "run"))
    overrides = [*(STORED / "overrides.txt").read_text().split(), *settings, "train.steps=4"]
    job = Job(["train", *overrides, f"data.path={STORED / 'corpus'}", f"run.dir={run.folder}"], ranks)
    assert job.wait() == [0] * ranks and "Resuming after step 2" in job.output, job.output
    assert run.metrics()[-1]["valid/loss"] == pytest.approx(float((STORED / expected).read_text()), rel=1e-5)
