"""Sampling and beam search over many prompts at once, with any source of logits.

Every step takes the live hypotheses of all prompts together:

1. gets their logits, [live, vocabulary];
2. applies any penalties, and masks the tokens that may not come next;
3. chooses a token for each, or several in a beam search;
4. keeps each prompt's best `DecodingOptions.width` hypotheses, counting those that have ended.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from megaplato.config import SampleLayout
from megaplato.data.layouts import style_of
from megaplato.data.sample import KNOWLEDGE, Sample
from megaplato.errors import DivergedError
from megaplato.inference.options import DecodingOptions
from megaplato.inference.penalties import Penalties
from megaplato.text.tokenizers import Tokenizer
from megaplato.text.tokenizers.chat import ChatTokenizer

_USUAL_NUCLEUS = 512  # tokens, which are enough for most steps of top-p sampling


class Prompt(NamedTuple):
    """A context to generate replies for, with the settings that differ from one prompt to the next."""

    sample: Sample  # with an empty response
    z: int | None = None
    seed: int = 0  # each prompt has its own, so that its samples do not depend on the batch
    draws: range | None = None  # which of `DecodingOptions.samples` this search makes. None is all
    forced: tuple[int, ...] = ()  # the ids with which its reply must begin
    dropped: int | None = None  # the oldest turns that did not fit. None without a chat template


def _reply_room(sample: Sample, layout: SampleLayout) -> int:
    """Returns the most tokens that a reply to this prompt can have, including its end token."""
    return layout.longest - sample.prefix - 1 if style_of(layout).is_templated else layout.max_response - 1


class Hypothesis(NamedTuple):
    """A candidate reply, as far as it has been generated."""

    prompt: int  # an index into the search's prompts
    draw: int = 0  # an index into that prompt's draws
    token_ids: tuple[int, ...] = ()
    has_ended: bool = False
    log_probability: float = 0.0
    score: float = 0.0
    parent: int = 0  # the index, among the last step's live hypotheses, of the one that it continues


# Returns the next token's logits for each hypothesis, which the search may overwrite. The hypotheses come in the order
# of their prompts, and all have one length.
Logits = Callable[[Sequence[Hypothesis]], Tensor]


class Search:
    """The state of sampling or beam search for a batch of prompts."""

    def __init__(
        self,
        prompts: Sequence[Prompt],
        decoding: DecodingOptions,
        layout: SampleLayout,
        tokenizer: Tokenizer,
        is_enough: Callable[[int, str], bool] | None = None,
    ) -> None:
        """`is_enough` takes a prompt's index and the text of a reply so far, and returns True to end that reply."""
        self._decoding = decoding
        self._is_enough = is_enough
        self._tokenizer = tokenizer
        self._steps = [min(decoding.max_tokens, _reply_room(each.sample, layout)) for each in prompts]
        self._forced = [each.forced for each in prompts]
        self._banned = torch.tensor([tokenizer.unknown, tokenizer.mask])
        self._opening, self._closing = style_of(layout).delimiters(tokenizer)
        self._ends, self._decode = [self._closing], tokenizer.decode
        if style_of(layout).is_templated and isinstance(tokenizer, ChatTokenizer):
            self._ends, self._decode = tokenizer.ends, tokenizer.decode_reply
        draws = [each.draws or range(decoding.samples) for each in prompts]
        self._uniform = [
            self._random_numbers(each.seed, own, decoding.samples) for each, own in zip(prompts, draws, strict=True)
        ]
        self._context_endings = [self._ngram_endings(each.sample) for each in prompts] if decoding.block_ngrams else []
        self._penalties = Penalties(decoding, [each.sample.tokens[: each.sample.prefix + 1] for each in prompts])
        self._step = 0
        # Each prompt's candidates: samples in the order drawn, or beams best first.
        self.found = [[Hypothesis(prompt, draw) for draw in range(len(own))] for prompt, own in enumerate(draws)]
        self.live = [each for candidates in self.found for each in candidates]  # empty once the search is over

    @staticmethod
    def _random_numbers(seed: int, draws: range, samples: int) -> Iterator[np.ndarray]:
        """Yields, for each step, a uniform number for each of `draws`.

        They are columns of one [steps, samples] matrix, so a sample does not depend on how the draws are batched.
        """
        stream = np.random.PCG64(seed)
        generator = np.random.Generator(stream)
        stream.advance(draws.start)
        while True:
            yield generator.random(len(draws))
            stream.advance(samples - len(draws))

    def run(self, logits_of: Logits) -> list[list[Hypothesis]]:
        """Runs the search to its end, and returns `found`."""
        while self.live:
            self.advance(logits_of(self.live))
        return self.found

    def advance(self, logits: Tensor) -> None:
        """Takes one step, given the next token's logits for each of `live`."""
        log_probabilities = self._log_probabilities(logits, self.live, self._step)
        ids = self._choose(log_probabilities, self.live)
        choices = zip(self.live, ids.tolist(), log_probabilities.gather(1, ids).tolist(), strict=True)
        self.found = [[each for each in candidates if self._is_over(each)] for candidates in self.found]
        for row, (hypothesis, tokens, logprobs) in enumerate(choices):
            self.found[hypothesis.prompt] += self._continued(hypothesis, row, tokens, logprobs)
        is_beam = self._decoding.strategy == "beam"
        for candidates in self.found:
            candidates.sort(key=lambda each: -each.score if is_beam else each.draw)
            del candidates[self._decoding.width :]
        self._step += 1
        self.live = [each for candidates in self.found for each in candidates if not self._is_over(each)]

    def _is_over(self, hypothesis: Hypothesis) -> bool:
        return hypothesis.has_ended or self._step >= self._steps[hypothesis.prompt]

    def _continued(self, old: Hypothesis, row: int, tokens: list[int], logprobs: list[float]) -> Iterator[Hypothesis]:
        """Yields a new hypothesis for each of `tokens` that is not masked. `logprobs` are their log-probabilities."""
        for token, logprob in zip(tokens, logprobs, strict=True):
            if logprob > -np.inf:
                token_ids = old.token_ids if token in self._ends else (*old.token_ids, token)
                has_ended = token in self._ends or self._stops(old.prompt, token_ids)
                total = old.log_probability + logprob
                score = self._decoding.score(total, len(old.token_ids) + 1)
                yield Hypothesis(old.prompt, old.draw, token_ids, has_ended, total, score, row)

    def _stops(self, prompt: int, token_ids: tuple[int, ...]) -> bool:
        if not (self._decoding.stop or self._is_enough):
            return False
        text = self._decode(token_ids)
        if self._is_enough and self._is_enough(prompt, text):
            return True
        return any(stop in text for stop in self._decoding.stop)

    def _log_probabilities(self, logits: Tensor, live: Sequence[Hypothesis], step: int) -> Tensor:
        logits = logits.float()
        self._penalties.apply(logits, [each.prompt for each in live], [each.token_ids for each in live])
        if self._decoding.temperature != 1:
            logits.div_(self._decoding.temperature)
        if not math.isfinite(logits.sum()):
            raise DivergedError
        logits.index_fill_(1, self._banned.to(logits.device), -torch.inf)
        if logits.size(1) > self._tokenizer.size:  # the embedding is padded beyond the vocabulary
            logits[:, self._tokenizer.size :] = -torch.inf
        if step < self._decoding.min_tokens:
            logits[:, self._ends] = -torch.inf
        if self._decoding.block_ngrams:
            blocked = [(row, id_) for row, each in enumerate(live) for id_ in self._blocked(each)]
            if blocked:
                rows, ids = zip(*blocked, strict=True)
                logits[list(rows), list(ids)] = -torch.inf
        for row, each in enumerate(live):
            if step < len(forced := self._forced[each.prompt]):
                logits[row] = -torch.inf
                logits[row, forced[step]] = 0
        return logits.log_softmax(1)

    def _choose(self, log_probabilities: Tensor, live: Sequence[Hypothesis]) -> Tensor:
        """Returns the next token ids: [live, beams] in a beam search, and otherwise [live, 1]."""
        decoding = self._decoding
        vocabulary = log_probabilities.size(1)
        if decoding.strategy == "beam":
            return log_probabilities.topk(min(decoding.beams, vocabulary)).indices
        if decoding.strategy == "greedy":
            return log_probabilities.argmax(1, keepdim=True)
        if decoding.strategy == "topp" and decoding.top_p == 1:  # every token may be drawn, so none needs sorting
            return self._sample(log_probabilities.exp(), live)
        if decoding.strategy == "topp":
            values, ids = _sorted_nucleus(log_probabilities, decoding.top_p)
        else:
            values, ids = _top_with_ties(log_probabilities, min(decoding.top_k, vocabulary))
        weights = values.exp()
        if decoding.strategy == "topk_topp":
            weights /= weights.sum(1, keepdim=True)
        if decoding.strategy != "topk":
            weights.masked_fill_(weights.cumsum(1) - weights >= decoding.top_p, 0)
        return ids.gather(1, self._sample(weights, live))

    def _sample(self, weights: Tensor, live: Sequence[Hypothesis]) -> Tensor:
        """Returns a column of each row, [live, 1], sampled by inverse transform with its hypothesis's number."""
        totals = weights.cumsum(1)
        numbers = {prompt: next(self._uniform[prompt]) for prompt in {each.prompt for each in live}}
        uniform = totals.new_tensor([[numbers[each.prompt][each.draw]] for each in live])
        return torch.searchsorted(totals, uniform * totals[:, -1:])

    def _ngram_endings(self, sample: Sample) -> dict[tuple[int, ...], set[int]]:
        """Maps the first n - 1 ids of each n-gram in the context to its last ids. No n-gram spans two utterances."""
        prefix = zip(sample.tokens[: sample.prefix], sample.types, strict=False)
        context = [token for token, token_type in prefix if token_type != KNOWLEDGE]
        endings = defaultdict(set)
        for is_delimiter, utterance in groupby(context, key=lambda token: token in (self._opening, self._closing)):
            if not is_delimiter:
                for ngram in self._ngrams(tuple(utterance)):
                    endings[ngram[:-1]].add(ngram[-1])
        return dict(endings)

    def _ngrams(self, ids: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
        size = self._decoding.block_ngrams or 0
        return (ids[at : at + size] for at in range(len(ids) - size + 1))

    def _blocked(self, hypothesis: Hypothesis) -> set[int]:
        """Returns the ids that would repeat an n-gram of the context, or of the reply so far."""
        beginning = hypothesis.token_ids[1 - (self._decoding.block_ngrams or 0) :]
        own = {ngram[-1] for ngram in self._ngrams(hypothesis.token_ids) if ngram[:-1] == beginning}
        return own | self._context_endings[hypothesis.prompt].get(beginning, set())


def _sorted_nucleus(log_probabilities: Tensor, share: float) -> tuple[Tensor, Tensor]:
    """Returns each row's log-probabilities and ids, likeliest first, covering at least `share` of the probability.

    Sorting a whole vocabulary takes milliseconds for each row, so the top few hundred are tried first.
    """
    values, ids = log_probabilities.topk(min(_USUAL_NUCLEUS, log_probabilities.size(1)))
    if (values.exp().sum(1) >= share).all():
        return values, ids
    return log_probabilities.sort(dim=1, descending=True, stable=True)


def _top_with_ties(values: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Returns each row's k largest values and their ids, plus any ties with the k-th. Rows are padded with -inf."""
    top, ids = values.topk(min(k + 1, values.size(1)))
    least = top[:, k - 1 : k]
    if (top[:, k:] == least).any():
        top, ids = values.topk(int((values >= least).sum(1).max()))
    return top.masked_fill(top < least, -torch.inf), ids
