"""The layout does not change the result."""

import re
from functools import partial

import pytest

from jobs import assert_close, assert_identical, differences
from megaplato.model.dropout import Dropout
from megaplato.objectives import objective
from probes import all_of, allow_fp16, check_copies_agree, report_gathered_share

pytestmark = pytest.mark.parallel


def overrides(layout):
    return [f"parallel.{setting}" for setting in layout.split()]


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [(2, ""), (2, "tp=2"), (2, "pp=2"), (4, "pp=2"), (3, "pp=3"), (4, "pp=2 chunks=2"), (8, "tp=2 pp=2")],
)
def test_zero_3_equals_one_process(new_run, single, ranks, layout):
    assert all(line["train/grad_norm"] > 0.1 for line in single.metrics()), "clipping must be active"
    run = new_run().train(*overrides(layout), ranks=ranks, patch=report_gathered_share)
    assert_close(run, single)
    shares = [float(share) for share in re.findall(r"gathered (\S+)", run.output)]
    assert len(shares) == ranks and max(shares) < 0.75, "ZeRO-3 must really release parameters"


@pytest.mark.parametrize(("ranks", "layout"), [(1, ""), (2, ""), (4, "tp=4"), (2, "pp=2 chunks=2"), (8, "tp=2 pp=2")])
def test_zero_1_equals_one_process(new_run, single, ranks, layout):
    assert_close(new_run().train(*overrides(f"zero=1 {layout}"), ranks=ranks), single)


def test_the_micro_batch_budget_does_not_matter(new_run, single):
    assert_close(new_run().train("train.micro_tokens=4096"), single)


def test_a_step_in_several_rounds(new_run):
    large = "train.batch_tokens=2500", "train.micro_tokens=90", "train.steps=2"
    assert_close(new_run().train(*large, "parallel.pp=2", ranks=2), new_run().train(*large))


@pytest.mark.parametrize(("ranks", "layout"), [(4, "pp=2"), (4, "tp=2 zero=1")])
def test_ranks_with_no_samples(new_run, ranks, layout):
    tiny = "train.batch_tokens=88", "valid.samples=2"  # a sample or two
    assert_close(new_run().train(*tiny, *overrides(layout), ranks=ranks), new_run().train(*tiny))


@pytest.mark.parametrize(("ranks", "layout"), [(4, "tp=2 pp=2"), (6, "tp=2 zero=1"), (6, "pp=2 zero=1")])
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
    attention, add = objective.attention, Dropout.add
    monkeypatch.setattr(objective, "attention", lambda *args: print(f"heads {args[5]}.") or attention(*args))
    monkeypatch.setattr(Dropout, "add", lambda self, *args: print(f"stream {self.seed}.") or add(self, *args))


def test_tensor_ranks_share_their_masks_except_inside_heads(new_run):
    run = new_run().train("model.dropout=0.1", "train.steps=2", "parallel.tp=2", ranks=2, patch=report_dropout_seeds)
    for place, uses in ("heads", 1), ("stream", 2):
        seeds = re.findall(rf"{place} ([1-9]\d*)\.", run.output)
        assert {seeds.count(seed) for seed in seeds} == {uses}


@pytest.mark.parametrize("zero", [3, 1])
@pytest.mark.parametrize(("precision", "tolerance"), [("bf16", 3e-2), ("fp16", 3e-3)])
def test_low_precision_follows_fp32(new_run, single, zero, precision, tolerance):
    patches = [check_copies_agree] + [allow_fp16] * (precision == "fp16")
    doubling = "deepspeed.fp16.loss_scale_window=2 deepspeed.fp16.initial_scale_power=8"
    layout = overrides(f"pp=2 zero={zero} {doubling}")
    run = new_run().train(f"train.precision={precision}", *layout, ranks=4, patch=partial(all_of, patches))
    found = differences(run, single)
    print(found)
    assert 0 < found["train/loss"] < tolerance / 30 and found["train/grad_norm"] < tolerance, found
    assert (run.metrics()[-1]["train/loss_scale"] > 2**8) == (precision == "fp16")
