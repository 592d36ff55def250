"""Replies that are written a token at a time, so that they can be streamed, and can join or leave others at any step.

Each draft has its own options, search and cache. All that drafts share is the pass through the model's weights, which
is most of a step's cost.
"""

from collections import deque
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from megaplato.data.utterances import Utterance
from megaplato.inference.cache import KVCache, step_together
from megaplato.inference.responder import Candidate, Responder, Written
from megaplato.inference.search import Search
from megaplato.inference.stopping import settled


class Draft:
    """The reply to one request. Call `start`, and then `advance` with its `next_logits` until it has `candidates`."""

    # Of the batch that is being written.
    search: Search
    cache: KVCache

    def __init__(self, responder: Responder, request: Utterance) -> None:
        self._responder = responder
        self._batches = deque(responder.batches([request]))  # one, unless its candidates need too much memory
        self._written: list[Written] = []
        self._told = 0  # characters that `new_text` has given
        self.fullness = max(batch.fullness for batch in self._batches)
        self.prompt = self._batches[0].prompts[0].sample
        self.candidates: list[Candidate] = []  # best first, once it is finished
        self._parts: Iterator[int] = iter(())
        if self.prompt.is_causal and len(self._batches[0].prompts) == 1:
            self._parts = KVCache.read_ahead(responder.generator.model, self.prompt, responder.memory)

    def read_part(self) -> bool:
        """Feeds a part of a long prompt ahead of `start`. Returns False, having fed none, once it is time to start."""
        return next(self._parts, None) is not None

    def start(self) -> None:
        """Feeds the prompts of its next batch."""
        self.search, self.cache = self._responder.start(self._batches[0])

    @torch.inference_mode()
    def advance(self, logits: Tensor) -> None:
        self.search.advance(logits)
        if self.search.live:
            return
        self._written += self._responder.written(self._batches.popleft(), self.search.found)
        del self.cache  # before the next is filled
        if self._batches:
            self.start()
        else:
            ranked = self._responder.ranked(self._written)
            self.candidates = sorted(ranked, key=lambda candidate: -candidate.score)

    def new_text(self) -> str:
        """What has become certain of the best reply since the last call.

        If there are several candidates, nothing is certain until all have been written and ranked.
        """
        if self.candidates:
            text = self.candidates[0].text
        elif self._responder.writes_one_candidate:
            (only,) = self.search.live
            text = settled(self._responder.generator.tokenizer.decode(only.pieces), self._responder.decoding.stop)
        else:
            text = ""
        new = text[self._told :]
        self._told += len(new)
        return new

    def stream(self) -> Iterator[str]:
        """Writes it alone, and gives its text as it comes."""
        self.start()
        while not self.candidates:
            (logits,) = next_logits([self])
            self.advance(logits)
            if text := self.new_text():
                yield text


@torch.inference_mode()
def next_logits(drafts: Sequence[Draft]) -> Sequence[Tensor]:
    """For each draft, the logits of its live candidates' next tokens, from one pass. The drafts are of one model."""
    return step_together([draft.cache for draft in drafts], [draft.search.live for draft in drafts])
