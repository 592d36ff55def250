"""A KV cache in which all candidates of a prompt share one copy of its prefix.

`prefill` runs the prompts' prefixes through the model once. Each `step` then feeds one token for every live candidate,
and returns the logits of its next token. For each layer, the cache holds the keys and the values of two parts:

    prefixes   [prompts, kv heads, longest prefix, head size]     padded; written by `prefill`
    replies    [candidates, kv heads, steps so far, head size]    one entry longer after each `step`

While there is only one candidate, its tokens lengthen its prefix instead, and attention is a single call.
In the thread style a prefix is causal, so what it has in common with a recent one is not fed again: see memory.py.

The model's own rows are packed, as [rows, heads, head size], so attention pads them by prompt and packs the result.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from types import SimpleNamespace
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from megaplato.data.sample import Sample
from megaplato.inference.loading import Loaded
from megaplato.inference.memory import KeysAndValues, Memory, Prefix
from megaplato.inference.search import Hypothesis, Prompt
from megaplato.model.backbone import Backbone, Slots
from megaplato.model.block import Attend
from megaplato.model.dropout import NO_DROPOUT

_SPARE_ROWS = 64  # by which a growing prefix is lengthened at a time
_ROWS_A_PART = {"cpu": 128, "cuda": 2048}  # of a long prefix: about the fewest that keep each device busy


class _Padding:
    """Converts between packed rows and a tensor that has equally many places for each prompt."""

    def __init__(self, counts: list[int], device: torch.device) -> None:
        """`counts` are the rows of each prompt."""
        is_used = torch.arange(max(counts)) < torch.tensor(counts)[:, None]
        self.is_used = is_used[:, None, None].to(device)  # [prompts, 1, 1, places], as an attention mask
        self._indices = tuple(is_used.nonzero().T.to(device))

    def padded(self, rows: Tensor) -> Tensor:
        """From [rows, heads, size] to [prompts, heads, places, size]."""
        padded = rows.new_zeros(len(self.is_used), rows.size(1), self.is_used.size(3), rows.size(2))
        padded.transpose(1, 2)[self._indices] = rows
        return padded

    def packed(self, padded: Tensor) -> Tensor:
        return padded.transpose(1, 2)[self._indices]


def _attention(q: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, is_causal: bool) -> Tensor:
    is_grouped = q.size(1) != keys.size(1)
    return scaled_dot_product_attention(q, keys, values, mask, is_causal=is_causal, enable_gqa=is_grouped)


def _by_group(x: Tensor, other: Tensor) -> Tensor:
    """`x @ other`, where each head of `other` serves a group of the heads of `x`. Both are [batch, heads, ., .]."""
    batch, heads, rows, columns = x.shape
    return (x.reshape(batch, other.size(1), -1, columns) @ other).view(batch, heads, rows, -1)


def _padding_by_device(counts: list[int]) -> Callable[[torch.device], _Padding]:
    """A model's layers may be on several devices. Each gets its copy once."""
    return cache(partial(_Padding, counts))


