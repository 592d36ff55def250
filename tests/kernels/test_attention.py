"""Every backend against the dense reference. The kernels run on a GPU if there is one, else in Triton's interpreter."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from kernel_devices import CPU, DEVICE, DTYPES, needs_triton

from megaplato_kernels.attention import attention, check
from megaplato_kernels.attention.check import dropout_kept, fused_fault, largest_error
from megaplato_kernels.attention.packing import Packing
from megaplato_kernels.attention.reference import dense_mask
from megaplato_kernels.backends import TOLERANCES

# (length, prefix): one token, both sides of the tile edges, causal, full, and prefixes on and off an edge.
LENGTHS, PREFIXES = zip((1, 0), (1, 1), (63, 0), (64, 64), (65, 64), (32, 31), (33, 1), (129, 70), strict=True)
PACKINGS = {
    "all rows": Packing.of(LENGTHS, PREFIXES),
    "last rows": Packing.of(LENGTHS, PREFIXES, queries=[1, 0, 40, 3, 1, 2, 32, 65]),
}

BACKENDS = [pytest.param("fused", marks=needs_triton), "batched", "cpu"]


def device_of(backend):
    return CPU if backend == "cpu" else DEVICE


def test_the_mask():
    assert dense_mask(Packing.of([4, 2], [2, 0], queries=[4, 1])).int().tolist() == [
        [1, 1, 0, 0, 0, 0],
        [1, 1, 0, 0, 0, 0],
        [1, 1, 1, 0, 0, 0],
        [1, 1, 1, 1, 0, 0],
        [0, 0, 0, 0, 1, 1],
    ]


@needs_triton
@pytest.mark.parametrize("size", [32, 64, 96, 128])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("rows", "rate"), [("all rows", 0.0), ("last rows", 0.3)])
def test_kernels_match_the_reference(size, dtype, rows, rate):
    assert largest_error("fused", PACKINGS[rows].to(DEVICE), 2, size, dtype, rate) < TOLERANCES[dtype]


@needs_triton
@pytest.mark.parametrize(("rows", "rate"), [("all rows", 0.3), ("last rows", 0.0)])
def test_kernels_match_the_reference_in_the_other_pairings(rows, rate):
    assert largest_error("fused", PACKINGS[rows].to(DEVICE), 3, 96, torch.float16, rate) < TOLERANCES[torch.float16]


@st.composite
def packings(draw):
    lengths = draw(st.lists(st.integers(1, 40), min_size=1, max_size=6))
    prefixes = [draw(st.integers(0, length)) for length in lengths]
    queries = [draw(st.integers(0 if i else 1, length)) for i, length in enumerate(lengths)]
    return Packing.of(lengths, prefixes, queries)


@pytest.mark.parametrize("backend", ["batched", "cpu"])
@given(packing=packings(), rate=st.sampled_from([0.0, 0.3]))
def test_pytorch_paths_match_the_reference(backend, packing, rate):
    error = largest_error(backend, packing.to(device_of(backend)), 3, 8, torch.float32, rate)
    assert error < TOLERANCES[torch.float32]


@pytest.mark.parametrize("backend", BACKENDS)
def test_dropout_has_its_rate_and_is_independent_everywhere(backend):
    packing = Packing.of([128, 128], [128, 128]).to(device_of(backend))
    q = torch.zeros(256, 2, 128, dtype=torch.float16, device=device_of(backend))
    kept, again, other = (dropout_kept(q, packing, 0.25, seed, backend).float() for seed in (7, 7, 8))
    assert torch.equal(kept, again)
    first, second = kept[:, :128, :128], kept[:, 128:, 128:]
    assert first.mean().item() == pytest.approx(0.75, abs=0.01)
    neighbours = [second, other[:, :128, :128], *(first.roll(1, dim) for dim in range(3))]
    for neighbour in neighbours:
        assert torch.corrcoef(torch.stack([first.flatten(), neighbour.flatten()]))[0, 1].abs() < 0.03


def test_an_empty_batch_still_gives_every_gradient():
    q, k, v = (torch.zeros(0, 2, 32, dtype=torch.float32, device=DEVICE, requires_grad=True) for _ in range(3))
    attention(q, k, v, Packing.of([], []).to(DEVICE)).sum().backward()
    assert all(x.grad is not None for x in (q, k, v))


@needs_triton
def test_the_start_up_check_passes_working_kernels():
    assert fused_fault(DEVICE, 2, 32, torch.float16, 0.1) is None


@needs_triton
def test_the_start_up_check_names_an_unsupported_head_size():
    assert "not 24" in fused_fault(DEVICE, 2, 24, torch.float16, 0.0)


@pytest.mark.parametrize("factor", [1.05, torch.nan])
def test_the_start_up_check_catches_wrong_results(monkeypatch, factor):
    monkeypatch.setattr(check, "attention", lambda *args: attention(*args[:-1], "batched") * factor)
    assert "differ from the reference" in fused_fault(DEVICE, 2, 32, torch.float16, 0.0)


def test_the_start_up_check_catches_dropout_that_drops_nothing(monkeypatch):
    def scaled_only(q, k, v, packing, rate, *_):
        return attention(q, k, v, packing, backend="batched") / (1 - rate)

    monkeypatch.setattr(check, "attention", scaled_only)
    assert "differ from the reference" in fused_fault(DEVICE, 2, 32, torch.float16, 0.1)
