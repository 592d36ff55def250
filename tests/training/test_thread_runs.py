"""Whole runs with data.style=thread."""

import json
import math
import random

import pytest

from fixtures import compose_config
from jobs import HOLDING, Run, assert_close, assert_identical, planned
from megaplato.data.corpus import Corpus
from megaplato.data.layouts import style_of
from megaplato.engine.signals import STOPPED
from megaplato.errors import UserError
from megaplato.ingest.preparing.prepare import prepare
from megaplato.model.spec import ModelSpec
from megaplato.storage.model_folder import read_spec
from megaplato.text.message import Message
from megaplato.training.compose import compose_runs
from probes import stop_after_step_4

THREADS = "data.style=thread"


@pytest.fixture(scope="module")
def trees(corpus, tmp_path_factory):
    """Real texts in random trees of three speakers, one of whom has a persona."""
    folder, draw = tmp_path_factory.mktemp("trees"), random.Random(0)
    messages = []
    for node in range(480):
        thread, number = divmod(node, 12)
        parent = str(max(0, number - draw.choice([1, 1, 2, 4]))) if number else None
        speaker, text = draw.choice("abc"), corpus.tokenizer.decode(corpus.token_ids(node)[:14])
        messages.append(Message(str(thread), str(number), parent, speaker, text, ("I ski.",) * (speaker == "a")))
    for name, part in ("train", messages[:420]), ("valid", messages[420:]):
        (folder / f"{name}.jsonl").write_text("\n".join(message.to_json() for message in part))
    prepare({"train": messages[:420], "valid": messages[420:]}, folder / "corpus", corpus.tokenizer)
    return folder


@pytest.fixture(scope="module")
def thread_run(trees, new_run):
    def start():
        run = Run(trees / "corpus", new_run().folder)
        run.arguments += [THREADS, "data.max_knowledge=16", "valid.samples=null"]
        return run

    return start


@pytest.fixture(scope="module")
def alone(thread_run):
    return thread_run().train("valid.replies=2")


@pytest.mark.parallel
@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (8, ["parallel.tp=2", "parallel.pp=2"]),
        (4, ["parallel.pp=2", "parallel.chunks=2", HOLDING, "train.recompute=true"]),
    ],
)
def test_ranks_follow_one_process(thread_run, alone, ranks, layout):
    assert_close(thread_run().train(*layout, ranks=ranks), alone)


@pytest.mark.parallel
def test_ranks_with_no_excerpts(thread_run):
    tiny = "train.batch_tokens=104", "train.steps=3", "valid.samples=1"
    assert_close(thread_run().train(*tiny, "parallel.pp=2", ranks=4), thread_run().train(*tiny))


@pytest.mark.parallel
def test_a_mixture_resumes_bit_for_bit(thread_run, trees, corpus_path):
    settings = f"data.path={{{trees / 'corpus'}:1,{corpus_path}:1}}", "model.dropout=0.1", "valid.samples=8"
    run = thread_run()
    job = run.start(*settings, ranks=2, patch=stop_after_step_4)
    assert job.wait() == [STOPPED] * 2, job.output
    assert_identical(run.train(*settings, ranks=2), thread_run().train(*settings, ranks=2))


def test_validation_is_what_score_finds_a_reply_at_a_time(alone, trees, command):
    _, out, _ = command("score", alone.folder, trees / "valid.jsonl")
    found = [value for line in out.splitlines() for value in json.loads(line)["token_logprobs"]]
    assert alone.metrics()[-1]["valid/loss"] == pytest.approx(-math.fsum(found) / len(found), abs=1e-5)
    assert alone.output.count("' -> ") + alone.output.count('" -> ') == 4


