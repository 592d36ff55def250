"""Loss spikes: skipping a step, going back, and giving up."""

import json
import math
import random
import re
import shutil
import signal
import time
from functools import partial

import numpy as np
import pytest
import torch

from jobs import assert_close, assert_identical, wait_until
from megaplato.engine.signals import STOPPED
from megaplato.storage.checkpoint import SpikeState, read_state
from megaplato.storage.health import RunHealth
from megaplato.storage.series import CheckpointSeries
from megaplato.storage.tensors import KINDS
from megaplato.training.compose import compose_runs
from megaplato.training.spikes import LEAD, SpikeGuard
from probes import all_of, allow_fp16, corrupt_update, poison_gradient, poison_samples, signal_last_rank

# Step 36 has the positions 490 to 505, and a step has about 14.
GUARDED = "spikes.skip=true", "spikes.patience=4", "train.steps=46", "train.lr=1e-2", "model.layers=2"
GUARDED += "checkpoint.every=10", "checkpoint.keep=1", "valid.every=23"
TWO_POISONED_STEPS = partial(poison_samples, range(490, 519))
CORRUPTED = partial(corrupt_update, 500)


def spikes_among(losses, norms):
    """Returns the steps that a guard would skip, if those did not change the steps after them."""
    guard, found = SpikeGuard(SpikeState()), []
    for step, (loss, norm) in enumerate(zip(losses, norms, strict=True)):
        limits = guard.limits(share=1)
        if not limits.describe_excess(loss, norm):
            guard.note_kept(step, step, loss, norm)
            continue
        found.append(step)
        guard.note_norm(norm) if loss < limits.loss else guard.note_strike()
    return found


@pytest.mark.parametrize("noise", [0, 0.003, 0.05])
def test_only_what_stands_out_of_a_falling_noisy_curve_is_a_spike(noise):
    draw = np.random.default_rng(0)
    losses = (3 + 6 * np.exp(-np.arange(1500) / 40)) * np.exp(noise * draw.normal(size=1500))
    norms = np.exp(4 * noise * draw.standard_t(4, size=1500))
    assert spikes_among(losses, norms) == []
    losses[[60, 700]] *= 1.8
    losses[900], norms[1100] = math.nan, 100
    assert spikes_among(losses, norms) == [60, 700, 900, 1100]


def test_a_step_with_few_samples_may_be_noisier():
    guard = SpikeGuard(SpikeState(losses=[3] * 20, norms=[1] * 20))
    assert [bool(guard.limits(share).describe_excess(4, 1)) for share in (2, 1, 0.01, 1e-9)] == [
        True,
        True,
        False,
        False,
    ]


def test_a_lasting_rise_of_the_norm_alone_becomes_the_usual():
    assert spikes_among([3] * 200, [1] * 100 + [30] * 100) == [*range(100, 108)]


@pytest.mark.parametrize("experiment", ["plato", "plato_xl", "plato2", "plato2_1_6b", "plato_xl_threads", "quickstart"])
def test_pre_training_skips_spikes(experiment):
    runs = compose_runs([f"+experiment={experiment}"])
    assert all(config.spikes.skip for config in runs.phases.values() or [runs.whole])


@pytest.fixture(scope="module")
def healthy(new_run):
    return new_run().train(*GUARDED)


@pytest.fixture(scope="module")
def rolled_back(new_run):
    return new_run().train(*GUARDED, patch=CORRUPTED)


def test_a_healthy_run_is_as_it_was_and_keeps_a_checkpoint_to_go_back_to(new_run, healthy):
    unguarded = new_run().train(*GUARDED, "spikes.skip=false")
    assert_identical(healthy, unguarded)
    assert not healthy.incidents() and healthy.metrics()[-1]["train/skipped_steps"] == 0
    assert (unguarded.checkpoints.steps(), healthy.checkpoints.steps()) == ([46], [23, 30, 40, 46])  # 23 was best at 30
    assert 0 < healthy.timings()[-1]["perf/goodput"] < 1


