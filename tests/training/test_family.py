"""Whole runs of the latent models and the evaluator."""

import json
import math
import shutil

import pytest
import torch

from fixtures import REFERENCE
from jobs import HOLDING, Run, assert_close, assert_follows, assert_identical
from megaplato.engine.signals import STOPPED
from megaplato.errors import UserError
from megaplato.storage.model_folder import read_model
from megaplato.training.compose import compose_runs
from megaplato.training.trainer import Trainer
from probes import after, check_copies_agree, gathered_shares, report_gathered_share, stop_after_step_4

pytestmark = pytest.mark.parallel

OBJECTIVES = {
    "latent": ["objective.name=latent", "objective.latents=5"],
    "plato": ["+experiment=plato", "objective.latents=5", "model.roles=0", "train.clip=0.1"],
    "coherence": ["objective.name=coherence"],
}
GRID = "parallel.tp=2", "parallel.pp=2", HOLDING


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_3d_and_shards_equal_one_process_and_resume_exactly(new_run, objective):
    settings = [*OBJECTIVES[objective], "train.steps=5", "train.batch_tokens=400"]
    expected, whole = new_run().train(*settings), new_run().train(*settings, *GRID, ranks=8, patch=check_copies_agree)
    assert all(line["train/grad_norm"] > 0.1 for line in expected.metrics()), "clipping must be active"
    assert_close(whole, expected)
    assert_close(new_run().train(*settings, "parallel.shard=2", ranks=4), expected)
    for ranks, layout in (4, ["parallel.shard=2"]), (8, GRID):
        assert_follows(new_run().train(*settings, *layout, "train.precision=bf16", ranks=ranks), expected, "bf16")

    resumed = new_run()
    shutil.copytree(whole.folder, resumed.folder)
    shutil.rmtree(resumed.checkpoints.path(5))
    assert "Resuming after step 3" in resumed.train(*settings, *GRID, ranks=8).output
    assert_identical(resumed, whole)


@pytest.mark.parametrize(
    ("objective", "ranks", "layout"),
    [
        ("latent", 4, "parallel.pp=2 parallel.chunks=2 parallel.zero=1"),
        ("plato", 3, "parallel.pp=3 train.recompute=true"),
        ("latent", 4, "parallel.pp=2 train.batch_tokens=88 valid.samples=2"),
        ("plato", 4, "parallel.pp=2 train.batch_tokens=88 valid.samples=2"),
        ("coherence", 4, "parallel.tp=2 train.batch_tokens=88 valid.samples=2"),
    ],
    ids=["interleaved", "three stages", "latent, idle ranks", "plato, idle ranks", "coherence, idle ranks"],
)
def test_other_layouts(new_run, objective, ranks, layout):
    settings = [*OBJECTIVES[objective], "train.steps=3", "train.batch_tokens=400", *layout.split()]
    expected = new_run().train(*(each for each in settings if not each.startswith("parallel.")))
    assert_close(new_run().train(*settings, ranks=ranks), expected)


def test_two_passes_still_release_parameters(new_run):
    run = new_run().train(*OBJECTIVES["latent"], "train.steps=2", ranks=2, patch=report_gathered_share)
    assert max(gathered_shares(run)) < 0.75 and "starting from random weights" in run.output


def test_stage_2_starts_from_stage_1(new_run, single):
    run = new_run()
    run.arguments = [each for each in run.arguments if not each.startswith(("model.", "data.max"))]
    run.train("+experiment=plato2_stage2_generation", f"init.path={single.folder}", "train.lr=0", "train.steps=1")
    assert "Fresh: bow, latents, posterior." in run.output and "starting from random weights" not in run.output
    assert "collapsed" in run.output and math.isclose(
        run.metrics()[0]["valid/posterior_entropy"], math.log(20), rel_tol=0.02
    )
    started = run.tensors()
    torch.testing.assert_close({key: started[key] for key in single.tensors()}, single.tensors(), rtol=0, atol=0)

    tuned = new_run()
    tuned.arguments = [*run.arguments, f"run.dir={tuned.folder}"]
    tuned.train("+experiment=finetune", f"init.path={run.folder}", "train.steps=1", "model.roles=6")
    assert (
        "Fresh: nothing" in tuned.output
        and "from 4 rows to 6" in tuned.output
        and "train/bow_loss" in tuned.metrics()[0]
    )


