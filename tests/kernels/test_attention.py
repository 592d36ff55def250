"""Every backend against the dense reference. The kernels run on a GPU if there is one, else in Triton's interpreter."""

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from kernel_devices import CPU, DEVICE, DTYPES, needs_triton, using_threads

from megaplato_kernels import launching
from megaplato_kernels.attention import attention, batched, blocks, check
from megaplato_kernels.attention.check import check_fused, dropout_kept, max_error
from megaplato_kernels.attention.packing import Packing
from megaplato_kernels.attention.reference import dense_mask, reference_attention
from megaplato_kernels.attention.scoring import ScoringOptions
from megaplato_kernels.attention.tiles import visits
from megaplato_kernels.attention.window import windowed
from megaplato_kernels.backends import TOLERANCES, max_relative_error

# (length, prefix): one token, both sides of the tile edges, causal, full, and prefixes on and off an edge.
LENGTHS, PREFIXES = zip((1, 0), (1, 1), (63, 0), (64, 64), (65, 64), (32, 31), (33, 1), (129, 70), strict=True)
PREFIXED = Packing.of(LENGTHS, PREFIXES)
LAST_ROWS = np.concatenate(
    [np.arange(stop - count, stop) for stop, count in zip(np.cumsum(LENGTHS), [1, 0, 40, 3, 1, 2, 32, 65], strict=True)]
)


def subtree_ends(depths, lengths):
    """Of the rows of messages that lie depth first, given each one's depth in messages and its length."""
    stops = np.cumsum(lengths)
    after = [next((j for j in range(i + 1, len(depths)) if depths[j] <= depth), 0) for i, depth in enumerate(depths)]
    return np.repeat(stops[np.array(after) - 1], lengths)


# A lone token, a star, and a tree whose last branch sees nothing of two whole tiles before it.
TREES = Packing.of_trees(subtree_ends([0, 0, 1, 1, 1, 0, 1, 2, 2, 1, 2], [1, 3, 30, 1, 31, 9, 60, 64, 70, 20, 40]))
# The same trees, each of whose first message is a prefix.
PREFIXED_TREES = Packing.of_trees(TREES.end, np.r_[0, [1] * 3, 4:66, [66] * 9, 75:329])
PACKINGS = {
    "all rows": PREFIXED,
    "last rows": PREFIXED.for_queries(LAST_ROWS),
    "trees": TREES,
    "trees with prefixes": PREFIXED_TREES,
    "some rows of trees": TREES.for_queries(np.r_[4:30, 35:60, 100:140, 290:329:2]),
}

WITHOUT_TRITON = ["batched", "cpu", "cpu without a compiler"]
BACKENDS = [pytest.param("fused", marks=needs_triton), *WITHOUT_TRITON]
HALF = DTYPES[-1]  # bf16 on a GPU that has it


@pytest.fixture
def backend(request, monkeypatch):
    if request.param.endswith("without a compiler"):
        monkeypatch.setattr("megaplato_kernels.attention.kernels", lambda *_: None)
    return request.param.split()[0]


def device_of(backend):
    return CPU if backend == "cpu" else DEVICE


def every_scoring(heads, device):
    return ScoringOptions(scale=0.1, window=20, cap=2.0, sinks=torch.linspace(-1, 4, heads, device=device))


def test_the_mask():
    assert dense_mask(Packing.of([4, 2], [2, 0]).for_queries(np.array([0, 1, 2, 3, 5]))).int().tolist() == [
        [1, 1, 0, 0, 0, 0],
        [1, 1, 0, 0, 0, 0],
        [1, 1, 1, 0, 0, 0],
        [1, 1, 1, 1, 0, 0],
        [0, 0, 0, 0, 1, 1],
    ]


def test_the_tree_mask():
    packing = Packing.of_trees(np.array([4, 3, 3, 4, 5]))
    assert [span.keys for span in packing.spans] == [4, 1]
    assert dense_mask(packing).int().tolist() == [
        [1, 0, 0, 0, 0],
        [1, 1, 0, 0, 0],
        [1, 1, 1, 0, 0],
        [1, 0, 0, 1, 0],
        [0, 0, 0, 0, 1],
    ]


@needs_triton
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("rows", "size", "rate"), [("trees", 64, 0.3), ("some rows of trees", 96, 0.0)])
def test_kernels_match_the_reference_on_trees(size, dtype, rows, rate):
    assert max_error("fused", PACKINGS[rows].to(DEVICE), 1, size, dtype, rate) < TOLERANCES[dtype]


