import math
import subprocess
import sys
from pathlib import Path

import pytest

from fixtures import ROOT, compose_config
from megaplato.config import TrainConfig
from megaplato.errors import UserError
from megaplato.training.compose import compose_runs
from megaplato.training.experiments import choices
from megaplato.training.schedules import learning_rate


@pytest.mark.parametrize("experiment", choices("experiment"))
def test_a_size_changes_only_the_size(experiment):
    start = [f"init.path={ROOT}/tests/stored/1/run"] if experiment == "finetune" else []
    usual, tiny = (compose_config([f"+experiment={experiment}", *start, *size]) for size in ([], ["model=tiny"]))
    assert (tiny.model.layers, tiny.model.hidden, tiny.model.heads, tiny.model.ffn) == (3, 128, 4, None)
    assert (tiny.model.roles, tiny.data, tiny.train) == (usual.model.roles, usual.data, usual.train)
    assert usual.run.dir == f"runs/{experiment}"


@pytest.mark.parametrize(
    ("overrides", "complaint"),
    [
        ("train.lrr=1", "no config key train.lrr. Did you mean train.lr"),
        ("+train.lrr=1", "no config key train.lrr"),
        ("lr=1", "Did you mean train.lr"),
        ("train.lr", "not an override"),
        ("train.lr=fast", "train.lr: Value 'fast'"),
        ("train.lr=nan", "train.lr is nan"),
        ("train.steps=0", "train.steps is 0"),
        ("train.steps=1.5", "train.steps"),
        ("train.lr=[", "value of train.lr, .*, cannot be read"),
        ("train.schedule=step", "one of: noam, linear, cosine"),
        ("parallel.zero=2", "one of: 3, 1"),
        ("+experiment=plato9", "no experiment named plato9.*quickstart"),
        ("model=huge", "no model named huge.*tiny"),
        ("model=null", "no model named"),
        ("model.heads=5", "multiple of model.heads"),
        ("model.dropout=1", "below 1"),
        ("model.positions=100", "must cover the 256"),
        ("train.micro_tokens=100", "must hold the longest sample"),
        ("model.types=2 data.max_knowledge=9", "third token type"),
        ("parallel.tp=4", "must divide model.heads"),
        ("parallel.pp=4 parallel.chunks=2", "8 stages"),
        ("parallel.chunks=2", "needs parallel.pp"),
        ("run.dir=", "run.dir is empty"),
    ],
)
def test_a_bad_config_is_refused(overrides, complaint):
    with pytest.raises(UserError, match=complaint):
        compose_config(overrides.split())


@pytest.mark.parametrize("path", ["我的 语料", "it's (a), b=c", "007", "a\\b\\", "a\\'b"])
def test_a_path_needs_no_quoting(path):
    assert compose_config([f"data.path={path}"]).data.path == path


def test_what_people_type():
    config = compose_config(["+experiment=quickstart", "train.epochs=2", "train.warmup=1e3", "run.dir=~/run"])
    assert (config.train.steps, config.train.warmup, config.run.dir) == (None, 1000, str(Path.home() / "run"))


def test_a_users_own_experiment_is_checked_too(tmp_path):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/mine.yaml").write_text("# @package _global_\ntrain: {lr: 0.5}\n")
    assert compose_runs(["+experiment=mine"], tmp_path).whole.train.lr == 0.5
    (tmp_path / "experiment/mine.yaml").write_text("# @package _global_\ntrain: {rate: 0.5}\n")
    with pytest.raises(UserError, match="rate"):
        compose_runs(["+experiment=mine"], tmp_path)


def test_choosing_a_method_does_not_import_deepspeed():
    code = "import sys, megaplato.training.finetuning.comparing; sys.exit('deepspeed' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("schedule", "warmup", "rates"),
    [
        ("noam", 2, [0.5, 1, math.sqrt(2 / 3), math.sqrt(2 / 4), math.sqrt(2 / 5)]),
        ("noam", 0, [1] * 5),
        ("linear", 2, [0.5, 1, 0.75, 0.5, 0.25]),
        ("cosine", 2, [0.5, 1, 0.5 + math.sqrt(2) / 4, 0.5, 0.5 - math.sqrt(2) / 4]),
    ],
)
def test_schedules(schedule, warmup, rates):
    train = TrainConfig(lr=1, schedule=schedule, warmup=warmup)
    assert [learning_rate(train, step, 5) for step in range(1, 6)] == pytest.approx(rates)
