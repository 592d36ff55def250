"""Runs a model's prefill and decode steps against a KV cache.

`prefill` runs the prompts' prefixes through the model once. Each `step` then processes one token for every live
candidate, and returns the logits of its next token. The keys and values are stored in the model's pool (pool.py). A
cache holds only their slot numbers, so all candidates of a prompt share one copy of its prefix. Keys that have left a
sliding window are kept too, so that a later prompt can reuse any leading part of the prefix. recurrent_cache.py holds
the states of any convolution and delta-rule layers.

In the thread style attention over the prefix is causal, which allows two kinds of reuse. Prefill skips the leading
tokens that a prompt shares with a recent request (see prefix_cache.py), or with the previous prompt of its batch, such
as a system prompt.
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
from megaplato.inference.loading import LoadedModel
from megaplato.inference.pool import NO_SLOTS, KVPool, pool_of
from megaplato.inference.prefix_cache import CachedPrefix, PrefixCache
from megaplato.inference.recurrent_cache import RecurrentCache
from megaplato.inference.search import Hypothesis, Prompt
from megaplato.model.backbone import Backbone, InjectedEmbeddings
from megaplato.model.dropout import NO_DROPOUT
from megaplato.model.mixer import Mixer
from megaplato_kernels.attention.scoring import PLAIN, ScoringOptions
from megaplato_kernels.cached_attention import CachedAttention, PromptRows

_PREFILL_CHUNK = {"cpu": 128, "cuda": 2048}  # tokens: about the fewest that keep each device busy
# The prefix cache stores recurrent states from this many tokens before a prefix's end. A template may open a reply with
# tokens that the next prompt lacks, such as Qwen's empty reasoning, and a state cannot be rolled back past them.
_UNSTABLE_TOKENS = 16


class _PassMixer:
    """The mixer of one forward pass. Attention takes all tokens at once, and each recurrent cache takes its own."""

    def __init__(self, pool: KVPool, prompts: Sequence[PromptRows], recurrent: Sequence[RecurrentCache]) -> None:
        self._pool = pool
        self._attention = CachedAttention(prompts)
        self._recurrent = recurrent

    def attend(self, site: int, q: Tensor, k: Tensor, v: Tensor, scoring: ScoringOptions = PLAIN) -> Tensor:
        return self._attention(self._pool.layer(site, k), q, k, v, scoring)

    def convolve(self, site: int, x: Tensor, weight: Tensor) -> Tensor:
        return self._joined(lambda cache, own: cache.convolve(site, own, weight), x)

    def recur(self, site: int, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
        return self._joined(lambda cache, *own: cache.recur(site, *own), q, k, v, log_decay, beta)

    def _joined(self, mix: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        if len(self._recurrent) == 1:
            return mix(*self._recurrent, *inputs)
        counts = [cache.token_count for cache in self._recurrent]
        return torch.cat([mix(*own) for own in zip(self._recurrent, *(x.split(counts) for x in inputs), strict=True)])


class KVCache:
    """The decoding state of one batch of prompts: its slots in the KV pool, and its recurrent states."""

    def __init__(
        self, model: Backbone, openings: np.ndarray, prefixes: Sequence[np.ndarray], recurrent: RecurrentCache
    ) -> None:
        """Call `prefill` instead. `openings` has the input ids of each reply's first token, [5, prompts]."""
        self._model = model
        self._openings = openings
        self._prefixes = dict(enumerate(prefixes))  # the slots of each prompt that is not yet finished
        self._replies = np.empty((1, 0), np.int64)  # the slots of the generated tokens, [candidates, steps]
        self._recurrent = recurrent

    @classmethod
    def prefill(
        cls, generator: LoadedModel, prompts: Sequence[Prompt], prefix_cache: PrefixCache | None = None
    ) -> Self:
        """Runs the prompts' prefixes through the model, and returns a cache that is ready for its first `step`."""
        model, objective = generator.model, generator.objective
        samples = [prompt.sample for prompt in prompts]
        latents = None
        if objective.latents:  # the context attends to z, so each value of z needs its own prompt
            samples = [sample.with_slot(generator.tokenizer.mask) for sample in samples]
            last_tokens = torch.tensor([sample.prefix for sample in samples]).cumsum(0) - 1
            latents = InjectedEmbeddings(
                last_tokens.to(model.device), objective.latent_vectors(model, [each.z for each in prompts])
            )
        openings = np.array([[ids[sample.prefix] for ids in sample.ids] for sample in samples]).T
        shared = [0, *(cls.shared_length(model, *pair) for pair in pairwise(samples))]
        ids = np.concatenate([_prefix_ids(sample)[:, known:] for sample, known in zip(samples, shared, strict=True)], 1)
        lengths, is_causal = [sample.prefix for sample in samples], samples[0].is_causal
        if prefix_cache and is_causal and len(samples) == 1:
            for _ in cls.prefill_in_chunks(model, samples[0], prefix_cache):  # chunks bound the size of a pass
                pass
            whole, stable = _extend_prefix(model, prefix_cache.longest_match(ids), ids, latents)
            prefix_cache.add(stable if whole.states else whole, footprint_of(model).per_token)
            return cls(model, openings, [whole.slots], RecurrentCache(lengths, whole.states))
        pool, recurrent = pool_of(model), RecurrentCache(lengths, {})
        with pool.held():
            pool.collect(ids.shape[1])
            metadata, slots = [], NO_SLOTS
            for length, known in zip(lengths, shared, strict=True):  # a layer writes all its keys before it reads any
                slots = pool.extended(slots[:known], length - known)
                metadata.append(_prefix_metadata(slots, known, is_causal))
            _forward(model, ids, _PassMixer(pool, metadata, [recurrent]), latents, output_tokens=0)
        return cls(model, openings, [each.prefix for each in metadata], recurrent)

    @staticmethod
    def shared_length(model: Backbone, before: Sample, sample: Sample) -> int:
        """Returns how many leading tokens `sample` reuses from the previous prompt of its batch, `before`.

        The last token of a prefix is never reused, so that prefill has something to process.
        """
        if not sample.is_causal or footprint_of(model).states:
            return 0
        pairs = zip(_prefix_ids(before), _prefix_ids(sample)[:, :-1], strict=True)
        return min(common_length(*pair) for pair in pairs)

    @staticmethod
    @torch.inference_mode()
    def prefill_in_chunks(model: Backbone, sample: Sample, prefix_cache: PrefixCache) -> Iterator[int]:
        """Prefills a long causal prefix in chunks, so that a server can decode other requests in between.

        After each chunk it yields the number of tokens cached so far. It leaves all except the last chunk in the prefix
        cache, where `prefill` finds them.
        """
        ids, chunk = _prefix_ids(sample), _PREFILL_CHUNK[model.device.type]
        known = cached = prefix_cache.longest_match(ids)
        last = sample.prefix - min(chunk, _UNSTABLE_TOKENS)  # the last chunk has all the unstable tokens
        while sample.prefix - known.length > chunk:
            known, _ = _extend_prefix(model, known, ids[:, : min(known.length + chunk, last)])
            yield known.length
        if known is not cached:
            prefix_cache.add(known, footprint_of(model).per_token)

    def step(self, live: Sequence[Hypothesis]) -> Tensor:
        """Processes each candidate's newest token, and returns the next token's logits, [len(live), vocabulary]."""
        (logits,) = self.step_together([self], [live])
        return logits

    @classmethod
    def step_together(cls, caches: Sequence[Self], live: Sequence[Sequence[Hypothesis]]) -> Sequence[Tensor]:
        """Takes a `step` of each cache, with its own `live` candidates, in one forward pass of their common model."""
        model, counts = caches[0]._model, [len(own) for own in live]
        pool = pool_of(model)
        with pool.held():
            metadata = [
                each for cache, own in zip(caches, live, strict=True) for each in cache._next_metadata(pool, own)
            ]
            ids = np.concatenate([cache._next_ids(own) for cache, own in zip(caches, live, strict=True)], 1)
            mixer = _PassMixer(pool, metadata, [cache._recurrent for cache in caches])
            states = _forward(model, ids, mixer, None, output_tokens=sum(counts))
        return model.logits(states).split(counts)

    def _next_metadata(self, pool: KVPool, live: Sequence[Hypothesis]) -> Iterator[PromptRows]:
        """Gives each candidate its parent's slots and one new one. Finished prompts and candidates release theirs."""
        self._recurrent.prepare_step(live)
        self._replies = pool.extended(self._replies[[each.parent for each in live]], 1)
        counts, stop = Counter(each.prompt for each in live), 0
        self._prefixes = {prompt: self._prefixes[prompt] for prompt in counts}
        for prefix, count in zip(self._prefixes.values(), counts.values(), strict=True):
            replies, stop = self._replies[stop : stop + count], stop + count
            yield PromptRows(replies[:, -1], prefix, np.full(count, len(prefix)), replies)

    def _next_ids(self, live: Sequence[Hypothesis]) -> np.ndarray:
        """Returns the input ids of the next step, [5, len(live)]."""
        ids = self._openings[:, [each.prompt for each in live]]
        if generated := len(live[0].token_ids):
            tokens, _, positions, _, _ = ids
            tokens[:] = [each.token_ids[-1] for each in live]
            positions += generated  # in every sample layout, a response's positions count up
        return ids


