"""Sampling and beam search over many prompts at once, with any source of logits."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from megaplato.config import SampleLayout
from megaplato.data.layout import KNOWLEDGE, Sample, delimiters
from megaplato.errors import DivergedError
from megaplato.inference.options import Decoding
from megaplato.text.tokenizers import Tokenizer


class Prompt(NamedTuple):
    sample: Sample  # with an empty response
    z: int | None = None
    seed: int = 0  # its own, so that its draws do not depend on the batch


class Hypothesis(NamedTuple):
    prompt: int
    draw: int = 0  # which of its prompt's samples it is
    pieces: tuple[int, ...] = ()
    has_ended: bool = False
    log_probability: float = 0.0
    score: float = 0.0
    parent: int = 0  # the row of the last step that it continues


# The next token's logits for each hypothesis, which the search may overwrite. The hypotheses come in the order of their
# prompts, and all have one length.
Logits = Callable[[Sequence[Hypothesis]], Tensor]


class Search:
    def __init__(
        self, prompts: Sequence[Prompt], decoding: Decoding, layout: SampleLayout, tokenizer: Tokenizer
    ) -> None:
        self._prompts, self._decoding = prompts, decoding
        self._steps = min(decoding.max_tokens, layout.max_response - 1)
        self._banned, self._delimiters = [tokenizer.unknown, tokenizer.mask], delimiters(layout, tokenizer)
        self._uniform = [np.random.default_rng(each.seed).random((self._steps, decoding.samples)) for each in prompts]
        self._said = [self._context_ngrams(each.sample) for each in prompts] if decoding.block_ngrams else []

    def run(self, logits_of: Logits) -> list[list[Hypothesis]]:
        """Each prompt's candidates: samples in the order drawn, or beams best first."""
        is_beam = self._decoding.strategy == "beam"
        found = [[Hypothesis(n, draw) for draw in range(self._decoding.samples)] for n in range(len(self._prompts))]
        for step in range(self._steps):
            if not (live := [each for candidates in found for each in candidates if not each.has_ended]):
                break
            log_probabilities = self._log_probabilities(logits_of(live), live, step)
            ids = self._choose(log_probabilities, live, step)
            choices = zip(live, ids.tolist(), log_probabilities.gather(1, ids).tolist(), strict=True)
            found = [[each for each in candidates if each.has_ended] for candidates in found]
            for row, (hypothesis, tokens, gains) in enumerate(choices):
                found[hypothesis.prompt] += self._continued(hypothesis, row, tokens, gains)
            for candidates in found:
                candidates.sort(key=lambda each: -each.score if is_beam else each.draw)
                del candidates[self._decoding.width :]
        return found

    def _continued(self, old: Hypothesis, row: int, tokens: list[int], gains: list[float]) -> Iterator[Hypothesis]:
        for token, gain in zip(tokens, gains, strict=True):
            if gain > -np.inf:
                total, ends = old.log_probability + gain, token == self._delimiters[1]
                score = self._decoding.score(total, len(old.pieces) + 1)
                yield Hypothesis(old.prompt, old.draw, old.pieces + (token,) * (not ends), ends, total, score, row)

    def _log_probabilities(self, logits: Tensor, live: Sequence[Hypothesis], step: int) -> Tensor:
        logits = logits.float().div_(self._decoding.temperature)
        if not logits.sum().isfinite():
            raise DivergedError
        logits[:, self._banned + [self._delimiters[1]] * (step < self._decoding.min_tokens)] = -torch.inf
        if self._said and (blocked := [(row, id_) for row, each in enumerate(live) for id_ in self._blocked(each)]):
            rows, ids = zip(*blocked, strict=True)
            logits[list(rows), list(ids)] = -torch.inf
        return logits.log_softmax(1)

    def _choose(self, log_probabilities: Tensor, live: Sequence[Hypothesis], step: int) -> Tensor:
        """For each row, the ids to go on with."""
        decoding, vocabulary = self._decoding, log_probabilities.size(1)
        if decoding.strategy == "beam":
            return log_probabilities.topk(min(decoding.beams, vocabulary)).indices
        if decoding.strategy == "greedy":
            return log_probabilities.argmax(1, keepdim=True)
        if decoding.strategy == "topk":
            values, ids = _top_with_ties(log_probabilities, min(decoding.top_k, vocabulary))
            weights = values.exp()
        else:
            values, ids = log_probabilities.sort(dim=1, descending=True, stable=True)
            weights = values.exp()
            weights *= weights.cumsum(1) - weights < decoding.top_p
        totals = weights.cumsum(1)
        uniform = totals.new_tensor([[self._uniform[each.prompt][step, each.draw]] for each in live])
        return ids.gather(1, torch.searchsorted(totals, uniform * totals[:, -1:]))

    def _context_ngrams(self, sample: Sample) -> dict[tuple[int, ...], set[int]]:
        places = zip(sample.tokens[: sample.prefix], sample.types, strict=False)
        context = [token for token, kind in places if kind != KNOWLEDGE]
        endings = defaultdict(set)
        for is_delimiter, utterance in groupby(context, key=lambda token: token in self._delimiters):
            for *start, end in () if is_delimiter else self._ngrams(tuple(utterance)):
                endings[tuple(start)].add(end)
        return dict(endings)

    def _ngrams(self, ids: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
        size = self._decoding.block_ngrams or 0
        return (ids[at : at + size] for at in range(len(ids) - size + 1))

    def _blocked(self, hypothesis: Hypothesis) -> set[int]:
        """The ids that would complete an n-gram of the context, or of the reply so far."""
        start = hypothesis.pieces[1 - (self._decoding.block_ngrams or 0) :]
        own = {ngram[-1] for ngram in self._ngrams(hypothesis.pieces) if ngram[:-1] == start}
        return own | self._said[hypothesis.prompt].get(start, set())


def _top_with_ties(values: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """All that equal the k-th stay in. A row with fewer ties than another ends in -inf."""
    top, ids = values.topk(min(k + 1, values.size(1)))
    least = top[:, k - 1 : k]
    if (top[:, k:] == least).any():
        top, ids = values.topk(int((values >= least).sum(1).max()))
    return top.masked_fill(top < least, -torch.inf), ids
