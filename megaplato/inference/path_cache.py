"""Decodes a model that accepts no mixer, with transformers' own cache. `PathCache` has the interface of `KVCache`.

Every candidate has its own copy of that cache, including the prompt, and takes its own forward pass. There is no
chunked prefill and no prefix caching, since not every such model can continue from a cache by more than one token.
"""

from collections.abc import Iterator, Sequence
from copy import deepcopy
from typing import Self

import torch
from torch import Tensor

from megaplato.data.sample import Sample
from megaplato.inference.cudnn import without_cudnn_attention
from megaplato.inference.loading import LoadedModel
from megaplato.inference.prefix_cache import PrefixCache
from megaplato.inference.search import Hypothesis, Prompt
from megaplato.model.backbone import Backbone
from megaplato.model.wrapped.paths import PathState


class PathCache:
    def __init__(self, model: Backbone, samples: Sequence[Sample]) -> None:
        """Prefills each sample's prefix, and the token that opens its reply."""
        self._model = model
        outputs = [self._forward(sample.tokens[: sample.prefix + 1], None) for sample in samples]
        self._first_logits = torch.stack([logits for logits, _ in outputs])
        self._pasts = [past for _, past in outputs]  # one for each prompt at first, and then for each live candidate

    @classmethod
    def prefill(
        cls, generator: LoadedModel, prompts: Sequence[Prompt], prefix_cache: PrefixCache | None = None
    ) -> Self:
        return cls(generator.model, [prompt.sample for prompt in prompts])

    @staticmethod
    def shared_length(model: Backbone, before: Sample, sample: Sample) -> int:
        return 0

    @staticmethod
    def prefill_in_chunks(model: Backbone, sample: Sample, prefix_cache: PrefixCache) -> Iterator[int]:
        return iter(())

    def step(self, live: Sequence[Hypothesis]) -> Tensor:
        """Processes each candidate's newest token, and returns the next token's logits, [len(live), vocabulary]."""
        if not live[0].token_ids:
            prompts = [each.prompt for each in live]
            self._pasts = self._own_pasts(prompts)
            return self._first_logits[prompts]
        self._pasts = self._own_pasts([each.parent for each in live])
        outputs = [self._forward(each.token_ids[-1:], past) for each, past in zip(live, self._pasts, strict=True)]
        self._pasts = [past for _, past in outputs]
        return torch.stack([logits for logits, _ in outputs])

    @classmethod
    def step_together(cls, caches: Sequence[Self], live: Sequence[Sequence[Hypothesis]]) -> Sequence[Tensor]:
        return [each.step(own) for each, own in zip(caches, live, strict=True)]

    def _own_pasts(self, sources: list[int]) -> list[PathState]:
        """Returns a cache for each candidate. The model updates caches in place, so a shared one is copied."""
        last = {source: place for place, source in enumerate(sources)}
        return [
            self._pasts[source] if last[source] == place else deepcopy(self._pasts[source])
            for place, source in enumerate(sources)
        ]

    def _forward(self, tokens: Sequence[int], past: PathState | None) -> tuple[Tensor, PathState]:
        with without_cudnn_attention(self._model.device):
            return self._model.continue_path(torch.tensor(tokens, device=self._model.device), past)
