"""Generates one request's reply a token at a time, so that it can be streamed, and can join a batch at any step.

Each sequence group has its own decoding options, search and cache. Groups share only the forward pass through the
model's weights, which is most of a step's cost.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from megaplato.data.utterances import Utterance
from megaplato.inference.parsing import ParsedReply
from megaplato.inference.responder import Cache, Candidate, GeneratedSequence, Responder
from megaplato.inference.search import Search


class SequenceGroup:
    """The candidate replies to one request, while they are being generated.

    Call `start`. Then call `advance` with the group's `next_logits` until `candidates` is not empty.
    """

    # These belong to the batch that is being generated.
    search: Search
    cache: Cache

    def __init__(self, responder: Responder, request: Utterance) -> None:
        self._responder = responder
        self._batches = deque(responder.batches([request]))  # one, unless its candidates need too much memory
        self._generated: list[GeneratedSequence] = []
        self._sent = ParsedReply()  # all that `next_delta` has returned so far
        self._planned = max(batch.fullness for batch in self._batches)
        self._cache_tokens = responder.cache_tokens
        self._grown = 0.0
        first = self._batches[0].prompts[0]
        self.prompt, self.dropped_turns = first.sample, first.dropped
        self._parser = responder.parser(request, first)
        self.candidates: list[Candidate] = []  # best first, once it is finished
        self._prefill_chunks: Iterator[int] = iter(())
        if self.prompt.is_causal and len(self._batches[0].prompts) == 1:
            self._prefill_chunks = responder.cache_type.prefill_in_chunks(
                responder.generator.model, self.prompt, responder.prefix_cache
            )

    @property
    def fullness(self) -> float:
        """The share of a batch's capacity that it needs: as planned or, once its replies outgrow that, as measured."""
        return max(self._planned, self._grown)

    def prefill_chunk(self) -> bool:
        """Prefills one chunk of a long prompt. Returns False, having done nothing, once it is time to call `start`."""
        return next(self._prefill_chunks, None) is not None

    def start(self) -> None:
        """Prefills the prompts of its next batch."""
        self.search, self.cache = self._responder.start(self._batches[0])

    @torch.inference_mode()
    def advance(self, logits: Tensor) -> None:
        """Chooses the next tokens. When a batch is finished, it starts the next one or ranks the candidates."""
        self.search.advance(logits)
        if live := self.search.live:
            own = self._responder.footprint.tokens_of_candidate(self.prompt.prefix, len(live[0].token_ids))
            self._grown = (self.prompt.prefix + len(live) * own) / self._cache_tokens
            return
        self._generated += self._responder.generated(self._batches.popleft(), self.search.found)
        del self.cache  # frees its slots before the next batch is prefilled
        if self._batches:
            self.start()
        else:
            ranked = self._responder.ranked(self._generated)
            self.candidates = sorted(ranked, key=lambda candidate: -candidate.score)

    def next_delta(self) -> ParsedReply:
        """Returns the text and the reasoning of the best reply that have become final since the last call.

        If there are several candidates, nothing is final until all have been generated and ranked.
        """
        sent = self._sent
        if self.candidates:
            self._sent = ParsedReply(self.candidates[0].text, self.candidates[0].reasoning)
        elif self._responder.writes_one_candidate:
            (only,) = self.search.live
            final = self._parser.so_far(only.token_ids)  # it shrinks while a character's bytes are incomplete
            self._sent = ParsedReply(max(sent.text, final.text, key=len), max(sent.reasoning, final.reasoning, key=len))
        return ParsedReply(self._sent.text[len(sent.text) :], self._sent.reasoning[len(sent.reasoning) :])

    def stream(self) -> Iterator[ParsedReply]:
        """Generates the reply without a scheduler, and yields each delta as it comes."""
        self.start()
        while not self.candidates:
            (logits,) = next_logits([self])
            self.advance(logits)
            if any(delta := self.next_delta()):
                yield delta


@torch.inference_mode()
def next_logits(groups: Sequence[SequenceGroup]) -> Sequence[Tensor]:
    """Returns each group's next-token logits for its live candidates, from one forward pass of their common model."""
    caches: list[Any] = [group.cache for group in groups]  # all of one class
    return caches[0].step_together(caches, [group.search.live for group in groups])
