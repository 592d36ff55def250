"""The kernels against autograd. Triton's run on a GPU if there is one, else in its interpreter."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from kernel_devices import DEVICE, DTYPES, needs_triton, using_threads
from torch.nn import functional as F

from megaplato_kernels.backends import TOLERANCES
from megaplato_kernels.columns import cat_columns
from megaplato_kernels.dropout import DropoutMask
from megaplato_kernels.pointwise import PointwiseKernels, check, pointwise_kernels
from megaplato_kernels.pointwise.check import check_fused, max_error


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
    assert max_error("fused", torch.empty(shape, dtype=dtype, device=DEVICE), approximate, rate) < TOLERANCES[dtype]


@needs_triton
@pytest.mark.parametrize("parts", [2, 7])
def test_a_program_may_have_several_tiles_of_rows_or_none(monkeypatch, parts):
    monkeypatch.setattr(check, "parts", lambda _: parts)
    assert max_error("fused", torch.empty(70, 40, device=DEVICE), "none", 0.2) < TOLERANCES[torch.float32]


@given(st.integers(1, 40), st.integers(8, 40), st.sampled_from(["none", "tanh", "swiglu"]), st.sampled_from([0.0, 0.3]))
def test_the_cpus_kernels_match_autograd(rows, width, approximate, rate):
    assert max_error("cpu", torch.empty(rows, width), approximate, rate) < TOLERANCES[torch.float32]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("approximate", ["none", "tanh", "swiglu"])
def test_the_cpus_kernels_match_autograd_on_several_threads(dtype, approximate):
    with using_threads(3):
        assert max_error("cpu", torch.empty(301, 530, dtype=dtype), approximate, 0.1) < TOLERANCES[dtype]


def test_the_cpus_activations_hold_far_from_zero_and_pass_on_what_is_not_a_number():
    x = torch.tensor([[-1e4, -95, -30, -7, -1e-20, 0, 7, 30, 95, 1e4, torch.nan]])
    functions = pointwise_kernels("cpu", torch.float32)
    for approximate in "none", "tanh":
        expected = F.gelu(x, approximate=approximate)
        torch.testing.assert_close(functions.gelu(x, approximate, DropoutMask()), expected, equal_nan=True)
    torch.testing.assert_close(functions.swiglu(torch.cat([x, x], 1)), F.silu(x) * x, equal_nan=True)


@pytest.mark.parametrize("backend", [pytest.param("fused", marks=needs_triton), "cpu"])
def test_the_kernels_dropout_has_its_rate_and_is_independent_everywhere(backend):
    ones = torch.ones(64, 1024, device=DEVICE if backend == "fused" else "cpu")
    add = pointwise_kernels(backend, ones.dtype).add
    kept, again, other = ((add(0 * ones, ones, DropoutMask(0.25, seed)) > 0).float() for seed in (7, 7, 8))
    assert torch.equal(kept, again) and kept.mean().item() == pytest.approx(0.75, abs=0.01)
    for neighbour in other, kept.roll(1, 0), kept.roll(1, 1), kept.roll(4, 0), kept.roll(512, 1):
        assert torch.corrcoef(torch.stack([kept.flatten(), neighbour.flatten()]))[0, 1].abs() < 0.02


@needs_triton
def test_the_start_up_check(monkeypatch):
    assert check_fused(DEVICE, 32, "none", torch.float16, 0.1) is None
    assert check_fused(DEVICE, 32, "swiglu", torch.float16, 0.0, head_size=96) is None
    assert "not 9000" in check_fused(DEVICE, 9000, "none", torch.float16, 0.0)
    monkeypatch.setattr(PointwiseKernels, "gelu", lambda _, x, *__: 1.05 * F.gelu(x))
    assert "differ from the reference" in check_fused(DEVICE, 32, "none", torch.float16, 0.0)


@pytest.mark.parametrize("shape", [(5, 6), (5, 6, 4), (1, 6)])
def test_only_neighbours_are_joined_without_a_copy(shape):
    whole = torch.randn(shape)
    a, b, c = whole.chunk(3, 1)
    assert cat_columns([a, b, c]).data_ptr() == whole.data_ptr()
    for parts in [a, b, c], [a, b], [b, c], [a, c, b], [a, b, c.clone()], [b]:
        joined = cat_columns(parts)
        assert joined.is_contiguous() and torch.equal(joined, torch.cat(parts, 1))
