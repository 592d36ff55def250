"""What was stored in each version of each format must open whole. Never regenerate these samples."""

import shutil
from pathlib import Path

import pytest
import torch

from fixtures import logits_of, samples_of
from jobs import Job, Run
from megaplato.checkpoints.locate import open_checkpoint, open_model
from megaplato.data.batch import generation_batch
from megaplato.data.corpus import Corpus

STORED = Path(__file__).with_name("stored") / "1"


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


@pytest.mark.parametrize("open_", [open_model, open_checkpoint])
def test_model_and_checkpoint_give_the_loss_that_the_run_logged(open_):
    model, corpus = open_(STORED / "run").build(), Corpus(STORED / "corpus")
    batch = generation_batch(samples_of(corpus, model.spec.layout))
    loss = torch.nn.functional.cross_entropy(logits_of(model, batch), batch.targets.ids)
    assert loss.item() == pytest.approx(Run(corpus.folder, STORED / "run").metrics()[-1]["valid/loss"], rel=1e-5)


def test_the_run_goes_on_as_it_would_have(tmp_path):
    run = Run(STORED / "corpus", shutil.copytree(STORED / "run", tmp_path / "run"))
    overrides = (STORED / "overrides.txt").read_text().split()
    job = Job(["train", *overrides, f"data.path={STORED / 'corpus'}", f"run.dir={run.folder}", "train.steps=4"])
    assert job.wait() == [0] and "Resuming after step 2" in job.output, job.output
    assert run.metrics()[-1]["valid/loss"] == pytest.approx(
        float((STORED / "loss-at-step-4.txt").read_text()), rel=1e-5
    )
