import pytest
import torch
from kernel_devices import DEVICE, DTYPES, needs_triton
from torch.nn import functional as F

from megaplato_kernels import likelihood
from megaplato_kernels.backends import TOLERANCES, worst_difference
from megaplato_kernels.likelihood import Vocabulary, log_likelihood, target_log_probabilities

WHOLE = Vocabulary(range(301), lambda *terms: terms)


@pytest.fixture(autouse=True)
def chunks_of_four_rows(monkeypatch):
    monkeypatch.setattr(likelihood, "_LOGITS_AT_ONCE", dict.fromkeys(("cpu", "cuda"), 4 * 304))


@pytest.mark.parametrize("backend", [pytest.param("fused", marks=needs_triton), "batched"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_values_and_the_gradients_equal_cross_entropys(dtype, backend):
    """The table has three rows of padding."""
    torch.manual_seed(0)
    inputs = [(0.5 * torch.randn(shape)).to(DEVICE, dtype).requires_grad_() for shape in ((9, 16), (304, 16), (304,))]
    targets = torch.randint(301, [9], device=DEVICE)
    exact = [each.detach().double().requires_grad_() for each in inputs]
    expected = -F.cross_entropy(F.linear(*exact)[:, :301], targets, reduction="none")
    rows, total = (each(*inputs, targets, WHOLE, backend) for each in (target_log_probabilities, log_likelihood))
    got = [rows, total, *torch.autograd.grad(-0.5 * total, inputs)]
    wanted = [expected, expected.sum(), *torch.autograd.grad(-0.5 * expected.sum(), exact)]
    assert rows.dtype == total.dtype == torch.float32 and worst_difference(got, wanted) < TOLERANCES[dtype]


def test_no_tensor_is_as_large_as_all_the_logits():
    x, table = torch.randn(64, 2, requires_grad=True), torch.randn(304, 2, requires_grad=True)
    with torch.profiler.profile(profile_memory=True) as profiled:
        log_likelihood(x, table, None, torch.zeros(64, dtype=torch.long), WHOLE, "cpu").backward()
    sizes = [event.nbytes() for event in profiled.profiler.kineto_results.events() if event.name() == "[memory]"]
    assert max(sizes) == 4 * 301 * 4