def _prefix_ids(sample: Sample) -> np.ndarray:
    return np.array(sample.ids)[:, : sample.prefix]


def _prefix_metadata(slots: np.ndarray, known: int, is_causal: bool) -> PromptRows:
    """Returns the attention metadata of the tokens that follow a prefix's first `known`, which are cached already."""
    new_tokens = len(slots) - known
    reach = known + 1 + np.arange(new_tokens) if is_causal else np.full(new_tokens, len(slots))
    return PromptRows(slots[known:], slots, reach, np.empty((new_tokens, 0), np.int64))


def _extend_prefix(
    model: Backbone, known: CachedPrefix, ids: np.ndarray, latents: InjectedEmbeddings | None = None
) -> tuple[CachedPrefix, CachedPrefix]:
    """Processes the tokens of one causal prefix that follow its `known` part.

    Returns the whole prefix, and its stable part: the prefix without the last few tokens, with the recurrent states at
    that point.
    """
    new_tokens = ids.shape[1] - known.length
    stable = max(0, new_tokens - _UNSTABLE_TOKENS)
    pool, recurrent = pool_of(model), RecurrentCache([new_tokens], known.states, stable)
    with pool.held():
        pool.collect(new_tokens)
        slots = pool.extended(known.slots, new_tokens)
        mixer = _PassMixer(pool, [_prefix_metadata(slots, known.length, is_causal=True)], [recurrent])
        _forward(model, ids[:, known.length :], mixer, latents, output_tokens=0)
    whole = CachedPrefix(ids, slots, recurrent.states)
    return whole, whole.truncated(known.length + stable, recurrent.snapshot)


def _forward(
    model: Backbone, ids: np.ndarray, mixer: Mixer, latents: InjectedEmbeddings | None, output_tokens: int
) -> Tensor:
    """Runs all layers, and returns the final hidden states of the first `output_tokens` tokens."""
    inputs = torch.from_numpy(np.ascontiguousarray(ids)).to(model.device)
    _, _, positions, _, _ = inputs
    outputs = torch.arange(output_tokens, device=model.device)
    with without_cudnn_attention(model.device):
        x = model.embed(inputs, NO_DROPOUT, latents)
        return model.transform(x, positions, range(model.spec.layers), mixer, outputs, NO_DROPOUT)
