"""Logits from a KV cache in which all candidates of a prompt share one copy of its prefix."""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from megaplato.inference.search import Hypothesis, Prompt
from megaplato.model.block import Attend
from megaplato.model.dropout import NO_DROPOUT
from megaplato.model.transformer import Transformer


class CachedLogits:
    """A layer's prefixes are [prompts, heads, longest, size], and its replies are [rows, heads, steps, size]."""

    def __init__(self, model: Transformer, prompts: Sequence[Prompt], mask: int) -> None:
        self._model, self._held = model, list(range(len(prompts)))
        self._prefixes: dict[int, tuple[Tensor, Tensor]] = {}
        self._replies: dict[int, tuple[Tensor, Tensor]] = {}
        samples = [sample if z is None else sample.with_slot(mask) for sample, z, _ in prompts]
        self._openings = torch.tensor([[row[sample.prefix] for row in sample.rows] for sample in samples]).T
        lengths = torch.tensor([sample.prefix for sample in samples])
        self._is_real = torch.arange(int(lengths.max())) < lengths[:, None]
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
            self._prefixes = {layer: (k[kept], v[kept]) for layer, (k, v) in self._prefixes.items()}
            self._is_real, self._held = self._is_real[kept], list(counts)
        if self._replies and parents != list(range(len(self._replies[0][0]))):
            self._replies = {layer: (k[parents], v[parents]) for layer, (k, v) in self._replies.items()}
        self._is_live = torch.arange(max(counts.values())) < torch.tensor(list(counts.values()))[:, None]

    def _attend_in_prefixes(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        keys, values = self._prefixes[layer] = _padded(k, self._is_real), _padded(v, self._is_real)
        if not len(q):  # the last layer is needed for its keys and values alone
            return q
        sees = self._is_real[:, None, None].to(q.device)
        return _packed(scaled_dot_product_attention(_padded(q, self._is_real), keys, values, sees), self._is_real)

    def _attend_from_replies(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """One softmax over two parts. Against a prefix, its candidates' queries are the rows of one product."""
        keys, values = k[:, :, None], v[:, :, None]
        if earlier := self._replies.get(layer):
            keys, values = torch.cat([earlier[0], keys], 2), torch.cat([earlier[1], values], 2)
        self._replies[layer] = keys, values
        (prefix_keys, prefix_values), q = self._prefixes[layer], q * q.size(2) ** -0.5
        scores = _padded(q, self._is_live) @ prefix_keys.mT
        scores.masked_fill_(~self._is_real[:, None, None].to(q.device), -torch.inf)
        scores = torch.cat([_packed(scores, self._is_live), (q[:, :, None] * keys).sum(3)], 2)
        shared, own = scores.float().softmax(2).to(q.dtype).split([prefix_keys.size(2), keys.size(2)], 2)
        return _packed(_padded(shared, self._is_live) @ prefix_values, self._is_live) + (own[..., None] * values).sum(2)


def _padded(rows: Tensor, is_used: Tensor) -> Tensor:
    """From [rows, heads, size] to [prompts, heads, places, size]."""
    padded = rows.new_zeros(len(is_used), rows.size(1), is_used.size(1), rows.size(2))
    padded.transpose(1, 2)[is_used] = rows
    return padded


def _packed(padded: Tensor, is_used: Tensor) -> Tensor:
    return padded.transpose(1, 2)[is_used]
