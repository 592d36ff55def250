import pytest
import torch
from kernel_devices import DEVICE, DTYPES, needs_triton
from torch.nn import functional as F

from megaplato_kernels import likelihood
from megaplato_kernels.backends import TOLERANCES, max_relative_error
from megaplato_kernels.likelihood import VocabularyShard, log_likelihood, target_log_probabilities

WHOLE = VocabularyShard(range(301), lambda *terms: terms)


@pytest.fixture(autouse=True)
def chunks_of_four_rows(monkeypatch):
    monkeypatch.setattr(likelihood, "_LOGITS_AT_ONCE", dict.fromkeys(("cpu", "cuda"), 4 * 304))
    monkeypatch.setattr(likelihood, "_UPCAST_AT_ONCE", dict.fromkeys(("cpu", "cuda"), 32 * 16))


def plainly(x, table, bias, targets, cap):
    logits = F.linear(x, table, bias)[:, :301]
    return -F.cross_entropy(logits if cap is None else cap * torch.tanh(logits / cap), targets, reduction="none")


def largest_allocation(x, table):
    with torch.profiler.profile(profile_memory=True) as profiled:
        log_likelihood(x, table, None, torch.zeros(len(x), dtype=torch.long), WHOLE, "cpu").backward()
    return max(event.nbytes() for event in profiled.profiler.kineto_results.events() if event.name() == "[memory]")


@pytest.mark.parametrize("backend", [pytest.param("fused", marks=needs_triton), "cpu", "batched"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("cap", [None, 1.5])
def test_the_values_and_the_gradients_equal_cross_entropys(dtype, backend, cap):
    """The table has three rows of padding."""
    torch.manual_seed(0)
    device = "cpu" if backend == "cpu" else DEVICE
    inputs = [(0.5 * torch.randn(shape)).to(device, dtype).requires_grad_() for shape in ((9, 16), (304, 16), (304,))]
    targets = torch.randint(301, [9], device=device)
    exact = [each.detach().double().requires_grad_() for each in inputs]
    expected = plainly(*exact, targets, cap)
    rows, total = (each(*inputs, targets, WHOLE, backend, cap) for each in (target_log_probabilities, log_likelihood))
    weights = torch.randn(9, device=device)
    got = [rows, total, *torch.autograd.grad(-0.5 * total, inputs), *torch.autograd.grad(rows, inputs, weights)]
    wanted = [expected, expected.sum(), *torch.autograd.grad(-0.5 * expected.sum(), exact, retain_graph=True)]
    wanted += torch.autograd.grad(expected, exact, weights.double())
    assert rows.dtype == total.dtype == torch.float32 and max_relative_error(got, wanted) < TOLERANCES[dtype]


@pytest.mark.parametrize("cap", [None, 1.5])
@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16], ids=str)
def test_a_frozen_table_may_be_narrower_than_x(stored, cap):
    torch.manual_seed(0)
    x = torch.randn(9, 16, device=DEVICE, requires_grad=True)
    table, bias = torch.randn(304, 16).to(DEVICE, stored), torch.randn(304).to(DEVICE, stored)
    targets = torch.randint(301, [9], device=DEVICE)
    expected = plainly(x.double(), table.double(), bias.double(), targets, cap)
    rows, total = (
        each(x, table, bias, targets, WHOLE, None, cap) for each in (target_log_probabilities, log_likelihood)
    )
    (gradient,) = torch.autograd.grad(expected.sum(), x)
    got = [rows, total, *torch.autograd.grad(total, x), *torch.autograd.grad(rows.sum(), x)]
    wanted = [expected, expected.sum(), gradient, gradient]
    assert max_relative_error(got, wanted) < TOLERANCES[torch.float32]


def test_no_tensor_is_as_large_as_all_the_logits():
    x, table = torch.randn(64, 2, requires_grad=True), torch.randn(304, 2, requires_grad=True)
    assert largest_allocation(x, table) == 4 * 301 * 4


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16], ids=str)
def test_a_frozen_table_is_neither_copied_nor_given_a_gradient(stored):
    x, table = torch.randn(9, 64, requires_grad=True), torch.randn(304, 64).to(stored)
    assert largest_allocation(x, table) < table.nbytes / 4
