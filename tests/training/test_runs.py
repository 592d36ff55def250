"""Whole runs on one rank, and the ways to start one."""

import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from fixtures import ROOT, knover_corpus, knover_model, reference_json, samples_of, tensors_of
from jobs import Job, Run, assert_close, free_port
from megaplato.config import Config, ModelConfig, ObjectiveConfig
from megaplato.engine import hardware
from megaplato.interop.knover import knover_name
from megaplato.model.spec import ModelSpec
from megaplato.objectives.building import build_network
from megaplato.parallel.ranks import ALONE
from megaplato.storage.model_folder import read_model, write_model
from megaplato.terminal import start_logging

BIN = Path(sys.executable).parent


@pytest.mark.parametrize("name", ["stage1", "xl"])
def test_five_steps_equal_knovers(name, tmp_path):
    stored, expected = knover_model(name), reference_json(f"{name}/expected.json")["training"]
    write_model(stored, tmp_path / "start")
    samples = samples_of(knover_corpus(f"{name}/input.tsv", tmp_path / "corpus"), stored.spec.sample_layout)
    options = expected["options"]
    run = Run(tmp_path / "corpus", tmp_path / "run").train(
        *(f"{key}={json.dumps(value)}" for key, value in stored.spec.as_keys().items()),
        f"init.path={tmp_path / 'start'}",
        f"train.batch_tokens={sum(len(sample.tokens) - 1 for sample in samples)}",  # all five lines in each step
        *(f"train.lr={options['learning_rate']}", f"train.warmup={options['warmup_steps']}"),
        *(f"train.weight_decay={options['weight_decay']}", "train.adam_eps=1e-8", "train.steps=5"),
    )
    assert [line["train/loss"] for line in run.metrics()] == pytest.approx(expected["loss_at_step"], abs=5e-4)
    assert [line["train/lr"] for line in run.metrics()] == pytest.approx(expected["lr_at_step"])
    trained = tensors_of(build_network(read_model(run.folder / "model")))
    norms = {knover_name(name): tensor.norm().item() for name, tensor in trained.items()}
    assert norms == pytest.approx(expected["l2_norm_after"], abs=2e-3)


def test_a_run_learns_and_leaves_its_model(single):
    lines = single.metrics()
    assert [line["step"] for line in lines] == [1, 2, 3, 4, 5, 6]
    assert lines[5]["valid/perplexity"] < lines[2]["valid/perplexity"]
    saved = {name: tensor for (name, _), tensor in single.tensors().items()}
    torch.testing.assert_close(
        dict(tensors_of(build_network(read_model(single.folder / "model")))), saved, rtol=0, atol=0
    )


def test_epochs_end_on_the_sample(new_run, corpus):
    last = new_run().train("train.steps=null", "train.epochs=0.02", "log.every=100").metrics()[-1]
    assert last["train/epoch"] == pytest.approx(0.02, abs=1 / len(corpus.replies["train"])) and "valid/loss" in last


@pytest.mark.parallel
@pytest.mark.parametrize(
    "launcher",
    [
        ["deepspeed", "--num_gpus=2", "--master_port={port}", ROOT / "launchers/pretrain.py"],
        ["deepspeed", "--master_port={port}", "--module", "megaplato", "train"],
        [
            "torchrun",
            "--nproc-per-node=2",
            "--master-addr=127.0.0.1",
            "--master-port={port}",
            "-m",
            "megaplato",
            "train",
        ],
    ],
    ids=["deepspeed", "deepspeed --module", "torchrun"],
)
def test_launchers_with_no_compiler(new_run, single, launcher):
    run, port = new_run(), free_port()
    program, *options = (str(word).format(port=port) for word in launcher)
    result = subprocess.run([BIN / program, *options, *run.arguments], env=os.environ | {"PATH": ""}, timeout=200)
    assert result.returncode == 0
    assert_close(run, single)


def with_no_wandb_account(monkeypatch, rank):
    for name in "WANDB_MODE", "WANDB_API_KEY":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("NETRC", os.devnull)
    monkeypatch.setenv("WANDB_BASE_URL", "http://127.0.0.1:9")  # so that a mistake here cannot leave the machine


