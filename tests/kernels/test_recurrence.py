"""The convolution and the gated delta rule over trees, against a loop over the tokens."""

import numpy as np
import pytest
import torch
from kernel_devices import CPU, DEVICE
from torch.nn.functional import normalize

from megaplato_kernels.attention.packing import Packing
from megaplato_kernels.recurrence import continue_delta_rule, delta_rule, tree_convolution, tree_delta_rule
from megaplato_kernels.recurrence.ancestry import parents_of
from megaplato_kernels.recurrence.chunks import SIZE, TreeChunks


def random_parents(seed, rows, branching):
    """A forest that lies depth first. With the chance `branching`, a row starts a branch or a tree."""
    generator, path, parents = np.random.default_rng(seed), [-1], []
    for row in range(rows):
        if generator.random() < branching:
            del path[max(1, len(path) - generator.geometric(branching / 0.7 if branching > 0.1 else 0.04)) :]
        parents.append(path[-1])
        path.append(row)
    return parents


def packing_of(parents):
    ends = np.arange(len(parents)) + 1
    for row, parent in reversed(list(enumerate(parents))):
        if parent >= 0:
            ends[parent] = max(ends[parent], ends[row])
    return Packing.of_trees(ends)


def path_to(row, parents):
    return [] if row < 0 else [*path_to(parents[row], parents), row]


FORESTS = {
    "one row": [-1],
    "one full piece": list(range(-1, 63)),
    "a path": list(range(-1, 128)),
    "a star": [-1] + [0] * 150,
    "lone rows": [-1] * 70,
    "long branches": random_parents(0, 400, 0.03),
    "short branches": random_parents(1, 300, 0.3),
}


def reference_delta_rule(q, k, v, log_decay, beta, parents):
    states, outputs = {-1: v.new_zeros(v.size(1), k.size(2), v.size(2))}, []
    for row, parent in enumerate(parents):
        state = states[parent] * log_decay[row].exp()[:, None, None]
        update = beta[row][:, None, None] * (v[row][:, None] - k[row][:, None] @ state)
        states[row] = state + k[row][:, :, None] * update
        outputs.append((q[row][:, None] @ states[row])[:, 0])
    return torch.stack(outputs)


def reference_convolution(x, weight, parents):
    paths = [path_to(row, parents)[-weight.size(1) :] for row in range(len(parents))]
    return torch.stack([(x[path] * weight.T[-len(path) :]).sum(0) for path in paths])


def delta_inputs(rows):
    """The decays are weak, so that a state that is wrongly passed on still shows many rows later."""
    torch.manual_seed(0)
    q, k = normalize(torch.randn(2, rows, 3, 16), dim=3)
    return [q, k, torch.randn(rows, 3, 5), -0.03 * torch.rand(rows, 3), torch.rand(rows, 3)]


def with_gradients(function, inputs, structure, device, dtype):
    inputs = [each.to(device, dtype).requires_grad_() for each in map(torch.clone, inputs)]
    out = function(*inputs, structure)
    weights = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out)
    return [each.cpu().double() for each in (out, *torch.autograd.grad(out, inputs, weights))]


def assert_agree(function, reference, inputs, parents):
    found = with_gradients(function, inputs, packing_of(parents), DEVICE, torch.float32)
    expected = with_gradients(reference, inputs, parents, CPU, torch.float64)
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=2e-5)


@pytest.mark.parametrize("forest", FORESTS)
def test_the_delta_rule_equals_a_loop(forest):
    assert_agree(tree_delta_rule, reference_delta_rule, delta_inputs(len(FORESTS[forest])), FORESTS[forest])


def test_strong_decays_among_weak_ones_lose_nothing(monkeypatch):
    monkeypatch.setattr(delta_rule, "MAX_SLOTS", 1)  # which also takes the heads one at a time
    parents = FORESTS["short branches"]
    inputs = delta_inputs(len(parents))
    inputs[3][::7], inputs[3][::11], inputs[3][::50] = -90, -1e4, -torch.inf
    assert_agree(tree_delta_rule, reference_delta_rule, inputs, parents)


@pytest.mark.parametrize(
    ("forest", "taps"), [("one row", 4), ("a star", 1), ("long branches", 7), ("short branches", 4)]
)
def test_the_convolution_equals_a_loop(forest, taps):
    torch.manual_seed(0)
    inputs = torch.randn(len(FORESTS[forest]), 6), torch.randn(6, taps)
    assert_agree(tree_convolution, reference_convolution, inputs, FORESTS[forest])


@pytest.mark.parametrize("forest", ["long branches", "short branches"])
def test_only_a_rows_path_gets_any_gradient(forest):
    parents = FORESTS[forest]
    inputs = [each.to(DEVICE).requires_grad_() for each in delta_inputs(len(parents))]
    out = tree_delta_rule(*inputs, packing_of(parents))
    for row in range(5, len(parents), 42):
        gradients = torch.autograd.grad(out[row].sum(), inputs, retain_graph=True)
        reached = torch.cat([each.flatten(1) for each in gradients], 1).any(1)
        assert reached.nonzero()[:, 0].tolist() == path_to(row, parents)


def test_half_precision_is_rounded_once_and_only_the_inputs_are_kept():
    packing = packing_of(FORESTS["long branches"])
    inputs = [each.to(DEVICE, torch.float16).requires_grad_() for each in delta_inputs(400)]
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: kept.append(each.numel()), lambda _: None):
        out = tree_delta_rule(*inputs, packing)
    assert sum(kept) <= sum(each.numel() for each in inputs)
    assert torch.equal(out, tree_delta_rule(*(each.float() for each in inputs), packing).half())


def test_no_rows_still_give_every_gradient():
    inputs, packing = [each.requires_grad_() for each in delta_inputs(0)], Packing.of([], [])
    weight = torch.ones(5, 4, requires_grad=True)
    out = tree_convolution(tree_delta_rule(*inputs, packing)[:, 0], weight, packing)
    assert not any(each.any() for each in torch.autograd.grad(out.sum(), [*inputs, weight]))


@pytest.mark.parametrize("branching", [0, 0.03, 0.3, 0.6])
def test_pieces_are_at_least_half_full(branching):
    pieces = TreeChunks.of(packing_of(random_parents(2, 3000, branching)), CPU)
    counts = (pieces.slots // SIZE).bincount().sort().values
    assert len(counts) == sum(pieces.levels)
    assert counts[1] >= SIZE // 2


def test_causal_samples_are_paths_and_other_masks_are_refused():
    assert parents_of(Packing.of([3, 1, 2], [0, 0, 1])).tolist() == [-1, 0, 1, -1, -1, 4]
    for packing in Packing.of([3], [2]), Packing.of([3], [0]).for_queries(np.array([2])):
        with pytest.raises(ValueError, match="causal"):
            parents_of(packing)


def test_paths_go_on_from_their_states():
    """In parts of a row, of less than a piece and of several pieces."""
    parents = [*range(-1, 139), -1, *range(140, 279)]
    inputs, state, outputs = delta_inputs(280), None, []
    paths = [each.to(DEVICE).view(2, 140, 3, -1).transpose(1, 2) for each in inputs]
    for part in zip(*(each.split([1, 7, 1, 129, 2], 2) for each in paths), strict=True):
        out, state = continue_delta_rule(state, *part)
        outputs.append(out.cpu())
    found = torch.cat(outputs, 2).transpose(1, 2).flatten(0, 1)
    torch.testing.assert_close(found, reference_delta_rule(*inputs, parents), atol=2e-5, rtol=2e-5)
