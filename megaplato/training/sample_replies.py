"""Greedy replies to fixed prompts, at each validation. The engine's own forward pass makes them, on any layout."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from megaplato.config import Config
from megaplato.data.batch import Batch, generation_batch, latent_batch
from megaplato.data.layout import Sample
from megaplato.data.loader import Loader
from megaplato.data.micro_batches import split_into_micro_batches
from megaplato.data.utterances import Utterance
from megaplato.engine.engine import Engine
from megaplato.errors import DivergedError
from megaplato.inference.options import Decoding
from megaplato.inference.search import Hypothesis, Prompt, Search

_DECODING = Decoding("greedy", max_tokens=24)
_SEARCHED = 1000  # validation samples, for some that fit


class SampleReply(NamedTuple):
    prompt: str
    reply: str


class SampleReplies:
    """Every rank must call `write`. Nothing is cached, so each token costs a forward pass."""

    def __init__(self, config: Config, valid: Loader) -> None:
        self._valid, self._objective = valid, config.objective
        self._layout, self._tokenizer = valid.builder.layout, valid.builder.corpus.tokenizer
        if config.valid.prompts:
            requests = [Utterance("", Utterance(text)) for text in config.valid.prompts]
            found = [(r.before.text, r.fitted(self._layout, self._tokenizer)) for r in requests if r.before]
        else:
            found = self._from_validation(config.valid.replies)
        latents = config.objective.latents if config.objective.has_latent else None
        self._texts = [text for text, _ in found] * (config.objective.name != "coherence")
        self._prompts = [Prompt(sample, latents and number % latents) for number, (_, sample) in enumerate(found)]

    def _from_validation(self, count: int) -> list[tuple[str, Sample]]:
        if not self._valid.epoch_size:
            return []
        corpus = self._valid.builder.corpus
        replies, lengths = self._valid.at(np.arange(min(self._valid.epoch_size, max(count, _SEARCHED))))
        chosen = replies[lengths > 0][:count].tolist()
        return [
            (corpus.turn_before(reply), sample) for reply in chosen if (sample := corpus.sample(reply, self._layout))
        ]

    def write(self, engine: Engine) -> list[SampleReply]:
        if not self._texts:
            return []
        search = Search(self._prompts, _DECODING, self._layout, self._tokenizer)
        try:
            found = search.run(lambda live: self._logits(engine, live))
        except DivergedError:  # the losses tell of that
            return []
        replies = (self._tokenizer.decode(only.pieces) for (only,) in found)
        return [SampleReply(*pair) for pair in zip(self._texts, replies, strict=True)]

    def _logits(self, engine: Engine, live: Sequence[Hypothesis]) -> Tensor:
        samples = [self._prompts[each.prompt].sample.with_reply(each.pieces) for each in live]
        rows = [len(sample.tokens) + self._objective.has_latent - 1 for sample in samples]
        groups = split_into_micro_batches(rows, self._valid.micro_tokens, self._valid.share.multiple)
        batches = [self._batch([samples[at] for at in group], [live[at].prompt for at in group]) for group in groups]
        return engine.last_logits(batches)[np.argsort([at for group in groups for at in group])]

    def _batch(self, samples: list[Sample], prompts: list[int]) -> Batch:
        if not self._objective.has_latent:
            return generation_batch(samples)
        batch = latent_batch(samples, [sample.without_last() for sample in samples], None, self._tokenizer.mask)
        return replace(batch, z=torch.eye(self._objective.latents)[[self._prompts[each].z for each in prompts]])
