"""What was stored in each version of each format must open whole. Never regenerate these samples."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from fixtures import logits_of, samples_of
from jobs import Job, Run, finished
from megaplato.data.corpus import Corpus
from megaplato.errors import UserError
from megaplato.objectives.building import build_network
from megaplato.objectives.generation import generation_batch
from megaplato.storage.locate import open_checkpoint, open_model
from megaplato.storage.series import CheckpointSeries
from wrapped_models import their_model

STORED = Path(__file__).parents[1] / "stored/1"
STORED_2, STORED_3 = STORED.with_name("2"), STORED.with_name("3")


def test_corpus():
    corpus = Corpus(STORED / "corpus")
    reply = corpus.replies["train"][1]
    turns = [(corpus.tokenizer.decode(turn.token_ids), turn.speaker, turn.role) for turn in corpus.path_to_root(reply)]
    assert turns == [
        ("Then we walk. 好！", 2, 0),
        ("Yes, the wind is strong.", 1, None),
        ("Is the ferry late?", 0, None),
    ]
    knowledge = corpus.path_to_root(corpus.nodes["knowledge"][reply])
    assert [corpus.tokenizer.decode(sentence.token_ids) for sentence in knowledge] == ["It is near.", "I like rain."]


def test_corpus_with_checksums():
    corpus = Corpus(STORED / "checked-corpus")
    (reply,) = corpus.replies["train"]
    texts = [corpus.tokenizer.decode(turn.token_ids) for turn in corpus.path_to_root(reply)]
    assert texts == ["Yes, the wind is strong.", "Is the ferry late?"]


@pytest.mark.parametrize(("open_", "stored"), [(open_model, STORED), (open_checkpoint, STORED), (open_model, STORED_2)])
def test_model_and_checkpoint_give_the_loss_that_the_run_logged(open_, stored):
    model, corpus = build_network(open_(stored / "run")), Corpus(STORED / "corpus")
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


def test_a_chat_model_in_half_precision_scores_its_corpus_of_names_as_it_did(command):
    corpus = Corpus(STORED_2 / "named-corpus")
    assert [turn.speaker for turn in corpus.path_to_root(corpus.replies["valid"][-1])] == ["小明", "Bob", "Ann"]
    code, output, errors = command("score", STORED_2 / "chat-model", corpus.folder)
    assert code == 0, errors
    found = [value for line in output.splitlines() for value in json.loads(line)["token_logprobs"]]
    assert found == pytest.approx(json.loads((STORED_2 / "chat-score.json").read_text()), abs=1e-4)


def test_pairs_and_labels_are_optional():
    corpus = Corpus(STORED_3 / "rated-corpus")
    (pair,) = corpus.pairs["train"].tolist()
    assert [corpus.text_turn(node).text for node in pair] == ["Yes, the wind is strong.", "No idea."]
    assert [labels.tolist() for labels in corpus.labels.values()] == [[(1, False), (2, True)], [(4, False)], []]
    assert corpus.replies["train"].tolist() == [2]
    for earlier in Corpus(STORED / "corpus"), Corpus(STORED_3 / "tool-corpus"):
        assert not any(map(len, [*earlier.pairs.values(), *earlier.labels.values()]))


def test_a_model_and_a_run_of_version_3(tmp_path, command):
    corpus = shutil.copytree(STORED_3 / "tool-corpus", tmp_path / "corpus")
    run = Run(corpus, shutil.copytree(STORED_3 / "run", tmp_path / "run"))
    (line,) = command("score", run.folder / "model", corpus)[1].splitlines()
    found = json.loads(line)["token_logprobs"]
    assert -sum(found) / len(found) == pytest.approx(run.metrics()[-1]["valid/loss"], rel=1e-5)
    overrides = [*(STORED_3 / "overrides.txt").read_text().split(), "train.steps=4"]
    assert "Resuming after step 2" in finished(
        Job(["train", *overrides, f"data.path={corpus}", f"run.dir={run.folder}"])
    )
    assert run.metrics()[-1]["valid/loss"] == pytest.approx(
        float((STORED_3 / "loss-at-step-4.txt").read_text()), rel=1e-5
    )


def test_a_run_that_has_gone_back_passes_over_its_data(tmp_path):
    corpus = shutil.copytree(STORED_3 / "tool-corpus", tmp_path / "corpus")
    run = Run(corpus, shutil.copytree(STORED_3 / "spiked-run", tmp_path / "run"))
    overrides = [*(STORED_3 / "overrides.txt").read_text().split(), "train.steps=3", "spikes.skip=true"]
    finished(Job(["train", *overrides, f"data.path={corpus}", f"run.dir={run.folder}"]))
    (line,) = run.metrics()  # An epoch has one sample, and the positions 2 to 13 are passed over.
    assert (line["step"], line["train/epoch"], line["train/rollbacks"]) == (3, 15, 1) and len(run.incidents()) == 3


def test_a_wrapped_model_of_version_3_has_the_weights_that_it_was_imported_with():
    ours, theirs = (
        build_network(open_model(STORED_3 / "wrapped-model")).network.state_dict(),
        their_model(STORED_3 / "lora-base").state_dict(),
    )
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_an_adapter_and_its_run_of_version_3(tmp_path, command):
    stored = shutil.copytree(STORED_3, tmp_path / "stored")
    run = Run(corpus := stored / "lora-corpus", stored / "lora-run")
    (line,) = command("score", run.folder / "model", corpus)[1].splitlines()
    found = json.loads(line)["token_logprobs"]
    assert -sum(found) / len(found) == pytest.approx(run.metrics()[-1]["valid/loss"], rel=1e-5)
    overrides = [*(stored / "lora-overrides.txt").read_text().split(), "train.steps=4", "init.path=/srv/chats/start"]
    assert "Resuming after step 2" in finished(
        Job(["train", *overrides, f"data.path={corpus}", f"run.dir={run.folder}"])
    )
    expected = float((stored / "lora-loss-at-step-4.txt").read_text())
    assert run.metrics()[-1]["valid/loss"] == pytest.approx(expected, rel=1e-5)


LATENT = ["model.layers=2", "objective.name=latent", "objective.latents=3", "valid.replies=0"]


@pytest.mark.parametrize(
    ("stored", "settings", "ranks", "expected"),
    [
        (STORED / "run", [], 1, "loss-at-step-4.txt"),
        (STORED_2 / "run", [], 1, "loss-at-step-4.txt"),
        (STORED / "latent-run", LATENT, 1, "latent-loss-at-step-4.txt"),
        (STORED / "latent-run", [*LATENT, "parallel.pp=2"], 2, "latent-loss-at-step-4.txt"),
    ],
)
def test_a_run_goes_on_as_it_would_have(stored, settings, ranks, expected, tmp_path):
    run = Run(STORED / "corpus", shutil.copytree(stored, tmp_path / "run"))
    overrides = [*(STORED / "overrides.txt").read_text().split(), *settings, "train.steps=4"]
    job = Job(["train", *overrides, f"data.path={STORED / 'corpus'}", f"run.dir={run.folder}"], ranks)
    assert job.wait() == [0] * ranks and "Resuming after step 2" in job.output, job.output
    assert run.metrics()[-1]["valid/loss"] == pytest.approx(float((STORED / expected).read_text()), rel=1e-5)


@pytest.mark.parametrize("stored", [STORED, STORED_2])
class TestEachVersionOfACheckpoint:
    @pytest.fixture
    def series(self, stored, tmp_path):
        """Steps 1 to 3."""
        series = CheckpointSeries(tmp_path)
        for step in 1, 2, 3:
            shutil.copytree(stored / "run/checkpoints/step-00000002", series.path(step))
        return series

    def test_is_pruned_unless_it_holds_a_users_file(self, series):
        (series.path(2) / "shards-mine.bin").touch()
        series.prune(keep=1, best=None)
        assert series.steps() == [2, 3]

    def test_is_passed_over_if_its_tensors_are_damaged(self, series):
        tensors = min(path for path in series.path(3).iterdir() if path.suffix in (".distcp", ".bin"))
        tensors.write_bytes(bytes(tensors.stat().st_size))
        assert series.newest() == 2

    def test_is_known_by_its_tensors_if_its_manifest_is_empty(self, series):
        (series.path(3) / "checkpoint.json").write_text("")
        with pytest.raises(UserError, match=r"checkpoint\.json is missing or unreadable"):
            open_checkpoint(series.path(3))
