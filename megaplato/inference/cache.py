"""The cache against which a model is decoded.

`prefill` runs the prompts' prefixes through the model once. Each `step` then feeds one token for every live candidate,
and returns the logits of its next token. The keys and values are in the model's pool (pool.py), and a cache has only
their slots, so all candidates of a prompt share one copy of its prefix. A prefix keeps even the keys that have left a
window, so that a later prompt can share any beginning of it. recurrent_cache.py holds the states of any convolutions
and delta rules.

In the thread style a prefix is causal, so what it has in common with a recent one is not fed again: see memory.py.
Neither is what it has in common with the one before it in its batch, such as a system prompt.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Self

import numpy as np
import torch
from torch import Tensor

from megaplato.data.chats.trie import common_length
from megaplato.data.sample import Sample
from megaplato.inference.cudnn import without_cudnn_attention
from megaplato.inference.footprint import footprint_of
from megaplato.inference.loading import Loaded
from megaplato.inference.memory import Memory, Prefix
from megaplato.inference.pool import NO_SLOTS, Pool, pool_of
from megaplato.inference.recurrent_cache import RecurrentCache
from megaplato.inference.search import Hypothesis, Prompt
from megaplato.model.backbone import Backbone, Slots
from megaplato.model.dropout import NO_DROPOUT
from megaplato.model.mixer import Mixer
from megaplato_kernels.attention.scoring import PLAIN, Scoring
from megaplato_kernels.cached_attention import CachedAttention, PromptRows

_ROWS_A_PART = {"cpu": 128, "cuda": 2048}  # of a long prefix: about the fewest that keep each device busy
# Recurrent states are remembered as they were so many rows before a prefix's end. A template may open a reply with
# tokens that the next prompt lacks, such as Qwen's empty reasoning.
_UNSETTLED_ROWS = 16


class _PassMixer:
    """The mixer of one pass. Attention takes all its rows at once, and each cache's recurrent states take their own."""

    def __init__(self, pool: Pool, prompts: Sequence[PromptRows], recurrent: Sequence[RecurrentCache]) -> None:
        self._pool = pool
        self._attention = CachedAttention(prompts)
        self._recurrent = recurrent

    def attend(self, site: int, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring = PLAIN) -> Tensor:
        return self._attention(self._pool.layer(site, k), q, k, v, scoring)

    def convolve(self, site: int, x: Tensor, weight: Tensor) -> Tensor:
        return self._joined(lambda cache, own: cache.convolve(site, own, weight), x)

    def recur(self, site: int, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
        return self._joined(lambda cache, *own: cache.recur(site, *own), q, k, v, log_decay, beta)

    def _joined(self, mix: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        if len(self._recurrent) == 1:
            return mix(*self._recurrent, *inputs)
        counts = [cache.rows for cache in self._recurrent]
        return torch.cat([mix(*own) for own in zip(self._recurrent, *(x.split(counts) for x in inputs), strict=True)])


class KVCache:
    def __init__(
        self, model: Backbone, openings: np.ndarray, prefixes: Sequence[np.ndarray], recurrent: RecurrentCache
    ) -> None:
        """Use `prefill`. `openings` are the ids of each reply's first token, [5, prompts]."""
        self._model = model
        self._openings = openings
        self._prefixes = dict(enumerate(prefixes))  # the slots of each prompt that is not yet finished
        self._replies = np.empty((1, 0), np.int64)  # those of the last step's candidates, [candidates, steps]
        self._recurrent = recurrent

    @classmethod
    def prefill(cls, generator: Loaded, prompts: Sequence[Prompt], memory: Memory | None = None) -> Self:
        model, objective = generator.model, generator.objective
        samples = [prompt.sample for prompt in prompts]
        latents = None
        if objective.latents:  # the context sees z, which is why each z is a prompt of its own
            samples = [sample.with_slot(generator.tokenizer.mask) for sample in samples]
            last_rows = torch.tensor([sample.prefix for sample in samples]).cumsum(0) - 1
            latents = Slots(last_rows.to(model.device), objective.latent_vectors(model, [each.z for each in prompts]))
        openings = np.array([[ids[sample.prefix] for ids in sample.ids] for sample in samples]).T
        shared = [0, *(cls.shared_rows(model, *pair) for pair in pairwise(samples))]
        ids = np.concatenate([_prefix_ids(sample)[:, known:] for sample, known in zip(samples, shared, strict=True)], 1)
        lengths, is_causal = [sample.prefix for sample in samples], samples[0].is_causal
        if memory and is_causal and len(samples) == 1:
            for _ in cls.read_ahead(model, samples[0], memory):  # so that a pass has a bounded size
                pass
            whole, settled = _extended(model, memory.recall(ids), ids, latents)
            memory.keep(settled if whole.states else whole, footprint_of(model).token)
            return cls(model, openings, [whole.slots], RecurrentCache(lengths, whole.states))
        pool, recurrent = pool_of(model), RecurrentCache(lengths, {})
        with pool.held():
            pool.collect(ids.shape[1])
            rows, slots = [], NO_SLOTS
            for length, known in zip(lengths, shared, strict=True):  # a layer writes all its keys before it reads any
                slots = pool.extended(slots[:known], length - known)
                rows.append(_prefix_rows(slots, known, is_causal))
            _forward(model, ids, _PassMixer(pool, rows, [recurrent]), latents, read_rows=0)
        return cls(model, openings, [each.prefix for each in rows], recurrent)

    @staticmethod
    def shared_rows(model: Backbone, before: Sample, sample: Sample) -> int:
        """Returns how many rows a prefix takes from the one before it in a batch. It always feeds its last."""
        if not sample.is_causal or footprint_of(model).states:
            return 0
        pairs = zip(_prefix_ids(before), _prefix_ids(sample)[:, :-1], strict=True)
        return min(common_length(*pair) for pair in pairs)

    @staticmethod
    @torch.inference_mode()
    def read_ahead(model: Backbone, sample: Sample, memory: Memory) -> Iterator[int]:
        """Feeds a long causal prefix in parts, and yields its rows so far after each, so that a server can go on.

        It ends with all but the last part in `memory`, where `prefill` finds them.
        """
        ids, part = _prefix_ids(sample), _ROWS_A_PART[model.device.type]
        known = recalled = memory.recall(ids)
        last = sample.prefix - min(part, _UNSETTLED_ROWS)  # the last part has all unsettled rows
        while sample.prefix - known.rows > part:
            known, _ = _extended(model, known, ids[:, : min(known.rows + part, last)])
            yield known.rows
        if known is not recalled:
            memory.keep(known, footprint_of(model).token)

    def step(self, live: Sequence[Hypothesis]) -> Tensor:
        """Feeds each candidate's newest token, and returns the next one's logits, [len(live), vocabulary]."""
        (logits,) = self.step_together([self], [live])
        return logits

    @classmethod
    def step_together(cls, caches: Sequence[Self], live: Sequence[Sequence[Hypothesis]]) -> Sequence[Tensor]:
        """A `step` of each cache, with its own `live` candidates, in one pass through their model."""
        model, counts = caches[0]._model, [len(own) for own in live]
        pool = pool_of(model)
        with pool.held():
            rows = [each for cache, own in zip(caches, live, strict=True) for each in cache._next_rows(pool, own)]
            ids = np.concatenate([cache._next_ids(own) for cache, own in zip(caches, live, strict=True)], 1)
            mixer = _PassMixer(pool, rows, [cache._recurrent for cache in caches])
            states = _forward(model, ids, mixer, None, read_rows=sum(counts))
        return model.logits(states).split(counts)

    def _next_rows(self, pool: Pool, live: Sequence[Hypothesis]) -> Iterator[PromptRows]:
        """Gives each candidate what its parent had, and a new slot. Finished prompts and candidates are let go."""
        self._recurrent.prepare_step(live)
        self._replies = pool.extended(self._replies[[each.parent for each in live]], 1)
        counts, stop = Counter(each.prompt for each in live), 0
        self._prefixes = {prompt: self._prefixes[prompt] for prompt in counts}
        for prefix, count in zip(self._prefixes.values(), counts.values(), strict=True):
            replies, stop = self._replies[stop : stop + count], stop + count
            yield PromptRows(replies[:, -1], prefix, np.full(count, len(prefix)), replies)

    def _next_ids(self, live: Sequence[Hypothesis]) -> np.ndarray:
        """Returns the ids to feed, [5, len(live)]."""
        ids = self._openings[:, [each.prompt for each in live]]
        if written := len(live[0].pieces):
            tokens, _, positions, _, _ = ids
            tokens[:] = [each.pieces[-1] for each in live]
            positions += written  # in every sample layout, a response's positions count up
        return ids


def _prefix_ids(sample: Sample) -> np.ndarray:
    return np.array(sample.ids)[:, : sample.prefix]


def _prefix_rows(slots: np.ndarray, known: int, is_causal: bool) -> PromptRows:
    """The rows of a prefix that follow its `known` ones."""
    fed = len(slots) - known
    reach = known + 1 + np.arange(fed) if is_causal else np.full(fed, len(slots))
    return PromptRows(slots[known:], slots, reach, np.empty((fed, 0), np.int64))


def _extended(model: Backbone, known: Prefix, ids: np.ndarray, latents: Slots | None = None) -> tuple[Prefix, Prefix]:
    """Feeds the rows of one causal prefix that follow its `known` ones. Returns it whole, and its settled part."""
    fed = ids.shape[1] - known.rows
    settled = max(0, fed - _UNSETTLED_ROWS)
    pool, recurrent = pool_of(model), RecurrentCache([fed], known.states, settled)
    with pool.held():
        pool.collect(fed)
        slots = pool.extended(known.slots, fed)
        mixer = _PassMixer(pool, [_prefix_rows(slots, known.rows, is_causal=True)], [recurrent])
        _forward(model, ids[:, known.rows :], mixer, latents, read_rows=0)
    whole = Prefix(ids, slots, recurrent.states)
    return whole, whole.beginning(known.rows + settled, recurrent.snapshot)


def _forward(model: Backbone, ids: np.ndarray, mixer: Mixer, latents: Slots | None, read_rows: int) -> Tensor:
    """Returns the final states of the first `read_rows` rows."""
    fed = torch.from_numpy(np.ascontiguousarray(ids)).to(model.device)
    _, _, positions, _, _ = fed
    rows = torch.arange(read_rows, device=model.device)
    with without_cudnn_attention(model.device):
        x = model.embed(fed, NO_DROPOUT, latents)
        return model.transform(x, positions, range(model.spec.layers), mixer, rows, NO_DROPOUT)