@needs_triton
@pytest.mark.parametrize("size", [32, 64, 96, 128])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("rows", "rate"), [("all rows", 0.0), ("last rows", 0.3)])
def test_kernels_match_the_reference(size, dtype, rows, rate):
    assert max_error("fused", PACKINGS[rows].to(DEVICE), 2, size, dtype, rate) < TOLERANCES[dtype]


@needs_triton
@pytest.mark.parametrize(("rows", "rate"), [("all rows", 0.3), ("last rows", 0.0)])
def test_kernels_match_the_reference_in_the_other_pairings(rows, rate):
    assert max_error("fused", PACKINGS[rows].to(DEVICE), 3, 96, torch.float16, rate) < TOLERANCES[torch.float16]


@pytest.mark.parametrize("backend", BACKENDS, indirect=True)
@pytest.mark.parametrize(
    ("rows", "size", "group", "rate"), [("all rows", 96, 2, 0.3), ("some rows of trees", 32, 3, 0.0)]
)
def test_groups_of_heads_share_their_keys_and_values(backend, rows, size, group, rate):
    dtype = torch.float32 if backend == "cpu" else torch.float16
    error = max_error(backend, PACKINGS[rows].to(device_of(backend)), 2 * group, size, dtype, rate, group)
    assert error < TOLERANCES[dtype]


@st.composite
def packings(draw):
    """Under either mask, with queries for all rows or for some."""
    lengths = draw(st.lists(st.integers(1, 60), min_size=1, max_size=8))
    if draw(st.booleans()):
        packing = Packing.of(lengths, [draw(st.integers(0, length)) for length in lengths])
    else:
        depths = [0]
        for _ in lengths[1:]:
            depths.append(max(0, depths[-1] + 1 - draw(st.integers(0, 2))))
        packing = Packing.of_trees(subtree_ends(depths, lengths))
    is_read = np.repeat([True, *(draw(st.booleans()) for _ in lengths[1:])], np.roll(lengths, 1))
    return packing.for_queries(np.flatnonzero(is_read)) if draw(st.booleans()) else packing


@given(packing=packings(), query_tile=st.sampled_from([4, 16]), key_tile=st.sampled_from([4, 16]))
def test_just_the_tiles_that_hold_anything_are_visited(packing, query_tile, key_tile):
    offsets, first_keys = visits(packing, query_tile, key_tile)
    mask, longest = dense_mask(packing), max(span.queries for span in packing.spans)
    expected = []
    for span in packing.spans:
        own = mask[span.query_start :, span.key_start :][: span.queries, : span.keys]
        for rows in (own[start : start + query_tile] for start in range(0, longest, query_tile)):
            expected.append([key for key in range(0, span.keys, key_tile) if rows[:, key : key + key_tile].any()])
    assert [each.tolist() for each in np.split(first_keys, offsets[1:-1])] == expected


@needs_triton
@settings(max_examples=10)
@given(packing=packings())
def test_kernels_match_the_reference_on_generated_masks(packing):
    assert max_error("fused", packing.to(DEVICE), 1, 32, torch.float32, 0.0) < TOLERANCES[torch.float32]


@pytest.mark.parametrize("backend", WITHOUT_TRITON, indirect=True)
@pytest.mark.parametrize("rows", PACKINGS)
def test_other_paths_match_the_reference_on_long_samples(backend, rows):
    error = max_error(backend, PACKINGS[rows].to(device_of(backend)), 2, 32, torch.float32, 0.3)
    assert error < TOLERANCES[torch.float32]


@pytest.mark.parametrize("backend", WITHOUT_TRITON, indirect=True)
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(packing=packings(), rate=st.sampled_from([0.0, 0.3]))
def test_other_paths_match_the_reference(backend, packing, rate):
    error = max_error(backend, packing.to(device_of(backend)), 3, 8, torch.float32, rate)
    assert error < TOLERANCES[torch.float32]


@pytest.mark.parametrize("rate", [0.0, 0.3])
@pytest.mark.parametrize("rows", ["last rows", "trees"])
def test_the_fall_back_matches_the_reference_when_it_cuts_samples_into_blocks(monkeypatch, rows, rate):
    monkeypatch.setattr(batched, "MAX_SCORES", 9000)
    assert max_error("batched", PACKINGS[rows].to(DEVICE), 4, 32, torch.float32, rate, 2) < TOLERANCES[torch.float32]


