"""Whole runs of DPO, KTO and Diamante."""

import json
import math
import shutil
import time
from functools import cache
from itertools import count

import pytest

from jobs import HOLDING, Job, Run, assert_close, assert_follows, assert_identical, finished, rehearsal
from megaplato import Chatbot
from megaplato.ingest.preparing.prepare import prepare
from megaplato.interop.hugging_face import open_hugging_face
from megaplato.storage.locate import open_model
from megaplato.storage.model_folder import write_model
from megaplato.training import reference
from preferences import rated_forest, texts
from probes import allow_fp16
from wrapped_models import save_wrapped

pytestmark = pytest.mark.parallel

GROUP = "Ann", "Bo", "Cy", "Di"
FOR_KIND = {
    "plato": [],
    "thread": ["data.style=thread"],
    "chat": ["init.inherit=[architecture,data]", "train.batch_tokens=400"],
    "lora": ["init.inherit=[architecture,data]", "train.batch_tokens=400", "lora.rank=4", "train.lr=3e-4"],
}


@pytest.fixture(scope="module")
def run_of(tmp_path_factory, chat_model):
    """Gives a new run on rated trees: in PLATO-XL's layout, on threads, in a chat template, or there with LoRA."""
    folder, numbers = tmp_path_factory.mktemp("preferences"), count()

    @cache
    def start_and_corpus(kind):
        start = chat_model("qwen2")[1] if kind == "chat" else None
        if kind == "lora":
            write_model(
                open_hugging_face(str(save_wrapped("gemma3", folder / "hf", noise=0.03))), start := folder / "g"
            )
        speakers = ("user", "assistant") if start else GROUP
        sources = {"train": rated_forest(0, 30, speakers), "valid": rated_forest(1, 4, speakers)}
        prepare(sources, folder / kind, open_model(start).tokenizer if start else 401)
        return start, folder / kind

    def new_run(kind, name):
        start, corpus = start_and_corpus(kind)
        run = Run(corpus, folder / f"run-{next(numbers)}")
        if start:
            run.arguments = [each for each in run.arguments if not each.startswith(("model.", "data.max"))]
            run.arguments.append(f"init.path={start}")
        run.arguments += [
            f"objective.name={name}",
            "train.steps=4",
            "train.lr=1e-3",
            "valid.replies=1",
            *FOR_KIND[kind],
        ]
        return run

    return new_run


@pytest.fixture(scope="module")
def alone(run_of):
    return cache(lambda kind, name: run_of(kind, name).train())


@pytest.mark.parametrize(
    ("kind", "name", "layout"),
    [("plato", "dpo", []), ("chat", "dpo", [HOLDING]), ("plato", "kto", []), ("chat", "diamante", [])],
)
def test_tp2_pp2_dp2_follows_one_process(run_of, alone, kind, name, layout):
    assert_close(run_of(kind, name).train("parallel.tp=2", "parallel.pp=2", *layout, ranks=8), alone(kind, name))


@pytest.mark.parametrize(("kind", "name"), [("lora", "dpo"), ("lora", "kto"), ("thread", "kto")])
def test_zero_3_follows_one_process(run_of, alone, kind, name):
    assert_close(run_of(kind, name).train("train.recompute=true", ranks=2), alone(kind, name))


@pytest.mark.parametrize(("kind", "name", "loss"), [("plato", "dpo", math.log(2)), ("lora", "kto", 0.5)])
def test_the_reference_is_the_starting_model(alone, kind, name, loss):
    first, *_, last = alone(kind, name).metrics()
    assert first["train/preference_loss"] == pytest.approx(loss, abs=1e-5) != last["train/preference_loss"]


def test_fp16_follows_fp32(run_of, alone):
    run = run_of("plato", "dpo").train(
        "train.precision=fp16", "parallel.deepspeed.fp16.initial_scale_power=8", patch=allow_fp16
    )
    assert_follows(run, alone("plato", "dpo"), "bf16")


def score_slowly(monkeypatch, rank):
    score = reference._score_samples
    monkeypatch.setattr(reference, "_SAMPLES_AT_ONCE", 2)
    monkeypatch.setattr(reference, "_score_samples", lambda *arguments: (score(*arguments), time.sleep(0.02)))


@pytest.mark.parametrize("name", ["dpo", "kto", "diamante"])
def test_a_killed_run_resumes_bit_for_bit(run_of, name):
    """It is killed while it scores the reference, and again between two saves."""
    settings = {"ranks": 2, "patch": score_slowly}
    keys = "train.steps=12", "parallel.pp=2", "model.dropout=0.1"
    expected, run = run_of("plato", name).train(*keys, **settings), run_of("plato", name)
    scores = run.folder / "reference/scores.bin"
    if name != "diamante":
        job = run.start(*keys, **settings)
        job.freeze_when(lambda: scores.exists() and any(scores.read_bytes()))
        job.kill()
        assert not scores.with_name("checksums.bin").exists()
    job = run.start(*keys, **settings)
    job.freeze_when(lambda: run.logged_steps() > 4 and run.checkpoints.steps())
    job.kill()
    assert_identical(run.train(*keys, **settings), expected)
    assert "Resuming" in run.output and "Scoring the replies" not in run.output


@pytest.mark.parametrize("harm", ["deleted", "damaged"])
def test_lost_scores_are_computed_again_from_the_starting_model(run_of, alone, harm):
    run = run_of("lora", "dpo").train("train.steps=3")
    if harm == "deleted":
        shutil.rmtree(run.folder / "reference")
    else:
        with (run.folder / "reference/scores.bin").open("r+b") as file:
            file.write(b"harm")
    assert "Scoring the replies" in run.train().output
    assert_identical(run, alone("lora", "dpo"))


