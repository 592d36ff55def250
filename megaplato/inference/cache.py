"""Logits from a KV cache in which all candidates of a prompt share one copy of its prefix."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache, partial

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from megaplato.inference.search import Hypothesis, Prompt
from megaplato.model.block import Attend
from megaplato.model.dropout import NO_DROPOUT
from megaplato.model.transformer import Transformer


class _Places:
    """Where rows lie when those of each prompt are padded to the same number."""

    def __init__(self, counts: list[int], device: torch.device) -> None:
        is_used = torch.arange(max(counts)) < torch.tensor(counts)[:, None]
        self.is_used = is_used[:, None, None].to(device)
        self._indices = tuple(is_used.nonzero().T.to(device))

    def padded(self, rows: Tensor) -> Tensor:
        """From [rows, heads, size] to [prompts, heads, places, size]."""
        padded = rows.new_zeros(len(self.is_used), rows.size(1), self.is_used.size(3), rows.size(2))
        padded.transpose(1, 2)[self._indices] = rows
        return padded

    def packed(self, padded: Tensor) -> Tensor:
        return padded.transpose(1, 2)[self._indices]


def _places(counts: list[int]) -> Callable[[torch.device], _Places]:
    """Made once for each device that has layers."""
    return cache(partial(_Places, counts))


class CachedLogits:
    """A layer's prefixes are [prompts, heads, longest, size], and its replies are [rows, heads, steps, size]."""

    def __init__(self, model: Transformer, prompts: Sequence[Prompt], mask: int) -> None:
        self._model, self._held = model, list(range(len(prompts)))
        self._prefixes: dict[int, tuple[Tensor, Tensor]] = {}
        self._replies: dict[int, tuple[Tensor, Tensor]] = {}
        samples = [sample if z is None else sample.with_slot(mask) for sample, z, _ in prompts]
        self._openings = torch.tensor([[row[sample.prefix] for row in sample.rows] for sample in samples]).T
        lengths = torch.tensor([sample.prefix for sample in samples])
        self._lengths: list[int] = lengths.tolist()
        self._context_places = _places(self._lengths)
        slots = None
        if model.spec.objective.has_latent:  # the context sees z, so each z needs a prefix of its own
            slots = (lengths.cumsum(0) - 1).to(model.device), model.latents.weight[[prompt.z for prompt in prompts]]
        ids = torch.cat([torch.tensor(sample.rows)[:, : sample.prefix] for sample in samples], 1)
        self._states(ids, self._attend_in_prefixes, 0, slots)

    def __call__(self, live: Sequence[Hypothesis]) -> Tensor:
        self._follow(live)
        ids, step = self._openings[:, [each.prompt for each in live]], len(live[0].pieces)
        if step:
            ids[0] = torch.tensor([each.pieces[-1] for each in live])
            ids[2] += step  # in every layout, a response's positions count up
        return self._model.logits(self._states(ids, self._attend_from_replies, len(live)))

    def _states(self, ids: Tensor, attend: Attend, rows: int, slots: tuple[Tensor, Tensor] | None = None) -> Tensor:
        model = self._model
        x = model.embed(ids.to(model.device), NO_DROPOUT, slots)
        return model.transform(x, range(model.spec.layers), attend, torch.arange(rows, device=model.device), NO_DROPOUT)

    def _follow(self, live: Sequence[Hypothesis]) -> None:
        """Lets go of finished candidates and prompts, and reorders beams."""
        counts, parents = Counter(each.prompt for each in live), [each.parent for each in live]
        if len(counts) < len(self._held):
            kept = [place for place, prompt in enumerate(self._held) if prompt in counts]
            self._held, lengths = list(counts), [self._lengths[prompt] for prompt in counts]
            self._context_places, end = _places(lengths), max(lengths)
            self._prefixes = {layer: (k[kept, :, :end], v[kept, :, :end]) for layer, (k, v) in self._prefixes.items()}
        if self._replies and parents != list(range(len(self._replies[0][0]))):
            self._replies = {layer: (k[parents], v[parents]) for layer, (k, v) in self._replies.items()}
        self._live_places = _places(list(counts.values()))

    def _attend_in_prefixes(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        places = self._context_places(k.device)
        keys, values = self._prefixes[layer] = places.padded(k), places.padded(v)
        if not len(q):  # the last layer is needed for its keys and values alone
            return q
        return places.packed(scaled_dot_product_attention(places.padded(q), keys, values, places.is_used))

    def _attend_from_replies(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """One softmax over two parts. Against a prefix, its candidates' queries are the rows of one product."""
        keys, values = k[:, :, None], v[:, :, None]
        if earlier := self._replies.get(layer):
            keys, values = torch.cat([earlier[0], keys], 2), torch.cat([earlier[1], values], 2)
        self._replies[layer] = keys, values
        (prefix_keys, prefix_values), q = self._prefixes[layer], q * q.size(2) ** -0.5
        live, is_real = self._live_places(q.device), self._context_places(q.device).is_used
        scores = live.packed((live.padded(q) @ prefix_keys.mT).masked_fill_(~is_real, -torch.inf))
        weights = torch.cat([scores, (q[:, :, None] * keys).sum(3)], 2).float().softmax(2).to(q.dtype)
        shared, own = weights.split([prefix_keys.size(2), keys.size(2)], 2)
        return live.packed(live.padded(shared) @ prefix_values) + (own[..., None] * values).sum(2)