@pytest.mark.parametrize("rate", [0.0, 0.3])
@pytest.mark.parametrize("rows", ["last rows", "trees"])
def test_the_cpu_path_matches_the_reference_when_it_computes_its_weights_again(monkeypatch, rows, rate):
    monkeypatch.setattr(blocks, "MAX_SAVED_WEIGHTS", 0)
    monkeypatch.setattr("megaplato_kernels.attention.kernels", lambda *_: None)
    assert max_error("cpu", PACKINGS[rows].to(CPU), 4, 32, torch.float32, rate, 2) < TOLERANCES[torch.float32]


@pytest.mark.parametrize("rate", [0.0, 0.3])
def test_the_fall_back_keeps_only_its_inputs_for_the_backward_pass(rate):
    q, k, v = (torch.zeros(sum(LENGTHS), 2, 32, device=DEVICE, requires_grad=True) for _ in range(3))
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        attention(q, k, v, PREFIXED.to(DEVICE), rate, backend="batched")
    assert {x.data_ptr() for x in saved if x.is_floating_point() and x.numel()} == {x.data_ptr() for x in (q, k, v)}


@pytest.mark.parametrize("backend", WITHOUT_TRITON, indirect=True)
@pytest.mark.parametrize("rate", [0.0, 0.3])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_large_scores_are_not_rounded_to_half_precision(backend, rate, dtype):
    """Qwen2.5's biases put q and k in the tens and hundreds, and so its scores in the thousands."""
    device, generator = device_of(backend), torch.Generator().manual_seed(0)
    if device != CPU and dtype not in DTYPES:
        pytest.skip("This GPU has no bf16.")
    packing = Packing.of([70, 33], [0, 0]).to(device)
    q, k, v, d_out = (torch.randn(103, heads, 64, generator=generator) for heads in (14, 2, 2, 14))
    q[..., :2] += 60
    k[..., :2] = 130 + k[..., :2] / 8
    q, k, v, d_out = (x.to(device, dtype).requires_grad_() for x in (q, k, v, d_out))
    factors = dropout_kept(q.detach(), packing, rate, 1, backend, 7).double() / (1 - rate)
    exact = [x.detach().double().requires_grad_() for x in (q, k, v)]
    out, expected = attention(q, k, v, packing, rate, 1, backend), reference_attention(*exact, packing, factors)
    got = [out, *torch.autograd.grad(out, (k, v), d_out)]
    wanted = [expected, *torch.autograd.grad(expected, exact[1:], d_out.double())]
    assert out.dtype == dtype and max_relative_error(got, wanted) < TOLERANCES[dtype]


@pytest.mark.parametrize("backend", BACKENDS, indirect=True)
def test_dropout_has_its_rate_and_is_independent_everywhere(backend):
    packing = Packing.of([128, 128], [128, 128]).to(device_of(backend))
    q = torch.zeros(256, 2, 128, dtype=torch.bfloat16 if backend == "cpu" else torch.float16, device=device_of(backend))
    kept, again, other = (dropout_kept(q, packing, 0.25, seed, backend).float() for seed in (7, 7, 8))
    assert torch.equal(kept, again)
    first, second = kept[:, :128, :128], kept[:, 128:, 128:]
    assert first.mean().item() == pytest.approx(0.75, abs=0.01)
    neighbours = [second, other[:, :128, :128], *(first.roll(1, dim) for dim in range(3))]
    for neighbour in neighbours:
        assert torch.corrcoef(torch.stack([first.flatten(), neighbour.flatten()]))[0, 1].abs() < 0.03


@pytest.mark.parametrize("threads", [1, 2, 5])
@pytest.mark.parametrize(
    ("rows", "size", "group", "dtype"),
    [("trees", 80, 3, torch.bfloat16), ("last rows", 512, 1, torch.float32), ("all rows", 6, 7, torch.float32)],
)
def test_the_cpus_kernels_take_any_heads_and_threads(rows, size, group, dtype, threads):
    with using_threads(threads):
        error = max_error("cpu", PACKINGS[rows], 2 * group, size, dtype, 0.0, group, every_scoring(2 * group, CPU))
    assert error < TOLERANCES[dtype]


@pytest.mark.parametrize("order", [(1, 0, 2), (2, 1, 0)])
def test_the_cpus_kernels_take_any_strides(order):
    tensors = torch.randn(4, sum(LENGTHS), 2, 16, generator=torch.Generator().manual_seed(0))
    results = []
    for *inputs, grad in tensors, [each.permute(order).contiguous().permute(order) for each in tensors]:
        out = attention(*(each.requires_grad_() for each in inputs), PREFIXED, backend="cpu")
        results.append([out, *torch.autograd.grad(out, inputs, grad)])
    assert all(map(torch.equal, *results))


