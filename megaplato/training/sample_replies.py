"""Generates greedy replies to fixed prompts, at each validation.

The training engine's own forward pass makes them, so they need no copy of the model and work on any parallel layout.
There is no KV cache, so each token costs a full forward pass.
"""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from megaplato.config import ValidConfig
from megaplato.data.loader import Loader
from megaplato.data.micro_batches import split_into_micro_batches
from megaplato.data.sample import Sample
from megaplato.data.utterances import Utterance
from megaplato.engine.engine import Engine
from megaplato.errors import DivergedError
from megaplato.inference.options import DecodingOptions
from megaplato.inference.search import Hypothesis, Prompt, Search

_DECODING = DecodingOptions("greedy", max_tokens=24)
_SEARCHED = 1000  # the validation samples that are searched for prompts that fit


class SampleReplies:
    def __init__(self, config: ValidConfig, valid: Loader, engine: Engine) -> None:
        self._valid = valid
        self._engine = engine
        self._tokenizer = valid.corpus.tokenizer
        contexts = self._contexts(config) if engine.objective.writes_replies else []
        self._texts = [text for text, _ in contexts]
        latents = engine.objective.latents
        self._prompts = [
            Prompt(sample, z=number % latents if latents else None) for number, (_, sample) in enumerate(contexts)
        ]

    def _contexts(self, config: ValidConfig) -> list[tuple[str, Sample]]:
        """Returns each prompt's last turn as text, with its sample."""
        valid, corpus, layout = self._valid, self._valid.corpus, self._valid.sample_layout
        if config.prompts:
            return [(text, Utterance("", Utterance(text)).fitted(layout, self._tokenizer)) for text in config.prompts]
        if not valid.epoch_size:
            return []
        keys, lengths = valid.at(np.arange(min(valid.epoch_size, max(config.replies, _SEARCHED))))
        chosen = [corpus.replies_in(key)[-1] for key in keys[lengths > 0][: config.replies].tolist()]
        return [(corpus.turn_before(reply), sample) for reply in chosen if (sample := corpus.sample(reply, layout))]

    def write(self) -> list[tuple[str, str]]:
        """Returns each prompt's text with its reply. Every rank must call it."""
        if not self._prompts:
            return []
        try:
            found = Search(self._prompts, _DECODING, self._valid.sample_layout, self._tokenizer).run(self._logits)
        except DivergedError:  # the losses already report that
            return []
        return [
            (text, self._tokenizer.decode(only.token_ids)) for text, (only,) in zip(self._texts, found, strict=True)
        ]

    def _logits(self, live: Sequence[Hypothesis]) -> Tensor:
        objective = self._engine.objective
        samples = [self._prompts[each.prompt].sample.with_reply(each.token_ids) for each in live]
        z = [self._prompts[each.prompt].z for each in live]
        tokens = [len(sample.tokens) - 1 + objective.slots_per_pair for sample in samples]
        groups = split_into_micro_batches(tokens, self._valid.micro_tokens, self._valid.share.multiple)
        batches = [
            objective.writing_batch([samples[at] for at in group], [z[at] for at in group], self._tokenizer.mask)
            for group in groups
        ]
        order = np.argsort([at for group in groups for at in group])  # back from the groups' order to that of `live`
        return self._engine.last_logits(batches)[order]
