"""Replies that are written a token at a time, so that they can be streamed, and can join or leave others at any step.

Each draft has its own options, search and cache. All that drafts share is the pass through the model's weights, which
is most of a step's cost.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from megaplato.data.utterances import Utterance
from megaplato.inference.parsing import Reply
from megaplato.inference.responder import Cache, Candidate, Responder, Written
from megaplato.inference.search import Search


class Draft:
    """The reply to one request. Call `start`, and then `advance` with its `next_logits` until it has `candidates`."""

    # Of the batch that is being written.
    search: Search
    cache: Cache

    def __init__(self, responder: Responder, request: Utterance) -> None:
        self._responder = responder
        self._batches = deque(responder.batches([request]))  # one, unless its candidates need too much memory
        self._written: list[Written] = []
        self._told = Reply()  # all that `new_part` has given
        self._planned = max(batch.fullness for batch in self._batches)
        self._cache_tokens = responder.cache_tokens
        self._grown = 0.0
        first = self._batches[0].prompts[0]
        self.prompt, self.dropped_turns = first.sample, first.dropped
        self._parser = responder.parser(request, first)
        self.candidates: list[Candidate] = []  # best first, once it is finished
        self._parts: Iterator[int] = iter(())
        if self.prompt.is_causal and len(self._batches[0].prompts) == 1:
            self._parts = responder.cache_type.read_ahead(responder.generator.model, self.prompt, responder.memory)

    @property
    def fullness(self) -> float:
        """The share of a batch that it is expected to take or, if its replies have grown beyond that, takes."""
        return max(self._planned, self._grown)

    def read_part(self) -> bool:
        """Feeds a part of a long prompt ahead of `start`. Returns False, having fed none, once it is time to start."""
        return next(self._parts, None) is not None

    def start(self) -> None:
        """Feeds the prompts of its next batch."""
        self.search, self.cache = self._responder.start(self._batches[0])

    @torch.inference_mode()
    def advance(self, logits: Tensor) -> None:
        self.search.advance(logits)
        if live := self.search.live:
            own = self._responder.footprint.tokens_of_candidate(self.prompt.prefix, len(live[0].pieces))
            self._grown = (self.prompt.prefix + len(live) * own) / self._cache_tokens
            return
        self._written += self._responder.written(self._batches.popleft(), self.search.found)
        del self.cache  # before the next is filled
        if self._batches:
            self.start()
        else:
            ranked = self._responder.ranked(self._written)
            self.candidates = sorted(ranked, key=lambda candidate: -candidate.score)

    def new_part(self) -> Reply:
        """Returns the text and the reasoning of the best reply that have become certain since the last call.

        If there are several candidates, nothing is certain until all have been written and ranked.
        """
        told = self._told
        if self.candidates:
            self._told = Reply(self.candidates[0].text, self.candidates[0].reasoning)
        elif self._responder.writes_one_candidate:
            (only,) = self.search.live
            certain = self._parser.so_far(only.pieces)  # which shrinks while a run of bytes is no whole character
            self._told = Reply(max(told.text, certain.text, key=len), max(told.reasoning, certain.reasoning, key=len))
        return Reply(self._told.text[len(told.text) :], self._told.reasoning[len(told.reasoning) :])

    def stream(self) -> Iterator[Reply]:
        """Writes it alone, and yields its parts as they come."""
        self.start()
        while not self.candidates:
            (logits,) = next_logits([self])
            self.advance(logits)
            if any(part := self.new_part()):
                yield part


@torch.inference_mode()
def next_logits(drafts: Sequence[Draft]) -> Sequence[Tensor]:
    """For each draft, the logits of its live candidates' next tokens, from one pass. The drafts are of one model."""
    caches: list[Any] = [draft.cache for draft in drafts]  # which are all of one class
    return caches[0].step_together(caches, [draft.search.live for draft in drafts])