def test_wandb_goes_offline_by_itself_on_one_rank(new_run):
    run = new_run().train("wandb.mode=auto", ranks=2, patch=with_no_wandb_account)
    (offline,) = run.folder.glob("wandb/*run-*")
    assert "wandb sync" in run.output and "did not start" not in run.output
    output = subprocess.check_output([BIN / "wandb", "leet", "history", "--keys", "train/loss", offline], timeout=60)
    assert [row["train/loss"] for row in json.loads(output)["rows"]] == [line["train/loss"] for line in run.metrics()]


def with_failing_wandb(monkeypatch, rank):
    monkeypatch.setattr("wandb.Run.log", lambda *_: 1 / 0)


def test_a_wandb_failure_does_not_stop_training(new_run, single):
    run = new_run().train("wandb.mode=offline", patch=with_failing_wandb)
    assert "W&B failed" in run.output and run.metrics() == single.metrics()


@pytest.mark.parametrize(
    ("overrides", "complaint"),
    [
        ("data.path=/nowhere", "megaplato prepare"),
        ("train.precision=fp16", "needs a GPU"),
        ("parallel.tp=2", "multiple of 2 ranks"),
        ("parallel.deepspeed.gradient_accumulation_steps=2", "set train.batch_tokens"),
        ("parallel.deepspeed.zero_optimization.round_robin_gradients=true", "is not supported"),
        ("parallel.deepspeed.zero_optimization.overlap_comm=maybe", "DeepSpeed refuses"),
        ("init.path=/nowhere", "/nowhere, is no model"),
    ],
)
def test_a_run_that_cannot_work_is_refused(new_run, overrides, complaint):
    assert complaint in new_run().refusal(overrides)


def test_a_starting_model_must_fit(new_run, single, tmp_path):
    assert "model.layers was 4 and is now 2" in new_run().refusal(f"init.path={single.folder}", "model.layers=2")
    write_model(knover_model("xl"), tmp_path / "other")
    assert "another tokenizer" in new_run().refusal(f"init.path={tmp_path / 'other'}")


def test_a_folder_that_is_not_a_run_is_left_alone(new_run):
    run = new_run()
    run.folder.mkdir()
    (run.folder / "config.yaml").write_text("mine")
    assert "would be lost" in run.refusal() and (run.folder / "config.yaml").read_text() == "mine"


@pytest.mark.parametrize(("fault", "backend"), [(None, "fused"), ("they differ", "batched")])
def test_a_gpu_uses_the_kernels_unless_they_fail_their_check(monkeypatch, capfd, fault, backend):
    for check in "check_fused_attention", "check_fused_bow", "check_fused_pointwise":
        monkeypatch.setattr(hardware, check, lambda *_: fault)
    start_logging()
    spec = ModelSpec.of(ModelConfig(), Config().data.sample_layout, 300, ObjectiveConfig("latent"))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    job = SimpleNamespace(device=torch.device("cuda"), ranks=ALONE)
    assert hardware.choose_backends(Config(), spec, 1, job, torch.bfloat16) == (backend, backend, backend)
    assert capfd.readouterr().err.count("because they differ") == 3 * bool(fault)


def test_a_slow_run_saves_by_the_clock(new_run):
    assert new_run().train("checkpoint.minutes=0", "checkpoint.keep=9").checkpoints.steps() == [1, 2, 3, 4, 5, 6]


def test_a_short_fine_tune_gets_a_short_warm_up_and_keeps_it(new_run, single):
    run = new_run()
    run.arguments = [each for each in run.arguments if not each.startswith("train.warmup")]
    settings = "+experiment=finetune", f"init.path={single.folder}"
    rates = [line["train/lr"] for line in run.train(*settings, "train.steps=2").metrics()]
    assert rates[0] == 3e-3 > rates[1] and "Changed since" not in run.train(*settings, "train.steps=2").output
    assert "end inside train.warmup" in run.train(*settings, "train.steps=3", "train.warmup=500").output


def test_a_bare_clone_is_told_of_its_corpus_and_its_machine_at_once(tmp_path):
    job = Job(
        ["train", "+experiment=plato_xl", f"data.path={tmp_path}/corpus", f"run.dir={tmp_path}/run"], patch=with_16_gb
    )
    assert job.wait() == [1] and "Traceback" not in job.output and not any(tmp_path.iterdir())
    for told in "megaplato prepare FILE", "a rank here has 16.0 GB", "GPU(s) of 80 GB", "+experiment=quickstart":
        assert told in job.output


def with_16_gb(monkeypatch, rank):
    monkeypatch.setattr("megaplato.planner.layouts.host_memory", lambda: 16 * 2**30)