@pytest.mark.parametrize("patches", [[], pytest.param([allow_fp16], marks=pytest.mark.parallel)], ids=["fp32", "fp16"])
def test_poisoned_steps_change_nothing_and_their_samples_can_be_read(new_run, corpus, patches):
    run, before = new_run(), partial(signal_last_rank, signal.SIGTERM, 35)
    settings = *GUARDED, "checkpoint.keep=9", "log.every=100"
    assert run.start(*settings, patch=partial(all_of, [*patches, before])).wait() == [STOPPED]
    after = partial(signal_last_rank, signal.SIGTERM, 37)
    job = run.start(*settings, patch=partial(all_of, [*patches, TWO_POISONED_STEPS, after]))
    assert job.wait() == [STOPPED] and "Step 36 is skipped: its loss is" in job.output and "OVERFLOW" not in job.output
    torch.testing.assert_close(run.tensors(KINDS, step=37), run.tensors(KINDS, step=35), rtol=0, atol=0)
    assert read_state(run.checkpoints.path(37)).engine == read_state(run.checkpoints.path(35)).engine
    assert [(line["step"], line["train/skipped_steps"]) for line in run.metrics()[-2:]] == [(36, 1), (37, 2)]
    lines = [*map(json.loads, (run.folder / "skipped/step-00000036-at-490.jsonl").read_text().splitlines())]
    assert len(lines) > 8 and {line["position"] for line in lines} <= {*range(490, 506)}
    assert all(line["reply"] == corpus.tokenizer.decode(corpus.token_ids(line["node"])) for line in lines)


def test_a_corrupted_update_is_undone(rolled_back, healthy):
    assert "goes back to the checkpoint of step 23" in rolled_back.output
    assert [each.kind for each in rolled_back.incidents()] == ["skipped"] * 4 + ["rollback"]
    ours, theirs, last_healthy = rolled_back.metrics(), healthy.metrics(), 36 - LEAD
    assert ours[:last_healthy] == theirs[:last_healthy] and [line["step"] for line in ours] == [*range(1, 47)]
    assert ours[last_healthy]["train/rollbacks"] == 1 and ours[last_healthy]["train/epoch"] > theirs[39]["train/epoch"]
    assert ours[-1]["valid/loss"] < 1.02 * theirs[-1]["valid/loss"]


@pytest.mark.parallel
@pytest.mark.parametrize(
    ("stop", "settings"), [(26, ""), (28, "checkpoint.every=1"), (38, ""), (12, "checkpoint.every=99 valid.every=23")]
)
def test_going_back_does_not_depend_on_resumes_or_on_the_checkpoints(new_run, rolled_back, stop, settings):
    run, stopping = new_run(), partial(signal_last_rank, signal.SIGTERM, stop)
    assert run.start(*GUARDED, *settings.split(), patch=partial(all_of, [CORRUPTED, stopping])).wait() == [STOPPED]
    assert_identical(run.train(*GUARDED, *settings.split(), patch=CORRUPTED), rolled_back)


@pytest.mark.parallel
def test_a_run_with_no_checkpoint_yet_goes_back_to_its_start(new_run):
    settings = *GUARDED, "valid.every=99"
    run = new_run().train(*settings, "checkpoint.every=99", patch=CORRUPTED)
    assert "goes back to its start" in run.output
    assert_identical(run, new_run().train(*settings, patch=CORRUPTED))


@pytest.mark.parallel
@pytest.mark.parametrize(("ranks", "layout"), [(8, "parallel.tp=2 parallel.pp=2"), (2, "parallel.zero=3")])
def test_skipping_and_going_back_are_the_same_on_any_layout(new_run, ranks, layout):
    faults = partial(all_of, [partial(poison_samples, range(278, 289)), CORRUPTED])
    expected = new_run().train(*GUARDED, patch=faults)
    run = new_run().train(*GUARDED, *layout.split(), ranks=ranks, patch=faults)
    ours, theirs = (
        [(each.kind, each.step) for each in one.incidents() if each.kind != "slow"] for one in (run, expected)
    )
    assert ours == theirs and ("skipped", 21) in ours and ("rollback", 40) in ours
    assert_close(run, expected, 1e-3)


@pytest.mark.parallel
@pytest.mark.parametrize("length", ["train.steps=37", "train.steps=null train.epochs=0.2"])
def test_a_run_does_not_end_on_ruined_weights(new_run, length):
    run = new_run().train(*GUARDED, *length.split(), patch=CORRUPTED)
    assert "goes back" in run.output and run.metrics()[-1]["valid/loss"] < 5.5 and (run.folder / "model").exists()


