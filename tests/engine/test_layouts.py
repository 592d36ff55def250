"""The layout does not change the result."""

import re
from functools import partial

import pytest

from jobs import HOLDING, assert_close, assert_follows, assert_identical
from megaplato.model import mixer
from megaplato.model.dropout import Dropout
from megaplato.parallel.flat import FlatViews
from probes import (
    all_of,
    allow_fp16,
    check_copies_agree,
    counted_steps,
    gathered_shares,
    report_collectives,
    report_gathered_share,
)

pytestmark = pytest.mark.parallel


def overrides(layout):
    return [HOLDING if setting == "held" else f"parallel.{setting}" for setting in layout.split()]


@pytest.mark.parametrize(
    ("ranks", "layout", "recompute"),
    [(2, "", False), (3, "", True), (4, "shard=2", False), (4, "pp=2 chunks=2", True), (8, "tp=2 pp=2", False)],
)
def test_streamed_weights_equal_one_process_and_are_freed(new_run, single, ranks, layout, recompute):
    assert all(line["train/grad_norm"] > 0.1 for line in single.metrics()), "clipping must be active"
    run = new_run().train(*overrides(layout), f"train.recompute={recompute}", ranks=ranks, patch=report_gathered_share)
    assert_close(run, single)
    assert len(gathered_shares(run)) == ranks and max(gathered_shares(run)) < 0.75


def keep_the_views(monkeypatch, rank):
    """As autograd would, if it saw them."""
    value = FlatViews.value

    def kept(views, span):
        views.__dict__.setdefault("kept", []).append(value(views, span))
        return views.kept[-1]

    monkeypatch.setattr(FlatViews, "value", kept)


def test_a_saved_view_would_keep_the_gathered_weights(new_run):
    run = new_run().train("train.steps=1", ranks=2, patch=partial(all_of, [keep_the_views, report_gathered_share]))
    assert min(gathered_shares(run)) > 0.9


@pytest.mark.parametrize(
    ("ranks", "layout", "said"),
    [
        (2, "zero=1", "dp2, ZeRO-1,"),
        (2, "shard=1", "ZeRO-3, shard 1,"),
        (4, "tp=4", "tp4"),
        (3, "pp=3", "pp3"),
        (8, "pp=2 shard=2 chunks=2 held", "shard 2, gathered once a step"),
        (8, "tp=2 pp=2 held", "gathered once a step"),
    ],
)
def test_held_weights_equal_one_process(new_run, single, ranks, layout, said):
    run = new_run().train(*overrides(layout), ranks=ranks)
    assert_close(run, single)
    assert said in run.output


def test_under_a_pipeline_the_collectives_do_not_grow_with_the_micro_batches(new_run):
    def last_step(tokens):
        settings = "parallel.pp=2", HOLDING, "train.steps=2", f"train.batch_tokens={tokens}", "train.micro_tokens=100"
        return counted_steps(new_run().train(*settings, ranks=4, patch=report_collectives))[-1]

    few, many = last_step(300), last_step(4000)
    assert many["micro_batches"] >= 10 * few["micro_batches"]
    for step in few, many:  # the states themselves do travel for each micro-batch
        assert (
            step["collectives"].pop("pp send")[0] == step["collectives"].pop("pp receive")[0] == step["micro_batches"]
        )
    assert few["collectives"] == many["collectives"] and "shard reduce_scatter" in few["collectives"]


def test_a_setting_that_only_streaming_refuses(new_run, single):
    setting = "parallel.deepspeed.prescale_gradients=true"
    assert_close(new_run().train(setting), single)
    assert "DeepSpeed refuses parallel.deepspeed: pre-scale" in new_run().refusal(setting, ranks=2)


def test_the_micro_batch_budget_does_not_matter(new_run, single):
    assert_close(new_run().train("train.micro_tokens=4096"), single)


def test_a_step_in_several_rounds(new_run):
    large = "train.batch_tokens=2500", "train.micro_tokens=90", "train.steps=2"
    assert_close(new_run().train(*large, "parallel.pp=2", ranks=2), new_run().train(*large))


@pytest.mark.parametrize(("ranks", "layout"), [(4, "pp=2"), (4, "tp=2 zero=1"), (4, "shard=2")])
def test_ranks_with_no_samples(new_run, ranks, layout):
    tiny = "train.batch_tokens=88", "valid.samples=2"  # a sample or two
    assert_close(new_run().train(*tiny, *overrides(layout), ranks=ranks), new_run().train(*tiny))


@pytest.mark.parametrize(("ranks", "layout"), [(4, "tp=2 pp=2"), (6, "tp=2"), (6, "pp=2 held")])
def test_with_dropout_copies_stay_equal_and_recomputation_changes_nothing(new_run, ranks, layout):
    plain, recomputed = (
        new_run().train(
            "model.dropout=0.1",
            "train.steps=3",
            f"train.recompute={recompute}",
            *overrides(layout),
            ranks=ranks,
            patch=check_copies_agree,
        )
        for recompute in (False, True)
    )
    assert_identical(recomputed, plain)


def report_dropout_seeds(monkeypatch, rank):
    attention, mask = mixer.attention, Dropout.mask.fget
    monkeypatch.setattr(mixer, "attention", lambda *args: print(f"heads {args[5]}.") or attention(*args))
    monkeypatch.setattr(Dropout, "mask", property(lambda self: print(f"stream {self.seed}.") or mask(self)))


def test_tensor_ranks_share_their_masks_except_inside_heads(new_run):
    run = new_run().train("model.dropout=0.1", "train.steps=2", "parallel.tp=2", ranks=2, patch=report_dropout_seeds)
    for place, uses in ("heads", 1), ("stream", 2):
        seeds = re.findall(rf"{place} ([1-9]\d*)\.", run.output)
        assert {seeds.count(seed) for seed in seeds} == {uses}


@pytest.mark.parametrize(
    ("precision", "ranks", "layout"),
    [
        ("bf16", 4, "shard=2"),
        ("bf16", 8, "tp=2 pp=2 held"),
        ("bf16", 4, "pp=2"),
        ("fp16", 4, "shard=2"),
        ("fp16", 4, "pp=2 held"),
        ("fp16", 4, "pp=2"),
    ],
)
def test_low_precision_follows_fp32(new_run, single, precision, ranks, layout):
    patches = [check_copies_agree] + [allow_fp16] * (precision == "fp16")
    doubling = "deepspeed.fp16.loss_scale_window=2 deepspeed.fp16.initial_scale_power=8"
    settings = f"train.precision={precision}", *overrides(f"{layout} {doubling}")
    run = new_run().train(*settings, ranks=ranks, patch=partial(all_of, patches))
    assert_follows(run, single, precision)
    assert (run.metrics()[-1]["train/loss_scale"] > 2**8) == (precision == "fp16")