def test_a_window_counts_along_the_path():
    assert dense_mask(Packing.of_trees(np.array([6, 4, 4, 4, 6, 6])), window=2).int().tolist() == [
        [1, 0, 0, 0, 0, 0],
        [1, 1, 0, 0, 0, 0],
        [0, 1, 1, 0, 0, 0],
        [0, 0, 1, 1, 0, 0],
        [1, 0, 0, 0, 1, 0],
        [0, 0, 0, 0, 1, 1],
    ]


@given(packing=packings(), window=st.integers(1, 100), group=st.sampled_from([1, 3]))
def test_a_window_leaves_the_tightest_ranges_and_compares_depths_only_if_they_have_gaps(packing, window, group):
    expected = dense_mask(packing, window).repeat_interleave(group, 0)
    found = windowed(packing.grouped(group), window)
    ranges = dense_mask(found)
    assert torch.equal(ranges, dense_mask(packing.grouped(group)) & (expected.flip(0).cumsum(0).flip(0) > 0))
    assert (found.window is None) == torch.equal(ranges, expected)
    if found.window:
        assert torch.equal(ranges & (found.window.depths[:, None] < found.window.limits), expected)


def test_a_window_that_no_path_exceeds_changes_nothing():
    longest = int(dense_mask(TREES).sum(1).max())
    assert windowed(TREES, longest) is TREES and windowed(TREES, longest - 1) is not TREES
    with pytest.raises(ValueError, match="cannot be 0"):
        windowed(TREES, 0)


@pytest.mark.parametrize("backend", WITHOUT_TRITON, indirect=True)
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(packing=packings(), rate=st.sampled_from([0.0, 0.3]), uses=st.lists(st.booleans(), min_size=4, max_size=4))
def test_other_paths_match_the_reference_with_any_scoring(backend, packing, rate, uses):
    device = device_of(backend)
    scoring = ScoringOptions(
        *(each if used else None for each, used in zip(every_scoring(4, device), uses, strict=True))
    )
    assert max_error(backend, packing.to(device), 4, 8, torch.float32, rate, 2, scoring) < TOLERANCES[torch.float32]


@pytest.mark.parametrize("backend", WITHOUT_TRITON, indirect=True)
def test_other_paths_keep_their_scoring_when_they_save_memory(monkeypatch, backend):
    monkeypatch.setattr(batched, "MAX_SCORES", 9000)
    monkeypatch.setattr(blocks, "MAX_SAVED_WEIGHTS", 0)
    device = device_of(backend)
    error = max_error(backend, TREES.to(device), 4, 32, torch.float32, 0.3, 2, every_scoring(4, device))
    assert error < TOLERANCES[torch.float32]


@needs_triton
@pytest.mark.parallel
@pytest.mark.parametrize(
    ("rows", "size", "dtype", "rate", "fields"),
    [
        ("some rows of trees", 32, torch.float32, 0.3, "scale window cap sinks"),
        ("all rows", 64, HALF, 0.0, "window"),
        ("trees", 64, HALF, 0.0, "window sinks"),  # as gpt-oss
        ("trees", 80, HALF, 0.0, ""),
        ("trees", 96, HALF, 0.0, "window"),  # as Phi-3
        ("trees", 128, HALF, 0.0, "window cap"),
        ("last rows", 192, HALF, 0.0, "scale"),
        ("all rows", 256, HALF, 0.0, ""),  # as Qwen3.5
        ("trees", 256, HALF, 0.0, "scale window cap"),  # as Gemma 2
        ("trees", 512, HALF, 0.0, "scale"),  # as Gemma 4
    ],
    ids=str,
)
def test_kernels_match_the_reference_with_a_models_own_scoring(rows, size, dtype, rate, fields):
    scoring = ScoringOptions(**{field: getattr(every_scoring(4, DEVICE), field) for field in fields.split()})
    assert max_error("fused", PACKINGS[rows].to(DEVICE), 4, size, dtype, rate, 2, scoring) < TOLERANCES[dtype]