@pytest.mark.parallel
def test_it_stops_after_its_tries_and_can_be_run_again(new_run, healthy):
    run, settings = new_run(), (*GUARDED, "spikes.tries=2")
    output = run.refusal(*settings, patch=partial(poison_gradient, range(27, 99)))
    assert "try 2 of 2" in output and "after 2 rollback(s)" in output and not (run.folder / "model").exists()
    first, second = (int(each) for each in re.findall(r"positions 219 to (\d+)", output))
    assert first < second and not RunHealth.read(run.folder / "health.json").rollbacks
    assert run.checkpoints.steps() == [10] and run.incidents()[-1].kind == "diverged"
    assert_identical(run.train(*settings), healthy)


@pytest.mark.parallel
@pytest.mark.parametrize("change", ["train.lr=1e-3", "model.dropout=0.01"])
def test_a_run_that_is_stopped_in_a_spike_and_changed_still_goes_back(new_run, change):
    run, stopping = new_run(), partial(signal_last_rank, signal.SIGTERM, 38)
    assert run.start(*GUARDED, patch=partial(all_of, [CORRUPTED, stopping])).wait() == [STOPPED]
    assert "goes back" in run.train(*GUARDED, change).output and run.metrics()[-1]["valid/loss"] < 5.5


@pytest.mark.parametrize("every", [1, 4, 25])
def test_pruning_always_leaves_a_checkpoint_to_go_back_to(tmp_path, every):
    series = CheckpointSeries(tmp_path)
    for step in range(every, 100, every):
        series.path(step).mkdir()
        series.prune(keep=1, best=None, healthy=step - LEAD)
        assert len(series.steps()) <= 3 and (series.steps()[0] <= step - LEAD or step - LEAD < every)


@pytest.mark.parallel
def test_an_old_run_does_not_start_over_for_want_of_a_healthy_checkpoint(new_run):
    run = new_run().train(*GUARDED, "train.steps=35")
    for step in run.checkpoints.steps()[:-1]:
        shutil.rmtree(run.checkpoints.path(step))
    assert "has no sound checkpoint up to step 26" in run.refusal(*GUARDED, patch=CORRUPTED)
    assert run.checkpoints.steps() == [35]


@pytest.mark.parallel
def test_a_run_that_begins_to_skip_spikes_goes_back_no_further_than_that(new_run):
    run = new_run().train(*GUARDED, "spikes.skip=false", "train.steps=19")
    assert (
        "checkpoint of step 19" in run.train(*GUARDED, "checkpoint.every=30", "valid.every=99", patch=CORRUPTED).output
    )


def spiking(steps):
    """A poisoned step and a corrupted update in every 50 steps, from step 36 on."""
    starts = range(500, 14 * steps, 700)
    poisoned = {position for start in starts for position in range(start + 400, start + 420)}
    return partial(all_of, [partial(poison_samples, poisoned), *(partial(corrupt_update, each) for each in starts)])


@pytest.mark.parallel
@pytest.mark.timeout(7200)
def test_sigkill_at_random_moments(new_run, request):
    """Each run is killed up to 20 times. A quarter of the kills come at about the time of a rollback."""
    kills, draw, moments = request.config.getoption("--kills"), random.Random(0), []
    settings = *GUARDED, "spikes.tries=9", "model.dropout=0.1", "parallel.pp=2", "checkpoint.every=4", "train.steps=120"
    patch = spiking(120)
    expected = new_run().train(*settings, ranks=2, patch=patch)
    assert expected.metrics()[-1]["train/rollbacks"] > 1 and expected.metrics()[-1]["train/skipped_steps"] > 0
    while len(moments) < kills:
        run = new_run()
        for kill in range(min(20, kills - len(moments))):
            saved, incidents = max(run.checkpoints.steps(), default=0), len(run.incidents())
            job = run.start(*settings, ranks=2, patch=patch)
            if kill % 4 == 0:
                wait_until(lambda: len(run.incidents()) > incidents + 3 or not job.is_running())  # noqa: B023
            elif kill % 4 < 3:
                wait_until(lambda: max(run.checkpoints.steps(), default=0) > saved or not job.is_running())  # noqa: B023
            time.sleep(draw.uniform(0, 0.8 if kill % 4 == 3 else 0.15))
            if not job.is_running():
                break
            job.kill()
            moments.append("in a save" if (run.folder / "checkpoints/.partial").exists() else "elsewhere")
            assert "damaged" not in job.output and "error" not in job.output, job.output
        assert_identical(run.train(*settings, ranks=2, patch=patch), expected)
    print(f"{moments.count('in a save')} of {len(moments)} kills left a save unfinished")
