"""Decoding's attention, in C and in PyTorch, against the dense reference on each row's own path."""

import numpy as np
import pytest
import torch

from fixtures import DEVICE
from megaplato_kernels import cached_attention
from megaplato_kernels.attention.packing import Packing
from megaplato_kernels.attention.reference import reference_attention
from megaplato_kernels.attention.scoring import PLAIN, ScoringOptions
from megaplato_kernels.backends import max_relative_error
from megaplato_kernels.cached_attention import CachedAttention, PromptRows
from megaplato_kernels.linear import has_avx2
from megaplato_kernels.vector import kernels

SLOTS = 900
needs_c = pytest.mark.skipif(not (has_avx2() and kernels("cached_attention", torch.float32)), reason="no C kernel")


def prompts_in_scattered_slots():
    """A causal prefix after its known rows, one that attends both ways, and steps of many candidates and of one."""
    order = iter(np.random.default_rng(0).permutation(SLOTS))

    def slots(*shape):
        return np.fromiter(order, np.int64, count=np.prod(shape)).reshape(shape)

    causal, both_ways, many, one = slots(90), slots(5), slots(35, 9), slots(1, 1)
    many[1, :-1] = many[0, :-1]  # a beam that has just branched
    return [
        PromptRows(causal[69:], causal, np.arange(70, 91), slots(21, 0)),
        PromptRows(both_ways, both_ways, np.full(5, 5), slots(5, 0)),
        PromptRows(many[:, -1], slots(300), np.full(35, 300), many),
        PromptRows(one[:, -1], causal[:7], np.full(1, 7), one),
    ]


def paths_of(prompts):
    return [[*each.prefix[:reach], *reply] for each in prompts for reach, reply in zip(*each[2:], strict=True)]


def tensors(prompts, heads, kv_heads, size, dtype, device):
    """Returns a cache, q, k and v. The cache has NaN in every slot that is unused, or is yet to be written."""
    draws, written = torch.Generator().manual_seed(0), np.concatenate([each.written for each in prompts])
    cache = torch.full((2, kv_heads, SLOTS, size), torch.nan)
    known = sorted({slot for path in paths_of(prompts) for slot in path} - {*written})
    cache[:, :, known] = torch.randn(2, kv_heads, len(known), size, generator=draws)
    inputs = (torch.randn(len(written), count, size, generator=draws) for count in (heads, kv_heads, kv_heads))
    return [each.to(device, dtype) for each in (cache, *inputs)]


@pytest.mark.parametrize("path", [pytest.param("c", marks=needs_c), "blocks", "small blocks"])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "scoring", "dtype"),
    [
        (6, 2, 64, PLAIN, torch.float32),
        (2, 2, 80, ScoringOptions(0.3, window=6), torch.float32),
        (10, 2, 16, ScoringOptions(window=40, cap=2.0), torch.float32),
        (4, 2, 32, ScoringOptions(window=75, sinks=torch.arange(4.0)), torch.float32),
        (6, 2, 64, PLAIN, torch.bfloat16),
    ],
)
def test_each_row_attends_to_its_own_path(path, heads, kv_heads, size, scoring, dtype, monkeypatch):
    device = "cpu" if path == "c" else DEVICE
    if path != "c":
        monkeypatch.setattr(cached_attention, "kernels", lambda *_: None)
    if path == "small blocks":
        monkeypatch.setattr(cached_attention, "_MAX_ELEMENTS", 2000)
    scoring = scoring._replace(sinks=None if scoring.sinks is None else scoring.sinks.to(device))
    prompts = prompts_in_scattered_slots()
    cache, q, k, v = tensors(prompts, heads, kv_heads, size, dtype, device)
    found = CachedAttention(prompts)(cache, q, k, v, scoring)

    written = np.concatenate([each.written for each in prompts])
    assert torch.equal(cache[:, :, written].transpose(1, 2), torch.stack([k, v]))
    expected = []
    for query, slots in zip(q.double(), paths_of(prompts), strict=True):
        last = Packing.of([len(slots)], [0]).for_queries(np.array([len(slots) - 1]))
        keys, values = cache[:, :, slots].double().transpose(1, 2)
        expected.append(reference_attention(query[None], keys, values, last, scoring=scoring))
    assert max_relative_error([found], [torch.cat(expected)]) < (1e-5 if dtype == torch.float32 else 2e-2)


@needs_c
@pytest.mark.parametrize("scoring", [PLAIN, ScoringOptions(window=50, cap=3.0)])
def test_in_c_a_row_has_the_same_bits_in_a_prefix_as_in_a_step(scoring):
    prompts = prompts_in_scattered_slots()
    cache, q, k, v = tensors(prompts, 6, 2, 64, torch.float32, "cpu")
    together = CachedAttention(prompts)(cache, q, k, v, scoring)
    for row, path in enumerate(map(np.array, paths_of(prompts)[:21])):
        step = CachedAttention([PromptRows(path[-1:], path[:33], np.array([33]), path[None, 33:])])
        assert torch.equal(step(cache, q[row, None], k[row, None], v[row, None], scoring)[0], together[row])