def test_an_epoch_learns_every_reply_token_once_and_the_plan_knows_its_rows(thread_run, trees):
    run = thread_run().train("train.steps=null")
    lines, corpus = run.timings(), Corpus(trees / "corpus")
    rows = [
        line["train/tokens"] - before
        for line, before in zip(lines, [0, *(each["train/tokens"] for each in lines)], strict=False)
    ]
    learnt = [
        fed * line["perf/reply_tokens_per_s"] / line["perf/tokens_per_s"] for fed, line in zip(rows, lines, strict=True)
    ]
    assert round(sum(learnt)) == (corpus.nodes["length"][corpus.replies["train"]] + 1).sum()
    plan = planned(*run.arguments, "model.hidden=128", "--gpus=2")
    assert plan["epoch"]["tokens"] == sum(rows) and plan["rehearsal"]["syncs"]["in_micro_batches"] == 0


def test_a_curriculum_by_a_thread_models_loss(thread_run, alone):
    settings = "curriculum.by=loss", f"curriculum.model={alone.folder}", "train.steps=1", "train.lr=0"
    easy = thread_run().train(*settings, f"init.path={alone.folder}")
    plain = thread_run().train(*settings[2:], f"init.path={alone.folder}")
    assert easy.metrics()[0]["train/loss"] < plain.metrics()[0]["train/loss"]


@pytest.mark.parametrize("objective", ["latent", "plato", "coherence"])
def test_other_objectives_refuse_threads_and_start_from_their_weights(alone, trees, new_run, objective):
    with pytest.raises(UserError, match=f"objective.name={objective} cannot train on whole threads"):
        compose_config([THREADS, f"objective.name={objective}"])
    start = f"init.path={alone.folder}", "init.inherit=[architecture,data]", f"objective.name={objective}"
    run = Run(trees / "corpus", new_run().folder).train(*start, "train.steps=1", "train.micro_tokens=300")
    assert "Loaded from" in run.output and read_spec(run.folder / "model").sample_layout.style == "plato2"


def test_the_first_of_plato_2s_phases_can_take_threads():
    with pytest.raises(UserError, match=r"write stage1\.data\.style=thread"):
        compose_runs(["+experiment=plato2", THREADS])
    phases = compose_runs(["+experiment=plato2", f"stage1.{THREADS}"]).phases
    assert [config.data.style for config in phases.values()] == ["thread", "plato2", "plato2"]


@pytest.mark.parametrize(("experiment", "phase"), [("plato2", "stage1"), ("plato_xl", "xl")])
def test_threads_first_ends_in_the_published_model(experiment, phase):
    plain = compose_runs([f"+experiment={experiment}", "run.dir=run"])
    phases = compose_runs([f"+experiment={experiment}_threads", "run.dir=run"]).phases
    assert style_of(phases.pop("threads").data).trains_on_trees
    for name, expected in (plain.phases or {phase: plain.whole}).items():
        specs = [ModelSpec.of(each.model, each.data, 0, each.objective) for each in (phases[name], expected)]
        assert specs[0] == specs[1] and phases[name].train == expected.train
        assert phases[name].init.path == f"run/{'threads' if name == phase else phase}/model"


@pytest.mark.parallel
def test_threads_first_runs(trees, new_run):
    run = Run(trees / "corpus", new_run().folder)
    run.train("+experiment=plato_xl_threads", "data.max_knowledge=16", "train.steps=2", "xl.train.lr=0")
    layout = read_spec(run.folder / "model").sample_layout
    assert (layout.style, layout.position_style) == ("plato2", "relative")
    first, second = (Run(trees / "corpus", run.folder / name).tensors() for name in ("threads", "xl"))
    assert all(first[key].equal(second[key]) for key in first)


def test_threads_get_roles_and_a_long_context_unless_told_otherwise(alone):
    def chosen(*keys):
        config = compose_config(keys)
        return config.data.style, config.model.roles, config.data.max_context

    assert chosen(THREADS) == ("thread", 16, 896)
    assert chosen(THREADS, "model.positions=512") == ("thread", 16, 384)
    assert chosen(THREADS, "model.roles=0", "data.max_context=128") == ("thread", 0, 128)
    assert chosen("+experiment=finetune", f"init.path={alone.folder}") == ("thread", 4, 64)
