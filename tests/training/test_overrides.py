"""What people type, and that a key means the same in a YAML file as on the command line."""

import re
import subprocess
from argparse import Namespace
from dataclasses import replace

import pytest
import yaml

from fixtures import ROOT
from megaplato.storage.model_folder import read_model, write_model

STORED = ROOT / "tests/stored/1"


@pytest.fixture
def config_of(command):
    """The keys that `train --help` prints."""

    def compose(*overrides):
        code, output, errors = command("train", *overrides, "--help")
        assert code == 0, errors
        return yaml.safe_load(output[output.index("\nmodel:\n") :])

    return compose


@pytest.fixture
def experiment(tmp_path):
    """Writes an experiment, and gives the overrides that choose it."""

    def write(text):
        (tmp_path / "experiment").mkdir(exist_ok=True)
        (tmp_path / "experiment/mine.yaml").write_text(f"# @package _global_\n{text}\n")
        return f"--config-dir={tmp_path}", "+experiment=mine"

    return write


@pytest.mark.parametrize(
    ("base", "typed", "written"),
    [
        ("quickstart", "train.epochs=2", "train: {epochs: 2}"),
        ("quickstart", "train.warmup=1e3", "train: {warmup: 1e3}"),
        ("quickstart", "run.dir=~/run", "run: {dir: ~/run}"),
        ("quickstart", "data.path=2024", "data: {path: 2024}"),
        ("quickstart", "model=small", "model: small"),
        ("quickstart", "train.warmup=${valid.every}", "train: {warmup: '${valid.every}'}"),
        ("plato2_stage1", "data.path={0}/corpus data.max_knowledge=0", "data: {path: {0}/corpus, max_knowledge: 0}"),
        ("finetune", "init.path={0}/run data.max_context=30", "init: {path: {0}/run}\ndata: {max_context: 30}"),
    ],
)
def test_a_key_means_the_same_in_a_file(config_of, experiment, base, typed, written):
    typed = [override.replace("{0}", str(STORED)) for override in typed.split()]
    placed = "" if written.startswith("run:") else f"\nrun: {{dir: runs/{base}}}"
    from_file = config_of(*experiment(f"defaults: [{base}, _self_]\n{written.replace('{0}', str(STORED))}{placed}"))
    assert from_file == config_of(f"+experiment={base}", *typed) != config_of("+experiment=quickstart")


def test_a_file_reaches_the_phases_as_a_command_line_does(experiment, tmp_path):
    from megaplato.training.compose import compose_runs

    text = "defaults: [plato2, {override /model: tiny}, _self_]\ntrain: {lr: 0.5}\nstage1: {train: {epochs: 3}}"
    phases = compose_runs([experiment(text)[1], "run.dir=runs/plato2"], tmp_path).phases
    typed = compose_runs(["+experiment=plato2", "model=tiny", "train.lr=0.5", "stage1.train.epochs=3"]).phases
    assert phases["stage1"] == typed["stage1"] and phases["evaluation"].train == typed["evaluation"].train
    assert [(each.model.layers, each.train.lr, each.train.epochs) for each in phases.values()] == [
        (3, 0.5, 3),
        (3, 0.5, 1),
        (3, 0.5, 1),
    ]


@pytest.mark.parametrize(("size", "layers"), [([], 24), (["model=tiny"], 3)])
def test_the_folder_of_phases_can_be_named_after_their_size(size, layers):
    from megaplato.training.compose import compose_runs

    runs = compose_runs(["+experiment=plato2", *size, "run.dir=runs/${model.layers}"])
    assert (runs.whole.run.dir, runs.phases["stage1"].run.dir) == (f"runs/{layers}", f"runs/{layers}/stage1")


def test_question_marks_in_a_file_leave_a_key_as_it_was(config_of, experiment):
    text = "defaults: [quickstart, _self_]\ntrain:\n  lr: ???\n  epochs: ???"
    assert config_of(*experiment(text), "run.dir=runs/quickstart") == config_of("+experiment=quickstart")


def test_a_refused_resume_gives_the_overrides_that_mend_it(new_run):
    run = new_run().train("train.steps=1")
    edits = "train.steps=2", "model.layers=3", "model.architecture=gpt2", "data.max_turns=2"
    overrides = re.search(r"set (.*)\)", " ".join(run.refusal(*edits).split()))[1].split()
    assert len(overrides) == 3 and "Resuming after step 1" in run.train(*edits, *overrides).output


def test_asking_to_inherit_overrules_the_experiment(config_of):
    start = "+experiment=quickstart", f"init.path={STORED}/run"
    assert config_of(*start, "model.types=3")["data"]["max_context"] == 32
    assert config_of(*start, "init.inherit=[data]")["data"]["max_context"] == 40


