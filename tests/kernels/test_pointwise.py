"""Both backends against autograd. The kernels run on a GPU if there is one, else in Triton's interpreter."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from kernel_devices import DEVICE, DTYPES, needs_triton

from megaplato_kernels.backends import TOLERANCES
from megaplato_kernels.columns import side_by_side
from megaplato_kernels.dropout import Mask
from megaplato_kernels.pointwise import fused, pytorch
from megaplato_kernels.pointwise.check import fused_fault, largest_error


@needs_triton
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("shape", "approximate", "rate"),
    [
        ((1, 8), "none", 0.0),
        ((37, 96), "tanh", 0.3),
        ((19, 1030), "none", 0.1),
        ((37, 530), "swiglu", 0.1),
        ((3, 8), "swiglu", 0.0),
    ],
)
def test_kernels_match_autograd(dtype, shape, approximate, rate):
    assert largest_error("fused", torch.empty(shape, dtype=dtype, device=DEVICE), approximate, rate) < TOLERANCES[dtype]


@needs_triton
@pytest.mark.parametrize("parts", [2, 7])
def test_a_program_may_have_several_tiles_of_rows_or_none(monkeypatch, parts):
    monkeypatch.setattr(fused, "parts", lambda _: parts)
    assert largest_error("fused", torch.empty(70, 40, device=DEVICE), "none", 0.2) < TOLERANCES[torch.float32]


@given(st.integers(1, 40), st.integers(8, 40), st.sampled_from(["none", "tanh", "swiglu"]), st.sampled_from([0.0, 0.3]))
def test_pytorch_matches_autograd(rows, width, approximate, rate):
    like = torch.empty(rows, width, device=DEVICE)
    assert largest_error("batched", like, approximate, rate) < TOLERANCES[torch.float32]


@needs_triton
def test_the_kernels_dropout_has_its_rate_and_is_independent_everywhere():
    ones = torch.ones(64, 1024, device=DEVICE)
    kept, again, other = ((fused.add(0 * ones, ones, Mask(0.25, seed)) > 0).float() for seed in (7, 7, 8))
    assert torch.equal(kept, again) and kept.mean().item() == pytest.approx(0.75, abs=0.01)
    for neighbour in other, kept.roll(1, 0), kept.roll(1, 1), kept.roll(4, 0), kept.roll(512, 1):
        assert torch.corrcoef(torch.stack([kept.flatten(), neighbour.flatten()]))[0, 1].abs() < 0.02


@needs_triton
def test_the_start_up_check(monkeypatch):
    assert fused_fault(DEVICE, 32, "none", torch.float16, 0.1) is None
    assert fused_fault(DEVICE, 32, "swiglu", torch.float16, 0.0, head_size=96) is None
    assert "not 9000" in fused_fault(DEVICE, 9000, "none", torch.float16, 0.0)
    monkeypatch.setattr(fused, "gelu", lambda *given: 1.05 * pytorch.gelu(*given))
    assert "differ from the reference" in fused_fault(DEVICE, 32, "none", torch.float16, 0.0)


@pytest.mark.parametrize("shape", [(5, 6), (5, 6, 4), (1, 6)])
def test_only_neighbours_are_joined_without_a_copy(shape):
    whole = torch.randn(shape)
    a, b, c = whole.chunk(3, 1)
    assert side_by_side([a, b, c]).data_ptr() == whole.data_ptr()
    for parts in [a, b, c], [a, b], [b, c], [a, c, b], [a, b, c.clone()], [b]:
        joined = side_by_side(parts)
        assert joined.is_contiguous() and torch.equal(joined, torch.cat(parts, 1))