@pytest.mark.parametrize("backend", BACKENDS, indirect=True)
@pytest.mark.parametrize("first_query", [0, 5])
def test_transposed_views_with_scores_far_beyond_the_cap_and_extreme_sinks(backend, first_query):
    """transformers holds q, k and v as [heads, rows, size]."""
    device, generator = device_of(backend), torch.Generator().manual_seed(0)
    packing = Packing.of_trees(subtree_ends([0, 1, 1], [6, 30, 9])).for_queries(np.arange(first_query, 45)).to(device)
    q, k, v, d_out = (torch.randn(heads, 45, 32, generator=generator).to(device) for heads in (4, 2, 2, 4))
    q[:, ::7] *= 1000
    q, d_out = q[:, first_query:], d_out[:, first_query:]
    sinks = torch.tensor([-torch.inf, 0, 2, 200], device=device)
    inputs = [x.requires_grad_() for x in (q.transpose(0, 1), k.transpose(0, 1), v.transpose(0, 1), sinks)]
    exact = [x.detach().double().requires_grad_() for x in inputs]
    scoring = every_scoring(4, device)
    out = attention(*inputs[:3], packing, backend=backend, scoring=scoring._replace(sinks=inputs[3]))
    expected = reference_attention(*exact[:3], packing, scoring=scoring._replace(sinks=exact[3]))
    got = [out, *torch.autograd.grad(out, inputs, d_out.transpose(0, 1))]
    wanted = [expected, *torch.autograd.grad(expected, exact, d_out.transpose(0, 1).double())]
    # Float32 holds the products of the large queries only to about 1e-4.
    assert max_relative_error(got, wanted) < 1e-3


@pytest.mark.parametrize(("size", "dtype"), [(24, torch.float16), (256, torch.float32), (32, torch.float64)], ids=str)
def test_heads_that_the_kernels_cannot_take_go_to_the_fall_back(monkeypatch, size, dtype):
    monkeypatch.delattr(launching, "launch")
    error = max_error("fused", TREES.to(DEVICE), 2, size, dtype, 0.0, 2, ScoringOptions(window=20))
    assert error < TOLERANCES.get(dtype, 1e-12)


def test_sinks_get_a_zero_gradient_when_there_are_no_queries():
    q, k = (torch.ones(rows, 2, 32, device=DEVICE, requires_grad=True) for rows in (0, 3))
    sinks = torch.ones(2, device=DEVICE, requires_grad=True)
    packing = Packing.of([3], [0]).for_queries(np.arange(0)).to(DEVICE)
    attention(q, k, k, packing, scoring=ScoringOptions(window=2, sinks=sinks)).sum().backward()
    assert sinks.grad.tolist() == [0, 0]


def test_an_empty_batch_still_gives_every_gradient():
    q, k, v = (torch.zeros(0, 2, 32, dtype=torch.float32, device=DEVICE, requires_grad=True) for _ in range(3))
    attention(q, k, v, Packing.of([], []).to(DEVICE)).sum().backward()
    assert all(x.grad is not None for x in (q, k, v))


@needs_triton
def test_the_start_up_check_passes_working_kernels():
    assert check_fused(DEVICE, 2, 32, torch.float16, 0.1) is None


@needs_triton
def test_the_start_up_check_names_an_unsupported_head_size():
    assert "not 24" in check_fused(DEVICE, 2, 24, torch.float16, 0.0)


@pytest.mark.parametrize("factor", [1.05, torch.nan])
def test_the_start_up_check_catches_wrong_results(monkeypatch, factor):
    monkeypatch.setattr(check, "attention", lambda *args: attention(*args[:6], "batched") * factor)
    assert "differ from the reference" in check_fused(DEVICE, 2, 32, torch.float16, 0.0)


@needs_triton
@pytest.mark.parallel
def test_the_start_up_check_passes_working_kernels_with_every_scoring():
    assert check_fused(DEVICE, 4, 32, torch.float32, 0.0, 2, every_scoring(4, DEVICE)) is None


@pytest.mark.parametrize("ignored", [None, "window", "cap", "sinks"])
def test_the_start_up_check_catches_kernels_that_ignore_part_of_the_scoring(monkeypatch, ignored):
    def forgetful(q, k, v, packing, rate, seed, _backend, scoring):
        if ignored:
            scoring = scoring._replace(**{ignored: scoring.sinks - 100 if ignored == "sinks" else None})
        return attention(q, k, v, packing, rate, seed, "batched", scoring)

    monkeypatch.setattr(check, "attention", forgetful)
    # A real model's window and cap are too large to show on the trial's paths.
    fault = check_fused(DEVICE, 2, 32, HALF, 0.0, 1, ScoringOptions(window=4096, cap=50.0, sinks=torch.zeros(2)))
    assert "differ from the reference" in fault if ignored else fault is None


def test_the_start_up_check_catches_dropout_that_drops_nothing(monkeypatch):
    def scaled_only(q, k, v, packing, rate, *_):
        return attention(q, k, v, packing, backend="batched") / (1 - rate)

    monkeypatch.setattr(check, "attention", scaled_only)
    assert "differ from the reference" in check_fused(DEVICE, 2, 32, torch.float16, 0.1)
