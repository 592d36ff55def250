"""The cache against which a model is decoded. It is the model's mixer.

`prefill` runs the prompts' prefixes through the model once. Each `step` then feeds one token for every live candidate,
and returns the logits of its next token. attention_cache.py holds the keys and values, and recurrent_cache.py the
states of any convolutions and delta rules.

In the thread style a prefix is causal, so what it has in common with a recent one is not fed again: see memory.py.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple, Self

import torch
from torch import Tensor

from megaplato.data.sample import Sample
from megaplato.inference.attention_cache import AttentionCache
from megaplato.inference.loading import Loaded
from megaplato.inference.memory import Memory, Prefix
from megaplato.inference.recurrent_cache import RecurrentCache
from megaplato.inference.search import Hypothesis, Prompt
from megaplato.model.backbone import Backbone, Slots
from megaplato.model.dropout import NO_DROPOUT
from megaplato.model.mixer import Mixer
from megaplato_kernels.attention.scoring import PLAIN, Scoring

_ROWS_A_PART = {"cpu": 128, "cuda": 2048}  # of a long prefix: about the fewest that keep each device busy
# Recurrent states are remembered as they were so many rows before a prefix's end. A template may open a reply with
# tokens that the next prompt lacks, such as Qwen's empty reasoning.
_UNSETTLED_ROWS = 16


class _Share(NamedTuple):
    """One cache's rows in a pass."""

    rows: int
    attend: Callable[[int, Tensor, Tensor, Tensor, Scoring], Tensor]
    recurrent: RecurrentCache


class _SharedMixer:
    """Gives each cache its own rows of a pass, and joins their results."""

    def __init__(self, *shares: _Share) -> None:
        self._shares = shares

    def attend(self, site: int, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring = PLAIN) -> Tensor:
        return self._joined(lambda share, *own: share.attend(site, *own, scoring), q, k, v)

    def convolve(self, site: int, x: Tensor, weight: Tensor) -> Tensor:
        return self._joined(lambda share, own: share.recurrent.convolve(site, own, weight), x)

    def recur(self, site: int, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
        return self._joined(lambda share, *own: share.recurrent.recur(site, *own), q, k, v, log_decay, beta)

    def _joined(self, mix: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        if len(self._shares) == 1:
            return mix(*self._shares, *inputs)
        counts = [share.rows for share in self._shares]
        return torch.cat([mix(*own) for own in zip(self._shares, *(x.split(counts) for x in inputs), strict=True)])


class KVCache:
    def __init__(self, model: Backbone, openings: Tensor, attention: AttentionCache, recurrent: RecurrentCache) -> None:
        """Use `prefill`. `openings` are the ids of each reply's first token, [5, prompts]."""
        self._model = model
        self._openings = openings
        self._attention = attention
        self._recurrent = recurrent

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
        ids = torch.cat([torch.tensor(sample.ids)[:, : sample.prefix] for sample in samples], 1)
        lengths, is_causal = [sample.prefix for sample in samples], samples[0].is_causal
        if memory and is_causal and len(samples) == 1:
            for _ in cls.read_ahead(model, samples[0], memory):  # or the mask would have the square of its length
                pass
            whole, settled = _extended(model, memory.recall(ids), ids, slots)
            memory.keep(settled if whole.states else whole)
            return cls(model, openings, AttentionCache(lengths, whole.layers), RecurrentCache(lengths, whole.states))
        attention, recurrent = AttentionCache(lengths, {}), RecurrentCache(lengths, {})
        share = _Share(sum(lengths), partial(attention.attend_in_prefixes, is_causal), recurrent)
        _forward(model, ids, _SharedMixer(share), slots, read_rows=0)
        return cls(model, openings, attention, recurrent)

    @staticmethod
    @torch.inference_mode()
    def read_ahead(model: Backbone, sample: Sample, memory: Memory) -> Iterator[int]:
        """Feeds a long causal prefix in parts, and yields its rows so far after each, so that a server can go on.

        It ends with all but the last part in `memory`, where `prefill` finds them.
        """
        ids, part = torch.tensor(sample.ids)[:, : sample.prefix], _ROWS_A_PART[model.device.type]
        known = recalled = memory.recall(ids)
        last = sample.prefix - min(part, _UNSETTLED_ROWS)  # the last part has all unsettled rows
        while sample.prefix - known.rows > part:
            known, _ = _extended(model, known, ids[:, : min(known.rows + part, last)])
            yield known.rows
        if known is not recalled:
            memory.keep(known)

    def step(self, live: Sequence[Hypothesis]) -> Tensor:
        """Feeds each candidate's newest token, and returns the next one's logits, [len(live), vocabulary]."""
        (logits,) = self.step_together([self], [live])
        return logits

    @classmethod
    def step_together(cls, caches: Sequence[Self], live: Sequence[Sequence[Hypothesis]]) -> Sequence[Tensor]:
        """A `step` of each cache, with its own `live` candidates, in one pass through their model."""
        ids, shares = zip(*(each._prepare_step(own) for each, own in zip(caches, live, strict=True)), strict=True)
        model, counts = caches[0]._model, [len(own) for own in live]
        states = _forward(model, torch.cat(ids, 1), _SharedMixer(*shares), None, read_rows=sum(counts))
        return model.logits(states).split(counts)

    def _prepare_step(self, live: Sequence[Hypothesis]) -> tuple[Tensor, _Share]:
        """Returns the ids to feed, [5, len(live)], and this cache's share of the pass."""
        self._attention.prepare_step(live)
        self._recurrent.prepare_step(live)
        ids = self._openings[:, [each.prompt for each in live]]
        if written := len(live[0].pieces):
            tokens, _, positions, _, _ = ids
            tokens.copy_(torch.tensor([each.pieces[-1] for each in live]))
            positions += written  # in every sample layout, a response's positions count up
        return ids, _Share(len(live), self._attention.attend_in_step, self._recurrent)


def _extended(model: Backbone, known: Prefix, ids: Tensor, slots: Slots | None = None) -> tuple[Prefix, Prefix]:
    """Feeds the rows of one causal prefix that follow its `known` ones. Returns it whole, and its settled part."""
    fed = ids.size(1) - known.rows
    settled = max(0, fed - _UNSETTLED_ROWS)
    attention, recurrent = AttentionCache([ids.size(1)], known.layers), RecurrentCache([fed], known.states, settled)
    mixer = _SharedMixer(_Share(fed, attention.attend_after_known, recurrent))
    _forward(model, ids[:, known.rows :], mixer, slots, read_rows=0)
    whole = Prefix(ids, attention.prefixes, recurrent.states)
    return whole, whole.beginning(known.rows + settled, recurrent.snapshot)


def _forward(model: Backbone, ids: Tensor, mixer: Mixer, slots: Slots | None, read_rows: int) -> Tensor:
    """Returns the final states of the first `read_rows` rows."""
    ids = ids.to(model.device)
    _, _, positions, _, _ = ids
    x = model.embed(ids, NO_DROPOUT, slots)
    rows = torch.arange(read_rows, device=model.device)
    return model.transform(x, positions, range(model.spec.layers), mixer, rows, NO_DROPOUT)