def test_without_the_scores_or_the_starting_model_it_says_so(run_of, chat_model, tmp_path):
    shutil.copytree(chat_model("qwen2")[1], tmp_path / "start")
    run = run_of("chat", "dpo").train(own := f"init.path={tmp_path / 'start'}", "train.steps=2")
    shutil.rmtree(tmp_path / "start")
    run.train(own, "train.steps=3")
    shutil.rmtree(run.folder / "reference")
    assert "reference is gone, and so is the model that this run started from" in run.refusal(own)


@pytest.mark.parametrize("name", ["dpo", "kto", "diamante"])
def test_a_rehearsal_has_no_sync_in_its_micro_batches(run_of, name):
    keys = [each for each in run_of("plato", name).arguments if not each.startswith(("train.precision", "parallel."))]
    found = rehearsal(*keys, "model.hidden=256", "parallel.tp=2", "parallel.pp=2")
    assert found["syncs"]["in_micro_batches"] == 0 and found["tokens"] > 0


def test_data_with_no_preferences_is_refused(new_run):
    assert "trains on pairs, and the training data has none" in new_run().refusal("objective.name=dpo")
    assert "no sample to rehearse" in finished(Job(["plan", "objective.name=kto", "--gpus", 1, "--rehearse"]), 1)


# `finetune`, on replies that people like if they say thanks


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    path, said = tmp_path_factory.mktemp("planted") / "pairs.jsonl", texts()
    rows = [
        {"prompt": said[at], "chosen": f"Thanks! {said[at + 200]}", "rejected": f"No. {said[at + 400]}"}
        for at in range(200)
    ]
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


@pytest.mark.parametrize(
    "keys", ["objective.name=dpo", "objective.name=kto lora.rank=4", "objective.name=diamante train.epochs=10"]
)
def test_finetune_learns_a_planted_preference_and_reports_it(start, planted, tmp_path, keys):
    output = finished(start(tmp_path, *keys.split(), "train.lr=3e-3", "train.precision=fp32", file=planted))
    figures = open_model(tmp_path).history[-1]["report"]["figures"]["preferences"]
    assert figures["accuracy"]["before"] == 0.5 and figures["accuracy"]["after"]["value"] > 0.9
    assert figures["margin"]["after"]["value"] > 0 and "Its accuracy is better than chance" in output
    assert not (tmp_path / "replay").exists()


@pytest.mark.parametrize("name", ["kto", "diamante"])
def test_replies_that_are_only_calls_serve_as_random_ones(start, tmp_path, name):
    def calling(order):
        return [{"role": "assistant", "tool_calls": [{"function": {"name": "find", "arguments": {"order": order}}}]}]

    tools = [{"type": "function", "function": {"name": "find", "parameters": {"type": "object", "properties": {}}}}]
    asked = ([{"role": "user", "content": f"Order {at}?"}] for at in range(20))
    rows = [
        {"prompt": own, "chosen": calling(at), "rejected": calling(-1), "tools": tools} for at, own in enumerate(asked)
    ]
    (file := tmp_path / "calls.jsonl").write_text("\n".join(map(json.dumps, rows)))
    finished(start(tmp_path / "run", "--template", "chatml", f"objective.name={name}", "train.steps=2", file=file))
    assert open_model(tmp_path / "run").history[-1]["preferences"]["objective"] == name


def test_a_plain_fine_tune_says_that_there_are_preferences_and_may_follow_dpo(start, planted, alone, tmp_path):
    output = finished(
        start(tmp_path, "train.steps=2", "data.replay=0", file=planted, source=alone("chat", "dpo").folder)
    )
    assert "objective.name=dpo" in output and open_model(tmp_path).spec.objective.name == "generation"


def test_evaluate_against_gives_the_held_out_accuracy(alone, chat_model, command):
    run = alone("chat", "dpo")
    corpus = next(each for each in run.arguments if each.startswith("data.path=")).partition("=")[2]
    code, output, _ = command("evaluate", run.folder, corpus, "--against", chat_model("qwen2")[1], "--json")
    found, logged = json.loads(output)["preferences"], run.metrics()[-1]
    assert not code and found["accuracy"]["after"]["value"] == pytest.approx(logged["valid/accuracy"])
    assert found["margin"]["after"]["value"] == pytest.approx(logged["valid/margin"], abs=1e-5)
    assert found["chosen_perplexity"]["after"]["value"] == pytest.approx(logged["valid/perplexity"], rel=1e-4)


def test_diamante_is_refused_under_lora_before_any_training(start, planted, tmp_path):
    output = finished(start(tmp_path / "out", "objective.name=diamante", "lora.rank=4", file=planted), 1)
    assert "adds a layer of its own" in output and not (tmp_path / "out").exists()


@pytest.mark.parametrize("kind", ["plato", "chat"])
def test_a_diamante_model_keeps_the_candidate_that_it_scores_best(alone, kind):
    bot = Chatbot.load(
        alone(kind, "diamante").folder, device="cpu", dtype="fp32", seed=0, max_tokens=12, repetition_penalty=False
    )
    candidates = bot.candidates(["How are you?"])
    assert len(candidates) == 20 and len({each.coherence for each in candidates}) > 10
    assert bot.reply(["How are you?"]) == max(candidates, key=lambda each: each.coherence).text


@pytest.mark.parametrize(("name", "format_"), [("dpo", "hf"), ("diamante", "hf"), ("diamante", "gguf")])
def test_an_export_has_the_generator(alone, tmp_path, name, format_):
    output = finished(Job(["export", alone("chat", name).folder, "--format", format_, "--out", tmp_path / "out"]))
    assert ("writes one reply, unranked" in output) == (name == "diamante")
    assert f"It was trained on preferences with {name}, from" in (tmp_path / "out/README.md").read_text()