class KVCache:
    def __init__(self, model: Backbone, prefix_lengths: list[int], openings: Tensor) -> None:
        """An empty cache: use `prefill`. `openings` are the ids of each reply's first token, [5, prompts]."""
        self._model = model
        self._prefix_lengths = prefix_lengths
        self._openings = openings
        self._held = list(range(len(prefix_lengths)))  # the prompts whose prefixes are still in the cache
        self._prefix_padding = _padding_by_device(prefix_lengths)
        self._prefixes: dict[int, KeysAndValues] = {}  # by layer
        self._replies: dict[int, KeysAndValues] = {}
        self._room: dict[int, KeysAndValues] = {}  # what a growing prefix is a view of

    @classmethod
    def prefill(cls, generator: Loaded, prompts: Sequence[Prompt], memory: Memory | None = None) -> Self:
        model, objective = generator.model, generator.objective
        samples = [prompt.sample for prompt in prompts]
        slots = None
        if objective.latents:  # the context sees z, which is why each z is a prompt of its own
            samples = [sample.with_slot(generator.tokenizer.mask) for sample in samples]
            last_rows = torch.tensor([sample.prefix for sample in samples]).cumsum(0) - 1
            slots = Slots(last_rows.to(model.device), objective.latent_vectors(model, [each.z for each in prompts]))
        openings = torch.tensor([[ids[sample.prefix] for ids in sample.ids] for sample in samples]).T
        filled = cls(model, [sample.prefix for sample in samples], openings)
        prefixes = torch.cat([torch.tensor(sample.ids)[:, : sample.prefix] for sample in samples], 1)
        is_causal = samples[0].is_causal
        if memory and is_causal and len(samples) == 1:
            for _ in cls.read_ahead(model, samples[0], memory):  # or the mask would have the square of its length
                pass
            known = memory.recall(prefixes)
            filled._forward(prefixes[:, known.ids.size(1) :], partial(filled._attend_after, known), slots, read_rows=0)
            memory.keep(Prefix(prefixes, dict(filled._prefixes)))
        else:
            filled._forward(prefixes, partial(filled._attend_in_prefixes, is_causal), slots, read_rows=0)
        return filled

    @classmethod
    @torch.inference_mode()
    def read_ahead(cls, model: Backbone, sample: Sample, memory: Memory) -> Iterator[int]:
        """Feeds a long causal prefix in parts, and yields its rows so far after each, so that a server can go on.

        It ends with all but the last part in `memory`, where `prefill` finds them.
        """
        ids, part = torch.tensor(sample.ids)[:, : sample.prefix], _ROWS_A_PART[model.device.type]
        known = memory.recall(ids)
        starts = range(known.ids.size(1), sample.prefix - part, part)
        for start in starts:
            scratch = cls(model, [start + part], ids[:, :0])
            scratch._forward(ids[:, start : start + part], partial(scratch._attend_after, known), None, read_rows=0)
            known = Prefix(ids[:, : start + part], scratch._prefixes)
            yield start + part
        if starts:
            memory.keep(known)

    def step(self, live: Sequence[Hypothesis]) -> Tensor:
        """Feeds each candidate's newest token, and returns the next one's logits, [len(live), vocabulary]."""
        (logits,) = step_together([self], [live])
        return logits

    def _prepare_step(self, live: Sequence[Hypothesis]) -> tuple[Tensor, Attend]:
        """The ids to feed, [5, len(live)], and the attention that adds their keys and values to the cache."""
        self._keep_only(live)
        ids = self._openings[:, [each.prompt for each in live]]
        if written := len(live[0].pieces):
            tokens, _, positions, _, _ = ids
            tokens.copy_(torch.tensor([each.pieces[-1] for each in live]))
            positions += written  # in every sample layout, a response's positions count up
        if len(live) > 1 or self._replies:
            return ids, self._attend_from_replies
        self._prefix_lengths[live[0].prompt] += 1
        self._prefix_padding = _padding_by_device([self._prefix_lengths[live[0].prompt]])
        return ids, self._attend_alone

    def _forward(self, ids: Tensor, attend: Attend, slots: Slots | None, read_rows: int) -> Tensor:
        """The final states of the first `read_rows` rows."""
        model = self._model
        ids = ids.to(model.device)
        _, _, positions, _, _ = ids
        x = model.embed(ids, NO_DROPOUT, slots)
        rows = torch.arange(read_rows, device=model.device)
        return model.transform(x, positions, range(model.spec.layers), SimpleNamespace(attend=attend), rows, NO_DROPOUT)

    def _keep_only(self, live: Sequence[Hypothesis]) -> None:
        """Lets go of finished prompts and candidates, and copies the entries of a beam that has branched."""
        counts = Counter(each.prompt for each in live)
        if len(counts) < len(self._held):
            kept = [place for place, prompt in enumerate(self._held) if prompt in counts]
            self._held = list(counts)
            lengths = [self._prefix_lengths[prompt] for prompt in counts]
            self._prefix_padding = _padding_by_device(lengths)
            for layer, (keys, values) in self._prefixes.items():
                self._prefixes[layer] = KeysAndValues(keys[kept, :, : max(lengths)], values[kept, :, : max(lengths)])
        parents = [each.parent for each in live]
        if self._replies and parents != list(range(len(self._replies[0].keys))):
            for layer, (keys, values) in self._replies.items():
                self._replies[layer] = KeysAndValues(keys[parents], values[parents])
        self._candidate_padding = _padding_by_device(list(counts.values()))

    def _attend_in_prefixes(self, is_causal: bool, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        padding = self._prefix_padding(k.device)
        keys, values = padding.padded(k), padding.padded(v)
        self._prefixes[layer] = KeysAndValues(keys, values)
        if not len(q):  # the last layer is needed for its keys and values alone
            return q
        mask = None if is_causal else padding.is_used  # no real row of a causal prefix looks as far as its padding
        return padding.packed(_attention(padding.padded(q), keys, values, mask, is_causal))

    def _attend_after(self, known: Prefix, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """For the rows of one causal prefix that follow its `known` ones."""
        keys, values = k.transpose(0, 1)[None], v.transpose(0, 1)[None]
        if earlier := known.layers.get(layer):
            keys, values = torch.cat([earlier.keys, keys], 2), torch.cat([earlier.values, values], 2)
        self._prefixes[layer] = KeysAndValues(keys.contiguous(), values.contiguous())
        if not len(q):
            return q
        sees = q.new_ones(len(q), keys.size(2), dtype=torch.bool).tril(known.ids.size(1))
        return _attention(q.transpose(0, 1)[None], keys, values, sees, False)[0].transpose(0, 1)

    def _attend_alone(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """The only candidate's row joins its prefix, which has room to spare so that it is seldom copied."""
        prefix = self._prefixes[layer]
        length = prefix.keys.size(2)
        room = self._room.get(layer, prefix)
        if room.keys.size(2) == length:
            room = self._room[layer] = KeysAndValues(*(pad(each, (0, 0, 0, _SPARE_ROWS)) for each in prefix))
        room.keys[:, :, length] = k
        room.values[:, :, length] = v
        keys, values = room.keys.narrow(2, 0, length + 1), room.values.narrow(2, 0, length + 1)
        self._prefixes[layer] = KeysAndValues(keys, values)
        # The heads that share a head of keys are taken as its several queries.
        return scaled_dot_product_attention(q.unflatten(1, (keys.size(1), -1)), keys, values).flatten(1, 2)

    def _attend_from_replies(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Each candidate's one query attends to its prompt's prefix and to its own reply, under a single softmax."""
        reply = KeysAndValues(k[:, :, None], v[:, :, None])
        if earlier := self._replies.get(layer):
            reply = KeysAndValues(
                torch.cat([earlier.keys, reply.keys], 2), torch.cat([earlier.values, reply.values], 2)
            )
        self._replies[layer] = reply
        prefix = self._prefixes[layer]
        candidates = self._candidate_padding(q.device)
        is_padding = ~self._prefix_padding(q.device).is_used

        q = q.float() * q.size(2) ** -0.5  # half precision cannot hold large scores
        # Against a prefix, all its candidates' queries are the rows of one product.
        prefix_scores = _by_group(candidates.padded(q), prefix.keys.float().mT).masked_fill_(is_padding, -torch.inf)
        prefix_scores = candidates.packed(prefix_scores)
        groups = reply.keys.size(1), -1
        reply_scores = (q.unflatten(1, groups)[:, :, :, None] * reply.keys[:, :, None]).sum(4).flatten(1, 2)
        weights = torch.cat([prefix_scores, reply_scores], 2).softmax(2).to(v.dtype)
        prefix_weights, reply_weights = weights.split([prefix.keys.size(2), reply.keys.size(2)], 2)
        from_prefix = candidates.packed(_by_group(candidates.padded(prefix_weights), prefix.values))
        from_reply = (reply_weights.unflatten(1, groups)[..., None] * reply.values[:, :, None]).sum(3)
        return from_prefix + from_reply.flatten(1, 2)


def step_together(caches: Sequence[KVCache], live: Sequence[Sequence[Hypothesis]]) -> Sequence[Tensor]:
    """A `step` of each cache, with its own `live` candidates, in one pass through their model. Each attends alone."""
    ids, attentions = zip(*(each._prepare_step(own) for each, own in zip(caches, live, strict=True)), strict=True)
    counts = [len(own) for own in live]

    def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        shares = zip(attentions, q.split(counts), k.split(counts), v.split(counts), strict=True)
        return torch.cat([attention(layer, *share) for attention, *share in shares])

    states = caches[0]._forward(torch.cat(ids, 1), attend, None, read_rows=sum(counts))
    return caches[0]._model.logits(states).split(counts)
