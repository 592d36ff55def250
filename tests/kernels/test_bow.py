"""The BOW terms against the reference. The kernels run on a GPU if there is one, else in Triton's interpreter."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from kernel_devices import DEVICE, DTYPES, needs_triton

from megaplato_kernels.backends import TOLERANCES
from megaplato_kernels.bow import bag_terms, check
from megaplato_kernels.bow.bags import Bags
from megaplato_kernels.bow.check import check_fused, max_error


@needs_triton
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("vocab_size", "parts"), [(97, 1), (1024, 1), (1025, 1), (8001, 2), (2051, 4)])
def test_kernels_match_the_reference(vocab_size, parts, dtype):
    last = vocab_size - 1
    bags = Bags.of([[0], [], [last, 3, last, last], [last // 2] * 32, [i * 61 % vocab_size for i in range(33)]])
    assert max_error("fused", bags.to(DEVICE), vocab_size, dtype, parts) < TOLERANCES[dtype]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("vocab_size", "parts"), [(151_669, 1), (8001, 3)])
def test_the_cpus_kernels_match_the_reference(dtype, vocab_size, parts):
    last = vocab_size - 1
    bags = Bags.of([[0], [], [last, 3, last, last], [last // 2] * 32])
    assert max_error("cpu", bags, vocab_size, dtype, parts) < TOLERANCES[dtype]


@given(bags=st.lists(st.lists(st.integers(0, 40), max_size=9), min_size=1, max_size=6), parts=st.integers(1, 4))
def test_the_other_paths_match_the_reference(bags, parts):
    assert max_error("batched", Bags.of(bags).to(DEVICE), 41, torch.float32, parts) < TOLERANCES[torch.float32]
    assert max_error("cpu", Bags.of(bags), 41, torch.float32, parts) < TOLERANCES[torch.float32]


def test_no_rows_still_give_a_gradient():
    logits = torch.zeros(0, 9, dtype=torch.float32, device=DEVICE, requires_grad=True)
    sum(bag_terms(logits, Bags.of([]).to(DEVICE))).sum().backward()
    assert logits.grad.shape == (0, 9)


@needs_triton
def test_the_start_up_check(monkeypatch):
    assert check_fused(DEVICE, 503, torch.float16, 2) is None
    monkeypatch.setattr(check, "bag_terms", lambda logits, bags, first_id, _: bag_terms(logits, bags, 0, "batched"))
    assert "differ from the reference" in check_fused(DEVICE, 503, torch.float16, 2)
