"""Runs that start from Llama and Qwen."""

from functools import cache
from itertools import count, islice

import pytest

from chat_models import MESSAGES, logit_difference, our_sample, their_ids
from jobs import HOLDING, Run, assert_close, assert_follows, assert_identical, rehearsal
from megaplato import Chatbot
from megaplato.ingest.chitchat import read_chitchat
from megaplato.ingest.preparing.prepare import prepare
from megaplato.storage.locate import open_model
from megaplato.text.tokenizers import load_tokenizer

SETTINGS = "model.layers=2", "model.roles=0", "data.max_context=128", "valid.replies=2", "train.steps=4"


@pytest.fixture(scope="module")
def new_run_from(chat_model, tmp_path_factory):
    folder, numbers = tmp_path_factory.mktemp("backbones"), count()

    def new_run(family):
        start, corpus = chat_model(family)[1], folder / family
        if not corpus.exists():
            prepare({"train": islice(read_chitchat(), 1500)}, corpus, load_tokenizer(start))
        run = Run(corpus, folder / str(next(numbers)))
        run.arguments += [*SETTINGS, f"init.path={start}"]
        return run

    return new_run


@pytest.fixture(scope="module")
def alone(new_run_from):
    return cache(lambda family: new_run_from(family).train())


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "gpt2"])
def test_after_training_an_export_still_equals_transformers(alone, chat_model, command, tmp_path, family):
    run = alone(family)
    assert "Fresh: nothing" in run.output
    assert command("export", run.folder, "--format=hf", "--out", tmp_path)[0] == 0
    model = open_model(run.folder)
    assert our_sample(model, MESSAGES[1:]).tokens[:-1] == their_ids(tmp_path, MESSAGES[1:])
    assert logit_difference(model, tmp_path, MESSAGES[1:]) < 1e-4
    assert logit_difference(model, chat_model(family)[0], MESSAGES[1:]) > 1e-2
    assert "4 steps" in (tmp_path / "README.md").read_text()


@pytest.mark.parallel
@pytest.mark.parametrize(("family", "held"), [("llama", False), ("qwen2", True), ("qwen3", False)])
def test_tp2_pp2_dp2_follows_one_process(new_run_from, alone, family, held):
    run = new_run_from(family).train("parallel.tp=2", "parallel.pp=2", *([HOLDING] if held else []), ranks=8)
    assert_close(run, alone(family))


@pytest.mark.parallel
def test_recomputing_in_bf16_follows_and_a_resumed_run_is_identical(new_run_from, alone):
    assert_follows(new_run_from("qwen3").train("train.precision=bf16", "train.recompute=true"), alone("qwen3"), "bf16")
    assert_identical(new_run_from("llama").train("train.steps=3").train(), alone("llama"))


@pytest.mark.parallel
@pytest.mark.parametrize("objective", ["latent", "coherence"])
def test_platos_second_stage_trains_on_them(new_run_from, alone, objective):
    settings = f"objective.name={objective}", "objective.latents=3", "train.micro_tokens=320"
    run = new_run_from("llama").train(*settings)
    assert_close(new_run_from("llama").train(*settings, "parallel.tp=2", "parallel.pp=2", ranks=4), run)
    if objective == "latent":
        assert {each.z for each in Chatbot.load(run.folder, device="cpu").candidates(["Hi!"])} == {0, 1, 2}
    else:
        (judged,) = Chatbot.load(alone("llama").folder, ranker=run.folder, device="cpu").candidates(["Hi!"])
        assert 0 < judged.coherence < 1


@pytest.mark.parallel
def test_a_rehearsal_runs_their_kernels():
    size = "model.layers=2", "model.hidden=1024", "model.heads=16", "model.kv_heads=8", "model.head_size=128"
    assert rehearsal("model.architecture=qwen3", "model.tied_head=false", *size, "parallel.tp=2")["step_seconds"] > 0


def test_tensor_parallelism_must_divide_the_heads_of_keys(chat_model, command):
    code, _, errors = command("train", f"init.path={chat_model('llama')[1]}", "parallel.tp=4", "--help")
    assert code == 1 and "must divide model.kv_heads (2)" in errors
