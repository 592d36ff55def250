"""The gated delta rule of Gated DeltaNet, along each token's path from its root.

Each head has a state S, [key size, value size], which is zero above a root. Each token updates its parent's state:

    S = exp(log_decay) S        u = beta (v - S^T k)        S = S + k u^T        out = S^T q

Take a chunk that starts from the state S0. Let d(i) be the decay from there to its token i. Let D(i, j) be the decay
from token j to token i if j is i or an ancestor of it, and 0 otherwise. Then the state after token i is

    S(i) = d(i) S0 + sum over j of D(i, j) k(j) u(j)^T

and the chunk's u solve one triangular system, whose matrix does not depend on S0:

    u(i) + beta(i) sum over j < i of D(i, j) (k(i) . k(j)) u(j) = beta(i) (v(i) - d(i) S0^T k(i))

So all chunks are solved at once. Only passing the states on is a loop, with one iteration for each level of chunks.
"""

from functools import partial

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ..attention.packing import Packing
from .chunks import SIZE, TreeChunks

MAX_SLOTS = 2**17  # slots x heads that are computed at once. It bounds the memory of the backward pass
_MIN_LOG_DECAY = -200.0  # Its exponential is already 0, and an infinite one would make NaN of the masks' zeros.


def tree_delta_rule(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, packing: Packing) -> Tensor:
    """Applies the gated delta rule to packed trees.

    `q` and `k` are [tokens, heads, key size], already normalised and scaled. `log_decay` and `beta` are [tokens,
    heads]. `v` and the result are [tokens, heads, value size], in one dtype. The arithmetic is in float32. Only the
    inputs are saved for the backward pass, which recomputes the rest.
    """
    inputs = q, k, v, log_decay, beta
    if not len(v):  # The empty result must still depend on the inputs: ZeRO needs every gradient from every replica.
        return v + sum(each.sum() for each in inputs)
    if (plan := ("chunks", v.device)) not in packing.plans:
        packing.plans[plan] = TreeChunks.of(packing, v.device)
    chunks = packing.plans[plan]
    run = partial(_all_chunks, chunks)
    if torch.is_grad_enabled():
        run = partial(checkpoint, run, use_reentrant=False, preserve_rng_state=False)
    heads = max(1, MAX_SLOTS // len(chunks.indices))
    return torch.cat([run(*some) for some in zip(*(each.split(heads, 1) for each in inputs), strict=True)], 1)


def continue_delta_rule(
    state: Tensor | None, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    """Applies the gated delta rule to a batch of paths in decoding. Returns the output and the last state.

    `state` is [paths, heads, key size, value size], or None to start from zero. The other tensors are [paths, heads,
    tokens, size], where `log_decay` and `beta` have a size of 1.
    """
    if state is None:
        state = v.new_zeros(*k.shape[:2], k.size(3), v.size(3), dtype=torch.float32)
    outputs = []
    for chunk in zip(*(each.split(SIZE, 2) for each in (q, k, v, log_decay, beta)), strict=True):
        out, state = (_one_token if chunk[0].size(2) == 1 else _one_chunk)(state, *(each.float() for each in chunk))
        outputs.append(out.to(v.dtype))
    return torch.cat(outputs, 2), state


def _one_token(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    state = state * log_decay.exp()
    state.addcmul_(k.mT, beta * (v - k @ state))
    return q @ state, state


def _one_chunk(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    from_entry, between = _decays(q.new_ones(q.size(2), q.size(2), dtype=torch.bool).tril_(), log_decay)
    updates = _inverse(k, beta, between) @ (v - from_entry * (k @ state))
    out = from_entry * (q @ state) + (between * (q @ k.mT)) @ updates
    return out, ((k.mT * between[:, :, -1:]) @ updates).addcmul_(from_entry[:, :, -1:], state)


def _all_chunks(chunks: TreeChunks, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
    dtype = v.dtype
    q, k, v = (_to_chunks(chunks, each) for each in (q, k, v))
    log_decay, beta = (_to_chunks(chunks, each[..., None]) for each in (log_decay, beta))
    from_entry, between = _decays(chunks.visible[:, None], log_decay)

    # A chunk's u are `fresh - recalled @ S0`.
    inverse = _inverse(k, beta, between)
    fresh, recalled = inverse @ v, (inverse * from_entry.mT) @ k

    # Its S0 is `kept * S0 + written @ u`, where those S0 and u are of the chunk that has its entry.
    kept = _from_chunks(from_entry, chunks.entries)[..., None]
    written = k.index_select(0, chunks.entries // SIZE).mT * _from_chunks(between, chunks.entries)[:, :, None]

    roots, *later = chunks.levels
    states, updates = [v.new_zeros(roots, v.size(1), k.size(3), v.size(3))], [fresh[:roots]]
    by_level = (each.split(later) for each in (chunks.sources, kept, written, fresh[roots:], recalled[roots:]))
    for sources, own_kept, own_written, own_fresh, own_recalled in zip(*by_level, strict=True):
        state, update = states[-1].index_select(0, sources), updates[-1].index_select(0, sources)
        states.append((own_written @ update).addcmul(own_kept, state))
        updates.append(own_fresh - own_recalled @ states[-1])

    out = from_entry * (q @ torch.cat(states)) + (between * (q @ k.mT)) @ torch.cat(updates)
    return _from_chunks(out.to(dtype), chunks.slots)


def _decays(visible: Tensor, log_decay: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the decays d, [chunks, heads, SIZE, 1], and D, [chunks, heads, SIZE, SIZE].

    Each exponent is the sum of its own terms. A difference of two long sums would lose the digits of a weak decay.
    """
    on_path = visible * log_decay.clamp(min=_MIN_LOG_DECAY).mT
    return on_path.sum(3, keepdim=True).exp(), (on_path @ visible.tril(-1).float()).exp() * visible


def _inverse(k: Tensor, beta: Tensor, between: Tensor) -> Tensor:
    """Returns the matrix that takes each v(i) - d(i) S0^T k(i) of a chunk to its u."""
    overlaps = beta * between * (k @ k.mT)  # of which the solver reads only what lies below the diagonal
    identity = torch.eye(k.size(2), device=k.device).expand_as(overlaps)
    return torch.linalg.solve_triangular(overlaps, identity, upper=False, unitriangular=True) * beta.mT


def _to_chunks(chunks: TreeChunks, x: Tensor) -> Tensor:
    """Gathers [tokens, heads, size] into [chunks, heads, SIZE, size], in float32."""
    return x.index_select(0, chunks.indices).unflatten(0, (-1, SIZE)).transpose(1, 2).float().contiguous()


def _from_chunks(x: Tensor, slots: Tensor) -> Tensor:
    """Selects `slots` from [chunks, heads, SIZE, size], as [slots, heads, size]."""
    return x.transpose(1, 2).flatten(0, 1).index_select(0, slots)