def test_text_stays_text(config_of):
    assert config_of('valid.prompts=["it costs ${5}","\\${price}"]')["valid"]["prompts"] == [
        "it costs ${5}",
        "${price}",
    ]
    for name in "[old] run", "{a} b", "'s-Hertogenbosch", "a,b", "???", "~draft":
        found = config_of(f"run.dir={name}", f"data.path={name}")
        assert found["run"]["dir"] == found["data"]["path"] == name


@pytest.mark.parametrize(
    ("override", "remedy"),
    [
        ('valid.prompts=["it costs ${price}"]', "write \\${"),
        ('valid.prompts=["a lone ${"]', "write \\${"),
        ("valid.prompts=[Hi!,你好]", "double quotes"),
        ('valid.prompts=["caf\udce9"]', "not UTF-8"),
        ("valid.prompts=[[Hi,Bye]]", "a list of texts"),
        ("train.lr=1,2", "A list goes in brackets"),
        ("train.epochs=1e30", "must be a number from"),
        ("parallel.timeout=1e30", "must be a number from"),
        ("train.steps=1e30", "must be a number from"),
        ("model.layers=1e9", "must be a number from"),
        ("objective.name=other", "one of: generation"),
        ("model.architecture=other", "one of: plato2"),
        ("data.style=other", "one of: plato2"),
        ("stages.model=quickstart", "cannot have one named model"),
    ],
)
def test_a_mistake_comes_with_its_remedy(command, override, remedy):
    code, _, errors = command("train", override, "--help")
    assert code == 1 and remedy in errors


def through_pdsh(*overrides):
    """What reaches a rank: DeepSpeed's launcher and pdsh join the arguments into one line for a shell."""
    from deepspeed.launcher.multinode_runner import PDSHRunner

    words = PDSHRunner(Namespace(user_script="pretrain.py", user_args=overrides), "").user_arguments
    return subprocess.check_output(
        ["bash", "-c", f"printf '%s\\n' {' '.join(words)}"], text=True, timeout=30
    ).splitlines()


def test_weights_that_pdsh_would_mangle_come_with_a_form_that_survives(command, config_of):
    code, _, errors = command("train", *through_pdsh("data.path={data/en:3,zh:0.5}"), "--help")
    assert code == 1
    mended = re.search("Write '(.*)'", " ".join(errors.split()))[1]
    assert config_of(*through_pdsh(mended))["data"]["path"] == {"data/en": 3, "zh": 0.5}
    assert config_of("data.path=first", "data.path=at-12:30")["data"]["path"] == "at-12:30"


def test_a_broken_experiment_is_named(command, experiment):
    code, _, errors = command("train", *experiment("train: {lr: [1"), "--help")
    assert code == 1 and "mine.yaml" in errors


def test_more_epochs_than_can_be_counted(new_run):
    assert "no run can count" in new_run().refusal("train.steps=null", "train.epochs=1e17")


def test_a_price_survives_the_run(new_run):
    run = new_run().train('valid.prompts=["it costs ${5}"]', "train.steps=1")
    assert "'it costs ${5}' ->" in run.output
    assert yaml.safe_load((run.folder / "config.yaml").read_text())["valid"]["prompts"] == ["it costs ${5}"]


@pytest.mark.parametrize(
    ("stages", "evaluator"),
    [("{warm: plato2_stage1, more: plato2_stage1}", None), ("{more: plato2_stage1, b: plato2_stage2_evaluation}", "b")],
)
def test_phases_with_names_of_the_users_own(new_run, experiment, stages, evaluator):
    run = new_run().train(*experiment(f"stages: {stages}"), "train.steps=1")
    for ours, phase in {"model": "more", "model/evaluator": evaluator}.items():
        if phase is None:
            assert not (run.folder / ours).exists()
        else:
            weights = (read_model(run.folder / each).weights("tokens.weight") for each in (ours, f"{phase}/model"))
            assert next(weights).equal(next(weights))


@pytest.mark.parametrize("name", ["???", "${Bob}", "\\${Bob}", "\\\\${a}\\", "null", "~"])
def test_any_speaker_is_inherited_as_text(config_of, chat_model, tmp_path, name):
    model = read_model(chat_model("qwen2")[1])
    layout = replace(model.spec.sample_layout, labels="names", speaker=name)
    write_model(replace(model, spec=replace(model.spec, sample_layout=layout)), tmp_path / "model")
    assert config_of("+experiment=finetune", f"init.path={tmp_path / 'model'}")["data"]["speaker"] == name
