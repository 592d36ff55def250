"""The keys and values of a cache, of which all candidates of a prompt share one copy of its prefix.

For each site of attention, it holds the keys and the values of two parts:

    prefixes   [prompts, kv heads, longest prefix, head size]     padded
    replies    [candidates, kv heads, steps so far, head size]    one entry longer after each step

While there is only one candidate, its tokens lengthen its prefix instead, and attention is a single call.
A prefix keeps even the keys that have left a window, so that a later prompt can share any beginning of it.

Every method whose name begins with `attend` is a `Mixer.attend`, for one kind of pass.
"""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from megaplato.inference.attention import (
    attention,
    by_group,
    capped,
    causal_attention,
    is_plain_softmax,
    scaled,
    softmax,
)
from megaplato.inference.memory import KeysAndValues
from megaplato.inference.padding import padding_by_device
from megaplato.inference.search import Hypothesis
from megaplato_kernels.attention.scoring import Scoring

_SPARE_ROWS = 64  # by which a growing prefix is lengthened at a time


class AttentionCache:
    def __init__(self, prefix_lengths: list[int], known: dict[int, KeysAndValues]) -> None:
        """`known` has the first rows of a single prefix, if they have been fed before."""
        self.prefixes = dict(known)  # by site
        self._replies: dict[int, KeysAndValues] = {}
        self._room: dict[int, KeysAndValues] = {}  # what a growing prefix is a view of
        self._prefix_lengths = list(prefix_lengths)
        self._prefix_padding = padding_by_device(prefix_lengths)
        self._held = list(range(len(prefix_lengths)))  # the prompts whose prefixes are still in the cache
        self._is_alone = True  # whether every step so far has had a single candidate

    def attend_in_prefixes(
        self, is_causal: bool, site: int, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring
    ) -> Tensor:
        padding = self._prefix_padding(k.device)
        keys, values = self.prefixes[site] = KeysAndValues(padding.padded(k), padding.padded(v))
        if not len(q):  # the last layer is needed for its keys and values alone
            return q
        if is_causal:  # no real row looks as far as its padding
            return padding.packed(causal_attention(padding.padded(q), keys, values, scoring))
        return padding.packed(attention(padding.padded(q), keys, values, padding.is_used, scoring))

    def attend_after_known(self, site: int, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
        """For the rows of one causal prefix that follow its known ones."""
        keys, values = k.transpose(0, 1)[None], v.transpose(0, 1)[None]
        if earlier := self.prefixes.get(site):
            keys, values = torch.cat([earlier.keys, keys], 2), torch.cat([earlier.values, values], 2)
        self.prefixes[site] = KeysAndValues(keys.contiguous(), values.contiguous())
        if not len(q):
            return q
        return causal_attention(q.transpose(0, 1)[None], keys, values, scoring)[0].transpose(0, 1)

    def prepare_step(self, live: Sequence[Hypothesis]) -> None:
        """Lets go of finished prompts and candidates, and copies the entries of a beam that has branched."""
        counts = Counter(each.prompt for each in live)
        if len(counts) < len(self._held):
            kept = [place for place, prompt in enumerate(self._held) if prompt in counts]
            self._held = list(counts)
            lengths = [self._prefix_lengths[prompt] for prompt in counts]
            self._prefix_padding = padding_by_device(lengths)
            for site, (keys, values) in self.prefixes.items():
                self.prefixes[site] = KeysAndValues(keys[kept, :, : max(lengths)], values[kept, :, : max(lengths)])
        parents = [each.parent for each in live]
        if self._replies and parents != list(range(len(next(iter(self._replies.values())).keys))):
            for site, (keys, values) in self._replies.items():
                self._replies[site] = KeysAndValues(keys[parents], values[parents])
        self._candidate_padding = padding_by_device(list(counts.values()))
        self._is_alone &= len(live) == 1
        if self._is_alone:
            self._prefix_lengths[live[0].prompt] += 1
            self._prefix_padding = padding_by_device([self._prefix_lengths[live[0].prompt]])

    def attend_in_step(self, site: int, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
        """For one row of each live candidate."""
        return (self._attend_alone if self._is_alone else self._attend_from_replies)(site, q, k, v, scoring)

    def _attend_alone(self, site: int, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
        """The only candidate's row joins its prefix, which has room to spare so that it is seldom copied."""
        prefix = self.prefixes[site]
        length = prefix.keys.size(2)
        room = self._room.get(site, prefix)
        if room.keys.size(2) == length:
            room = self._room[site] = KeysAndValues(*(pad(each, (0, 0, 0, _SPARE_ROWS)) for each in prefix))
        room.keys[:, :, length] = k
        room.values[:, :, length] = v
        prefix = KeysAndValues(room.keys.narrow(2, 0, length + 1), room.values.narrow(2, 0, length + 1))
        self.prefixes[site] = prefix
        keys, values = _within_window(prefix, scoring)
        # If no head has a sink of its own, those that share a head of keys are taken as its several queries.
        q = q.unflatten(1, (keys.size(1), -1)) if is_plain_softmax(scoring) else q[:, :, None]
        return attention(q, keys, values, None, scoring).flatten(1, 2)

    def _attend_from_replies(self, site: int, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
        """Each candidate's one query attends to its prompt's prefix and to its own reply, under a single softmax."""
        reply = KeysAndValues(k[:, :, None], v[:, :, None])
        if earlier := self._replies.get(site):
            reply = KeysAndValues(
                torch.cat([earlier.keys, reply.keys], 2), torch.cat([earlier.values, reply.values], 2)
            )
        reply = self._replies[site] = _within_window(reply, scoring)
        prefix = self.prefixes[site]
        candidates = self._candidate_padding(q.device)
        sees = self._prefix_padding(q.device).is_used
        if scoring.window:  # the prefix has what the reply leaves of it
            rows_to_end = sees.flip(3).cumsum(3).flip(3)
            sees = sees & (rows_to_end <= scoring.window - reply.keys.size(2))

        q = scaled(q, scoring)
        # Against a prefix, all its candidates' queries are the rows of one product.
        prefix_scores = capped(by_group(candidates.padded(q), prefix.keys.float().mT), scoring)
        prefix_scores = candidates.packed(prefix_scores.masked_fill_(~sees, -torch.inf))
        groups = reply.keys.size(1), -1
        reply_scores = (q.unflatten(1, groups)[:, :, :, None] * reply.keys[:, :, None]).sum(4).flatten(1, 2)
        weights = softmax(torch.cat([prefix_scores, capped(reply_scores, scoring)], 2), scoring).to(v.dtype)
        prefix_weights, reply_weights = weights.split([prefix.keys.size(2), reply.keys.size(2)], 2)
        from_prefix = candidates.packed(by_group(candidates.padded(prefix_weights), prefix.values))
        from_reply = (reply_weights.unflatten(1, groups)[..., None] * reply.values[:, :, None]).sum(3)
        return from_prefix + from_reply.flatten(1, 2)


def _within_window(entries: KeysAndValues, scoring: Scoring) -> KeysAndValues:
    """Returns those that the last of them sees."""
    return KeysAndValues(*(each[:, :, -scoring.window :] for each in entries)) if scoring.window else entries
