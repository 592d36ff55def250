"""Takes each workaround of engine/internals.py away in turn. If a test fails, DeepSpeed may no longer need it."""

import os
import shutil
from functools import partial

import pytest
from deepspeed.utils import set_z3_leaf_module

from jobs import differences, rehearsal
from megaplato.engine import internals
from probes import all_of, allow_fp16, gathered_shares, report_gathered_share
from wrapped_models import save_wrapped, wrapped_run


def replace(name, replacement, monkeypatch, rank):
    monkeypatch.setattr(internals, name, replacement)


def nothing(*_):
    pass


def without(name, *others, replacement=nothing):
    return partial(all_of, [partial(replace, name, replacement), *others])


def forbid_compiling(monkeypatch, rank):
    monkeypatch.setattr("deepspeed.ops.op_builder.builder.OpBuilder.load", lambda *_, **__: exit("compiling"))


def test_deepspeed_would_compile(new_run):
    job = new_run().start(patch=without("skip_compiled_extensions", forbid_compiling))
    assert job.wait() == [1] and "compiling" in job.output


def forbid_probing(monkeypatch, rank):
    monkeypatch.setattr("deepspeed.ops.op_builder.builder.OpBuilder.has_function", lambda *_, **__: exit("probing"))


def test_deepspeed_would_probe_the_compiler(new_run):
    job = new_run().start(patch=without("skip_compiled_extensions", forbid_probing))
    assert job.wait() == [1] and "probing" in job.output
    new_run().train("train.steps=1", patch=partial(all_of, [forbid_compiling, forbid_probing]))


def report_counting(monkeypatch, rank):
    monkeypatch.setattr("deepspeed.utils.numa.get_numa_cores", lambda: os.write(1, b"counting\n") and [])


def test_deepspeed_would_count_the_cpus_for_every_bucket(new_run):
    patches = report_counting, without("count_cpus_once", report_counting)
    runs = (new_run().train("train.steps=1", ranks=2, patch=patch) for patch in patches)
    mended, plain = (run.output.count("counting") / 2 for run in runs)  # for each rank
    assert mended <= 1 and plain > 10


@pytest.mark.parallel
def test_stages_would_deadlock(new_run):
    job = new_run().start("parallel.pp=2", "parallel.timeout=8", ranks=4, patch=without("allow_stages_to_differ"))
    assert 0 not in job.wait() and "lost touch" in job.output


def with_deepspeeds_own_step(engine, _norm):
    """A pipeline holds its weights, so DeepSpeed's hooks have not told its step where the gradients are."""
    zero, step = engine.optimizer, engine.step
    shards = internals.gradient_shards(engine)

    def point_and_step():
        zero.averaged_gradients = {at: [shards[each] for each in group] for at, group in enumerate(zero.fp16_groups)}
        step()

    zero._fill_missing_grad_partitions = nothing
    engine.step = point_and_step


def test_a_pipelines_norm_would_be_silently_wrong(new_run, single):
    run = new_run().train(
        "parallel.pp=2", ranks=2, patch=without("step_in_place", replacement=with_deepspeeds_own_step)
    )
    assert differences(run, single)["train/grad_norm"] > 1e-3


def test_streamed_gradients_would_be_taken_for_missing(new_run):
    run = new_run().train("train.steps=1", ranks=2, patch=without("report_written_gradients"))
    assert run.metrics()[0]["train/grad_norm"] == 0


def test_held_weights_would_be_released(new_run):
    job = new_run().start("parallel.zero=1", ranks=2, patch=without("remove_hooks"))
    assert job.wait() == [1, 1] and "Traceback" in job.output


def test_a_stage_would_stay_gathered(new_run):
    patch = without("release_after_every_backward", report_gathered_share)
    assert max(gathered_shares(new_run().train("parallel.pp=2", "train.steps=1", ranks=4, patch=patch))) > 0.9


def test_gradients_would_be_copied_and_the_host_would_wait():
    """These two show only on a GPU, or in a rehearsal of one."""
    patch = partial(all_of, [without("scatter_without_copies"), without("wait_on_the_device_only")])
    found = rehearsal(
        "+experiment=plato_xl", "model.layers=4", "train.batch_tokens=65536", "parallel.shard=8", patch=patch
    )
    assert found["copied_bytes_a_parameter"] > 5 and found["syncs"]["in_micro_batches"] > 0


def test_there_would_be_no_moments_to_load_into(new_run):
    job = new_run().start(patch=without("create_adam_state"))
    assert job.wait() == [1] and "adam.state" in job.output


def test_a_resumed_step_would_use_stale_weights(new_run, single):
    run = new_run()
    shutil.copytree(single.folder, run.folder)
    shutil.rmtree(run.checkpoints.path(6))
    run.start("train.precision=bf16", patch=without("refresh_working_weights")).wait()
    assert run.metrics()[3]["train/loss"] != pytest.approx(single.metrics()[3]["train/loss"], rel=2e-3)


def reported_norm(engine, _):
    return float(engine.get_global_grad_norm())


def test_the_norm_would_halve_when_the_scale_doubles(new_run, single):
    doubling = "parallel.deepspeed.fp16.loss_scale_window=2", "parallel.deepspeed.fp16.initial_scale_power=8"
    run = new_run().train(*doubling, patch=without("gradient_norm", allow_fp16, replacement=reported_norm))
    assert differences(run, single)["train/grad_norm"] == pytest.approx(0.5, abs=0.01)


def with_one_hook_a_layer(block):
    set_z3_leaf_module(block, True)


@pytest.mark.parallel
def test_a_wrapped_layers_own_hook_would_stay_in_a_held_run(tmp_path):
    run = wrapped_run(save_wrapped("mistral", tmp_path / "hf"), tmp_path)
    job = run.start("lora.rank=4", patch=without("gather_as_one", replacement=with_one_hook_a_layer))
    assert job.wait() == [1] and "reduce_leaf_module_grads" in job.output
