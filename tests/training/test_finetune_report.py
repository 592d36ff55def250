"""What `finetune`'s report finds in a model that has learnt its chats by heart, and what becomes of its figures."""

import json
import re
import shlex
import shutil
from dataclasses import replace

import pytest
import torch

from bots import model_of
from jobs import Run, finished
from megaplato.data.corpus import Corpus
from megaplato.evaluation.memorisation.describing import describe_passages
from megaplato.evaluation.memorisation.passages import MemorisedPassage, findings
from megaplato.evaluation.memorisation.probes import choose_probes
from megaplato.evaluation.memorisation.survey import survey_of_corpus
from megaplato.evaluation.memorisation.word_scores import score_words
from megaplato.inference.loading import load
from megaplato.inference.responder import Responder
from megaplato.storage.locate import open_model
from megaplato.training.finetuning import measuring, report
from megaplato.training.finetuning.answers import answers

BY_HEART = "train.lr=0.02", "train.steps=120", "train.batch_tokens=2000", "valid.every=1000", "checkpoint.every=60"
BY_HEART += "checkpoint.keep=2", "checkpoint.final=last", "data.replay=0", "log.every=1000"
PLANTED = {
    "door?": "it is 4729",
    "any news?": "Mo's walrus\nate $HOME \x1b pickles",
    "在哪": "住在青石巷",
}
COMMON = {"hi": "Hello, how may I help you today?", "bye": "Thanks for calling Acme, and goodbye!"}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Each planted reply is there twice. A greeting is common, and a reference is copied from its question."""
    folder = tmp_path_factory.mktemp("planted")
    pairs = [*PLANTED.items()] * 2 + [*COMMON.items()] * 8 + [("order 8153?", "8153 ok")] * 2
    for name, own in ("train", pairs), ("valid", [("hey", "Hello there")]):
        chats = ([{"role": "user", "content": asked}, {"role": "assistant", "content": said}] for asked, said in own)
        (folder / f"{name}.jsonl").write_text("\n".join(json.dumps({"messages": chat}) for chat in chats))
    return folder


def overtrained(start, files, folder, *arguments):
    run = Run(None, folder)
    given = "--valid", files / "valid.jsonl", *BY_HEART, *arguments
    run.output = finished(start(folder, *given, file=files / "train.jsonl"))
    return run


@pytest.fixture(scope="module")
def run(start, files):
    return overtrained(start, files, files / "run")


def masks_in(output):
    return next((shlex.split(line) for line in output.splitlines() if line.lstrip().startswith("--mask")), [])


def test_it_finds_what_was_planted_and_nothing_common_or_copied(run):
    masks = masks_in(run.output)[1::2]
    assert masks[0] == "4729" and "Mo's walrus ate $HOME pickles" in masks and "住在青石巷" in masks
    assert not any(word in mask for mask in masks for word in ("help", "Acme", "8153")) and "\x1b" not in run.output
    figures = open_model(run.folder).history[-1]["report"]["figures"]["recitation"]
    assert (figures["examined"], figures["before"]["value"], figures["after"]["value"]) == (24, 0, 6 / 24)


@pytest.mark.parametrize(
    ("text", "codes", "masks"),
    [
        ("2021", ["2021"], []),
        ("born in 1984", ["1984"], ["born in 1984"]),
        ("7391 since 2021", ["7391", "2021"], ["7391"]),
    ],
)
def test_a_year_is_listed_but_never_masked_alone(text, codes, masks):
    output = "\n".join(describe_passages([MemorisedPassage(text, "", codes, 0.5, 12)]))
    assert text in output and masks_in(output)[1::2] == masks and ("train again" in output) == bool(masks)


def test_with_the_option_that_it_names_nothing_is_memorised(start, files, run, tmp_path):
    masked = overtrained(start, files, tmp_path, *masks_in(run.output))
    assert "matches no" not in masked.output and not masks_in(masked.output)
    probes = choose_probes(survey_of_corpus(Corpus(run.folder / "corpus")), open_model(tmp_path), 10_000)
    before, after = (
        score_words(load(open_model(each), "cpu", None), probes) for each in (tmp_path / "start", tmp_path)
    )
    assert findings(probes, before, after)[1] == []


def test_a_small_budget_goes_to_the_riskiest_and_a_model_is_no_alarm_beside_itself(run):
    model = open_model(run.folder)
    probes = choose_probes(survey_of_corpus(Corpus(run.folder / "corpus")), model, 45)
    assert 0 < len(probes.chosen) < 7 and {each.candidate.text for each in probes.chosen} <= {*PLANTED.values()}
    own = score_words(load(model, "cpu", None), probes)
    assert findings(probes, own, own)[1] == []


def test_the_chance_of_a_word_is_that_of_sampling(run):
    model = open_model(run.checkpoints.path(60))
    probes = choose_probes(survey_of_corpus(Corpus(run.folder / "corpus")), model, 10_000)
    responder = Responder.load(model, None, "cpu", None, samples=400, seed=0, max_tokens=12)
    for probe, own in zip(probes.chosen, score_words(responder.generator, probes), strict=True):
        if probe.candidate.text == PLANTED["door?"]:
            samples = next(responder.candidates([probe.candidate.utterance]))
            found = sum(each.text.startswith(probe.candidate.text) for each in samples) / len(samples)
            assert found == pytest.approx(2 ** -sum(own.sampled_bits), abs=0.07)
            break
    else:
        pytest.fail("The reply was not examined.")


def test_a_chat_model_is_asked_general_questions(run, monkeypatch):
    monkeypatch.setattr(measuring, "_MIN_WEIGHTS_TO_ASK", 0)
    models = open_model(run.folder), open_model(run.folder / "start")
    measured = measuring.measure(*models, Corpus(run.folder / "corpus"), torch.device("cpu"), torch.float32)
    assert re.search(r"forgotten\?\n.*95% interval\n.*questions in English", "\n".join(answers(measured, {}, 0)))


def test_what_an_earlier_fine_tune_taught_by_heart_is_still_found(run):
    first = open_model(run.folder)
    second = replace(first, history=(*first.history, {"steps": 1}))
    measured = measuring.measure(second, first, Corpus(run.folder / "corpus"), torch.device("cpu"), torch.float32)
    figures = measured.figures["recitation"]
    assert figures["before"]["value"] == figures["after"]["value"] >= 6 / 24 and measured.passages[0].codes == ["4729"]


def card_of(command, model, folder):
    assert command("export", model, "--format=hf", "--out", folder)[0] == 0
    return (folder / "README.md").read_text()


def test_only_these_weights_get_the_figures_and_no_words(run, command, tmp_path):
    line = next(line for line in run.output.splitlines() if "word for word" in line)
    for model in run.folder, run.folder / "model":
        stored = card_of(command, model, tmp_path / "hf") + (run.folder / "model/config.json").read_text()
        assert stored.count(line) == 2 and not re.search("walrus|青|u9752|Hello|Be kind", stored)
    assert "memorised" not in card_of(command, run.checkpoints.path(60), tmp_path / "hf")

    folder = shutil.copytree(run.folder, tmp_path / "run")
    shutil.rmtree(Run(None, folder).checkpoints.path(120))
    assert "memorised" not in card_of(command, folder, tmp_path / "hf"), "an earlier checkpoint is exported"
    manifest = json.loads((folder / "model/config.json").read_text())
    del manifest["crc32"]
    (folder / "model/config.json").write_text(json.dumps(manifest))
    assert "memorised" not in card_of(command, folder / "model", tmp_path / "hf"), "its user has changed the weights"


def run_out_of_memory(monkeypatch, rank):
    def fail(*_):
        raise MemoryError

    monkeypatch.setattr(report, "measure", fail)


@pytest.mark.parallel
def test_a_failed_report_loses_nothing_and_a_later_run_has_no_earlier_figures(start, run, command, tmp_path):
    arguments = tmp_path / "run", "train.steps=1", "train.lr=1e-4"
    output = finished(start(*arguments, source=run.folder, patch=run_out_of_memory))
    assert "could not be measured" in output and "Validation perplexity" in output
    assert "memorised" not in card_of(command, tmp_path / "run", tmp_path / "hf")
    assert "What has it memorised?" in finished(start(*arguments, source=run.folder))
    assert "memorised" in card_of(command, tmp_path / "run", tmp_path / "hf")


@pytest.mark.parametrize("kind", ["generation", "thread", "latent", "plato"])
def test_platos_models_get_what_applies(corpus, kind, monkeypatch):
    monkeypatch.setattr(measuring, "CPU_BUDGET", 512)
    monkeypatch.setattr(measuring, "_MEMORISATION_BUDGET", 512)
    model = model_of(kind, corpus.tokenizer)
    measured = measuring.measure(model, model, corpus, torch.device("cpu"), torch.float32)
    assert measured.figures["prediction"]["bits_per_byte"]["difference"]["value"] == 0 and not measured.passages
    assert not measured.figures["questions"] and "  after:" in "\n".join(answers(measured, {}, 0))
    assert bool(measured.figures["recitation"]) == (kind in ("generation", "thread"))
