import pytest
import torch
from torch.nn import functional as F

from jobs import assert_close
from megaplato_kernels import linear

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")


@pytest.mark.parametrize("has_bias", [True, False])
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 7, 5), (300, 16, 101), (33, 64, 1), (5, 1, 9)])
def test_onednn_equals_torch(rows, inputs, outputs, has_bias):
    torch.manual_seed(0)
    x, weight = torch.randn(rows, inputs + 1)[:, 1:].requires_grad_(), torch.randn(outputs, inputs, requires_grad=True)
    bias, grad = torch.randn(outputs, requires_grad=True) if has_bias else None, torch.randn(rows, outputs + 1)[:, 1:]
    ours, theirs = (
        [out := function(x, weight, bias), *torch.autograd.grad(out, [x, weight, bias][: 2 + has_bias], grad)]
        for function in (linear.OneDnnLinear.apply, F.linear)
    )
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-5)


def test_amd_without_avx512_takes_onednn_in_inference_alone(monkeypatch):
    monkeypatch.setattr(linear, "is_amd", lambda: True)
    monkeypatch.setattr(linear, "has_avx512", lambda: False)
    torch.manual_seed(0)
    x, weight, bias = torch.randn(20, 512), torch.randn(513, 512), torch.randn(513)
    assert not linear.takes_onednn(x, weight)
    with torch.no_grad():  # validation is part of a run, and rounds as its steps do
        assert not linear.takes_onednn(x, weight)
    with torch.inference_mode():
        assert linear.takes_onednn(x, weight)
        torch.testing.assert_close(linear.linear(x, weight, bias), F.linear(x, weight, bias), atol=1e-4, rtol=1e-5)


def with_onednn_for_every_product(monkeypatch, rank):
    monkeypatch.setattr(linear, "is_amd", lambda: True)
    monkeypatch.setattr(linear, "has_avx512", lambda: True)
    monkeypatch.setattr(linear, "_LEAST_WORK", 1)


@pytest.mark.parametrize(("ranks", "tp"), [(1, 1), (4, 2)])
def test_a_run_through_onednn_equals_one_through_torch(new_run, single, ranks, tp):
    run = new_run().train(f"parallel.tp={tp}", ranks=ranks, patch=with_onednn_for_every_product)
    assert_close(run, single)
    assert run.metrics() != single.metrics(), "its rounding must show that it was used"