def stop_in_the_second_phase(monkeypatch, rank):
    def stop(trainer, _):
        if trainer.config.objective.name == "latent" and trainer.progress.step == 2:
            trainer.stop = True

    after(monkeypatch, Trainer, "_train", stop)


def test_plato2_runs_its_stages_and_resumes_in_any(new_run, corpus_path, command):
    settings = "+experiment=plato2", "model.dropout=0.1", "train.steps=3", "evaluation.train.steps=2"
    expected, run = new_run().train(*settings, ranks=2), new_run()
    assert run.start(*settings, ranks=2, patch=stop_in_the_second_phase).wait() == [STOPPED] * 2
    assert "already reached its end" in run.train(*settings, ranks=2).output and "Resuming after step 2" in run.output
    for stage, steps in ("stage1", 3), ("generation", 3), ("evaluation", 2):
        ours, theirs = (Run(corpus_path, each.folder / stage) for each in (run, expected))
        assert_identical(ours, theirs)
        assert len(ours.metrics()) == steps
    assert expected.train(*settings, "stage1.train.steps=4").output.count("starts over") == 2
    assert read_model(run.folder / "model/evaluator").spec.objective.name == "coherence"
    first = json.loads(command("score", run.folder, REFERENCE / "stage1/input.tsv")[1].splitlines()[0])
    assert first.keys() >= {"token_logprobs", "posterior", "coherence"}


def test_later_phases_start_over_when_the_first_is_trained_further(new_run, corpus_path):
    settings = "stages={stage1:plato2_stage1,evaluation:plato2_stage2_evaluation}", "model=tiny", "train.steps=1"
    run, expected = new_run().train(*settings), new_run().train(*settings, "stage1.train.steps=2")
    assert "starts over" not in run.train(*settings).output
    stale = Run(corpus_path, run.folder / "evaluation").tensors()
    assert "starts over" in run.train(*settings, "stage1.train.steps=2").output
    assert_identical(*(Run(corpus_path, each.folder / "evaluation") for each in (run, expected)))
    torch.testing.assert_close(Run(corpus_path, run.folder / "earlier-evaluation-1").tensors(), stale, rtol=0, atol=0)
    ours, theirs = (read_model(each.folder / "model").evaluator.read("tokens.weight") for each in (run, expected))
    assert ours.equal(theirs)


def test_each_phase_may_have_its_own_layout(new_run, corpus_path):
    """Held under a pipeline, then streamed, then held again. DeepSpeed keeps some state from one engine to the next."""
    settings = "+experiment=plato2", "train.steps=2"
    run = new_run().train(*settings, "stage1.parallel.pp=2", "evaluation.parallel.shard=1", ranks=2)
    expected = new_run().train(*settings)
    for stage in "generation", "evaluation":
        assert_close(*(Run(corpus_path, each.folder / stage) for each in (run, expected)))


def test_a_mistake_in_the_last_stage_is_refused_before_the_first(new_run):
    run = new_run()
    assert "train.lrr" in run.refusal("+experiment=plato2", "evaluation.train.lrr=1") and not run.folder.exists()


def test_later_stages_are_checked_with_what_they_inherit():
    stages = compose_runs(
        ["+experiment=plato2", "stage1.model=small", "parallel.tp=3", "train.steps=2", "stage1.train.epochs=3"]
    ).phases
    assert [(each.model.hidden, each.train.steps) for each in stages.values()] == [(384, None), (384, 2), (384, 2)]
    with pytest.raises(UserError, match="micro_tokens must be at least"):
        compose_runs(["+experiment=plato2", "stage1.data.max_context=2000"])
    with pytest.raises(UserError, match="needs its size"):
        compose_runs(["+experiment=plato2", "generation.model=small"])


def test_a_curriculum_by_loss_starts_easier_and_resumes_exactly(new_run, single):
    # At a rate of 0 the model stays the one that judged the samples.
    frozen = f"init.path={single.folder}", "train.lr=0"
    settings = "curriculum.by=loss", f"curriculum.model={single.folder}", *frozen
    expected, run = new_run().train(*settings, ranks=2), new_run()
    easy, usual = ([line["train/loss"] for line in each.metrics()] for each in (expected, new_run().train(*frozen)))
    print(easy, usual)
    assert max(easy[:3]) < min(usual) and all(ours < theirs for ours, theirs in zip(easy, usual, strict=True))
    assert run.start(*settings, ranks=2, patch=stop_after_step_4).wait() == [STOPPED] * 2
    assert "Scoring" not in run.train(*settings, ranks=2).output
    assert_identical(run, expected)
