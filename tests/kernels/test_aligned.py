"""A CPU checks the numbers of the aligned matmuls, and the rehearsal's recorder what a GPU would be asked for."""

import pytest
import torch
from kernel_devices import DEVICE, DTYPES, needs_triton
from torch.nn import functional as F

from megaplato.engine.rehearsal.recorder import Recorder
from megaplato_kernels import aligned, launching, likelihood
from megaplato_kernels.backends import TOLERANCES, max_relative_error
from megaplato_kernels.bow import bag_terms
from megaplato_kernels.bow.bags import Bags
from megaplato_kernels.likelihood import VocabularyShard, log_likelihood
from megaplato_kernels.skinny import skinny_linear


def loss(x, table, bias, targets, ids, backend, cap=None):
    return log_likelihood(x, table, bias, targets, VocabularyShard(range(ids), lambda *terms: terms), backend, cap)


def capped_loss(*arguments):
    return loss(*arguments, cap=1.5)


def bow_loss(x, table, bias, targets, ids, backend):
    numbers = torch.arange(len(x) + 1, device=x.device)
    logits = skinny_linear(x, table, bias)[:, :ids]
    log_sums, sums = bag_terms(logits, Bags(targets, numbers[:-1], numbers), 0, backend)
    return (sums - log_sums).sum()


@pytest.fixture
def on_any_device(monkeypatch):
    monkeypatch.setattr(aligned, "is_needed", lambda table: len(table) % 8 != 0)
    monkeypatch.setattr(likelihood, "_LOGITS_AT_ONCE", dict.fromkeys(("cpu", "cuda"), 3 * 22))  # three rows, then one
    monkeypatch.setattr(likelihood, "_UPCAST_AT_ONCE", dict.fromkeys(("cpu", "cuda"), 10 * 16))
    monkeypatch.setattr("megaplato_kernels.skinny.is_amd", lambda: False)


@pytest.mark.parametrize("backend", [pytest.param("fused", marks=needs_triton), "batched"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("head", [loss, capped_loss, bow_loss])
@pytest.mark.parametrize("padding", [0, 1])
def test_the_loss_and_its_gradients_equal_cross_entropys(on_any_device, head, dtype, backend, padding):
    torch.manual_seed(0)
    shapes = (4, 16), (21 + padding, 16), (21 + padding,)
    inputs = [(0.5 * torch.randn(shape)).to(DEVICE, dtype).requires_grad_() for shape in shapes]
    targets = torch.tensor([0, 15, 16, 20], device=DEVICE)  # the ends of the main part and of the remainder
    exact = [each.detach().double().requires_grad_() for each in inputs]
    logits = F.linear(*exact)[:, :21]
    expected = -F.cross_entropy(
        1.5 * (logits / 1.5).tanh() if head is capped_loss else logits, targets, reduction="sum"
    )
    total = head(*inputs, targets, 21, backend)
    got, wanted = [total, *torch.autograd.grad(total, inputs)], [expected, *torch.autograd.grad(expected, exact)]
    assert max_relative_error(got, wanted) < TOLERANCES[dtype]


def test_a_narrower_table_without_a_bias_gives_the_same_too(on_any_device):
    torch.manual_seed(0)
    x, table = torch.randn(4, 16, device=DEVICE, requires_grad=True), torch.randn(21, 16, device=DEVICE).bfloat16()
    targets = torch.tensor([0, 15, 16, 20], device=DEVICE)
    expected = -F.cross_entropy(x.double() @ table.double().T, targets, reduction="sum")
    total = loss(x, table, None, targets, 21, None)
    got, wanted = ([each, *torch.autograd.grad(each, x)] for each in (total, expected))
    assert max_relative_error(got, wanted) < TOLERANCES[torch.float32]


def kernels_of(head, ids, monkeypatch, rows=999, width=256):
    """Returns the kernels of a forward and a backward pass on a GPU, except Triton's."""
    monkeypatch.setattr(launching, "launch", lambda *_: None)
    x, table = (torch.empty(n, width, dtype=torch.bfloat16, device="meta", requires_grad=True) for n in (rows, ids))
    with Recorder() as recorder:
        total = head(x, table, None, torch.empty(rows, dtype=torch.long, device="meta"), ids, "fused")
        torch.autograd.grad(total, [x, table])
    return recorder.events


@pytest.mark.parametrize("head", [loss, capped_loss, bow_loss])
@pytest.mark.parametrize("ids", [151_669, 50_257, 8001])
def test_a_gpu_gets_aligned_matmuls_and_no_further_pass_over_the_table_or_the_logits(head, ids, monkeypatch):
    kernels = kernels_of(head, ids, monkeypatch)
    products = [each.matmul for each in kernels if each.matmul]
    main = [each for each in products if min(each[:3]) >= 8]
    assert len(products) == 6 and len(main) == 3
    assert all(each.aligned and ids - ids % 8 in each[:3] for each in main)

    def passes(kernels):
        return sum(not each.matmul and each.size >= ids * 256 for each in kernels)

    assert passes(kernels) == passes(kernels_of(head, ids + -ids % 8, monkeypatch))
