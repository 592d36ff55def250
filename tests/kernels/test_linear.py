"""The oneDNN path against torch's own. It is for the CPU and float32 alone, so these tests are, even beside a GPU."""

from functools import cache, partial

import pytest
import torch
from kernel_devices import CPU
from torch.nn import functional as F

from jobs import assert_close
from megaplato_kernels import linear

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")


def random(*shape):
    return torch.randn(shape, dtype=torch.float32, device=CPU)


@pytest.mark.parametrize("has_bias", [True, False])
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 7, 5), (300, 16, 101), (33, 64, 1), (5, 1, 9)])
@pytest.mark.parametrize("by_onednn", [True, False])
def test_either_library_equals_torch(rows, inputs, outputs, has_bias, by_onednn, monkeypatch):
    monkeypatch.setattr(linear, "uses_onednn", lambda *_: by_onednn)
    torch.manual_seed(0)
    # Slices, so that neither x nor the gradient is contiguous.
    x = random(rows, inputs + 1)[:, 1:].requires_grad_()
    operands = [x, random(outputs, inputs).requires_grad_()]
    bias = random(outputs).requires_grad_() if has_bias else None
    grad = random(rows, outputs + 1)[:, 1:]
    leaves = [*operands, bias] if has_bias else operands
    ours, theirs = (
        [out := function(*operands, bias), *torch.autograd.grad(out, leaves, grad)]
        for function in (linear.linear, F.linear)
    )
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-5)


def test_amd_without_avx512_takes_onednn_in_inference_alone(monkeypatch):
    monkeypatch.setattr(linear, "is_amd", lambda: True)
    monkeypatch.setattr(linear, "has_avx512", lambda: False)
    torch.manual_seed(0)
    x = random(20, 512)
    weight = random(513, 512)
    bias = random(513)
    assert not linear.uses_onednn(x, weight)
    with torch.no_grad():  # validation is part of a run, and rounds as its steps do
        assert not linear.uses_onednn(x, weight)
    with torch.inference_mode():
        assert linear.uses_onednn(x, weight)
        torch.testing.assert_close(linear.linear(x, weight, bias), F.linear(x, weight, bias), atol=1e-4, rtol=1e-5)


def with_onednn_for_every_product(monkeypatch, rank):
    monkeypatch.setattr(linear, "is_amd", lambda: True)
    monkeypatch.setattr(linear, "has_avx512", lambda: True)
    monkeypatch.setattr(linear, "_MIN_WORK", 1)
    product, say_once = linear._onednn_linear, cache(partial(print, "through oneDNN", flush=True))
    monkeypatch.setattr(linear, "_onednn_linear", lambda *operands: say_once() or product(*operands))


@pytest.mark.parametrize(("ranks", "tp"), [(1, 1), (4, 2)])
@pytest.mark.parallel
def test_a_run_through_onednn_equals_one_through_torch(new_run, single, ranks, tp):
    """Both runs are on the CPU: conftest.py sets DS_ACCELERATOR=cpu."""
    run = new_run().train(f"parallel.tp={tp}", "train.precision=fp32", ranks=ranks, patch=with_onednn_for_every_product)
    assert_close(run, single)
    assert run.output.count("through oneDNN") == ranks


def with_onednn_on_rank_0(monkeypatch, rank):
    if rank == 0:
        with_onednn_for_every_product(monkeypatch, rank)


@pytest.mark.parametrize("setting", ["zero=1", "zero=3"])
@pytest.mark.parallel
def test_ranks_that_take_different_products_still_reduce_in_one_order(new_run, single, setting):
    """The choice goes by a micro-batch's rows, which differ between replicas."""
    settings = f"parallel.{setting}", "parallel.deepspeed.zero_optimization.reduce_bucket_size=1", "parallel.timeout=20"
    assert_close(new_run().train(*settings, ranks=2, patch=with_onednn_on_rank_0), single)
