"""Writes candidate replies and ranks them.

A request becomes prompts: one for each value of z, and several if it asks for very many samples. The prompts of all
requests are searched in batches of bounded size. Each request's candidates are then scored by the ranker, if there is
one, and penalised for repetition.
"""

import logging
import secrets
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import groupby, islice
from typing import Any, NamedTuple, Self

import torch

from megaplato.data.utterances import Utterance
from megaplato.errors import UserError
from megaplato.inference.cache import KVCache
from megaplato.inference.loading import Loaded, load
from megaplato.inference.memory import Memory
from megaplato.inference.options import Decoding
from megaplato.inference.repetition import PENALTY, repeats, trigrams_of
from megaplato.inference.scoring import coherences
from megaplato.inference.search import Hypothesis, Prompt, Search
from megaplato.inference.stopping import final_text
from megaplato.model.spec import ModelSpec
from megaplato.model.weights import StoredModel
from megaplato.objectives import objective_of
from megaplato.seeds import derive_seed
from megaplato.text.templates.template import ASSISTANT

log = logging.getLogger(__name__)

_ROWS_AT_ONCE = 256  # live hypotheses that fill a batch
_CACHE_VALUES = 2**27  # numbers in the KV cache that fill a batch, at least
_WEIGHTS_FOR_A_CACHE_VALUE = 8  # a large model's cache gets most of the room that loading.py leaves beside it
_REMEMBERED_TURNS = 64  # for the repetition penalty and the seed
_REMEMBERED_CHARACTERS = 2**16  # of those turns, for the repetition penalty


@dataclass(frozen=True)
class Candidate:
    text: str
    score: float  # what ranks it: `coherence` if there is a ranker, else `decode_score`; less any penalty
    decode_score: float  # its log-probability, adjusted for its length
    coherence: float | None  # the ranker's probability that it is a true reply
    z: int | None
    tokens: int  # how many were written for it
    has_ended: bool  # false if it was cut off at `max_tokens`


@dataclass
class Batch:
    """Prompts that are searched together."""

    requests: list[Utterance] = field(default_factory=list)  # each prompt's
    prompts: list[Prompt] = field(default_factory=list)
    fullness: float = 0  # the share that they take of the rows or of the cache. It is full at 1


class Written(NamedTuple):
    request: Utterance
    z: int | None
    hypothesis: Hypothesis


def best(candidates: list[Candidate]) -> Candidate:
    return max(candidates, key=lambda candidate: candidate.score)


def default_decoding(spec: ModelSpec) -> Mapping[str, Any]:
    """A model in a chat template replies as other programs would have it: with one sample, of any length."""
    if spec.sample_layout.is_templated:
        return {"top_k": 40, "temperature": 0.7, "max_tokens": spec.sample_layout.max_response - 1}
    return objective_of(spec).decoding


def load_ranker(stored: StoredModel, device: str | None, dtype: str | None) -> Loaded:
    """Loads a model's evaluator if it has one, and otherwise the model itself."""
    ranker = stored.evaluator or stored
    if not objective_of(ranker.spec).ranks_replies:
        raise UserError(
            f"{ranker.name} cannot rank: it is a {ranker.spec.objective.name} model, with no evaluator beside it."
        )
    return load(ranker, device, dtype)


@dataclass(frozen=True)
class Responder:
    generator: Loaded
    ranker: Loaded | None
    decoding: Decoding
    memory: Memory = field(default_factory=Memory)

    def __post_init__(self) -> None:
        tokenizer = self.generator.tokenizer
        for token, bias in self.decoding.logit_bias.items():
            if not 0 <= token < tokenizer.size:
                raise UserError(
                    f"logit_bias has the token {token}, and this model's ids go from 0 to {tokenizer.size - 1}. "
                    "Take the ids from its own tokenizer."
                )
            if bias > 0 and token in (tokenizer.unknown, tokenizer.mask):
                raise UserError(f"logit_bias favours the token {token}, which this model never writes. Leave it out.")

    @classmethod
    def load(
        cls, stored: StoredModel, ranker: StoredModel | None, device: str | None, dtype: str | None, **options: Any
    ) -> Self:
        """With no `ranker`, the model's evaluator ranks, or else the model if it can. `options` are Decoding's."""
        objective = objective_of(stored.spec)
        if not objective.writes_replies:
            advice = " It is an evaluator: give it to a generator as --ranker." if objective.ranks_replies else ""
            raise UserError(f"{stored.name} writes no replies.{advice}")
        decoding = Decoding.of(default_decoding(stored.spec), **options)
        ranker = ranker or stored.evaluator
        judge = load_ranker(ranker, device, dtype) if ranker else None
        generator = load(stored, device, dtype)
        if judge is None and objective.ranks_replies:
            judge = generator
        if judge is None and objective.latents:
            log.warning(
                "This latent model has no evaluator, so its replies are ranked by likelihood. That is not comparable "
                "between values of z, and favours bland replies. Train stage 2.2, or give any evaluator as --ranker."
            )
        return cls(generator, judge, decoding)

    @property
    def usual_speaker(self) -> str | None:
        """Whom the model speaks as unless it is told, if it shows names."""
        layout = self.generator.spec.sample_layout
        return (layout.speaker or ASSISTANT) if layout.shows_names else None

    @property
    def writes_one_candidate(self) -> bool:
        return self.candidate_count(self.decoding) == 1

    def candidate_count(self, decoding: Decoding) -> int:
        """How many candidates are written side by side for a request, with these options."""
        return max(1, self.generator.objective.latents) * decoding.width

    def candidates(self, requests: Iterable[Utterance]) -> Iterator[list[Candidate]]:
        """Each request's candidates, in the order of z and then as they were found. Its own text is never read."""
        written = (each for batch in self.batches(requests) for each in self._search(batch))
        for _, own in groupby(written, key=lambda each: each.request):
            yield self.ranked(list(own))

    def batches(self, requests: Iterable[Utterance]) -> Iterator[Batch]:
        """None is over full, unless it is a single prompt that is."""
        spec = self.generator.spec
        weights = sum(parameter.numel() for parameter in self.generator.model.parameters())
        most_tokens = max(_CACHE_VALUES, weights // _WEIGHTS_FOR_A_CACHE_VALUE) // (2 * spec.layers * spec.key_width)
        reply_tokens = min(self.decoding.max_tokens, spec.sample_layout.max_response)
        batch = Batch()
        for given in requests:
            request = replace(given, text="")  # also a new object, so that equal requests in a row stay apart
            for prompt in self._prompts(request, most_tokens, reply_tokens):
                rows = self.decoding.beams if self.decoding.strategy == "beam" else len(prompt.draws or ())
                share = max(rows / _ROWS_AT_ONCE, (prompt.sample.prefix + rows * reply_tokens) / most_tokens)
                if batch.prompts and batch.fullness + share > 1:
                    yield batch
                    batch = Batch()
                batch.requests.append(request)
                batch.prompts.append(prompt)
                batch.fullness += share
        if batch.prompts:
            yield batch

    def _prompts(self, request: Utterance, most_tokens: int, reply_tokens: int) -> list[Prompt]:
        """Each has as many of the samples as fit in a cache of `most_tokens`, if each comes to `reply_tokens`."""
        layout, tokenizer = self.generator.spec.sample_layout, self.generator.tokenizer
        sample = request.fitted(layout, tokenizer)
        known = sum(map(len, tokenizer.encode(request.knowledge))) + len(request.knowledge) - 1
        if 0 < layout.max_knowledge < known:
            _warn_once(f"The system prompt or knowledge is cut to data.max_knowledge={layout.max_knowledge} tokens.")
        seed = secrets.randbits(63) if self.decoding.seed is None else self.decoding.seed
        seed = derive_seed(seed, *_recent(request))
        latents = self.generator.objective.latents
        seeds: dict[int | None, int] = {z: derive_seed(seed, z) for z in range(latents)} if latents else {None: seed}
        draws = range(self.decoding.samples)
        at_once = max(1, min(_ROWS_AT_ONCE, (most_tokens - sample.prefix) // reply_tokens))
        return [
            Prompt(sample, z, own_seed, draws[first : first + at_once])
            for z, own_seed in seeds.items()
            for first in draws[::at_once]
        ]

    @torch.inference_mode()
    def start(self, batch: Batch) -> tuple[Search, KVCache]:
        """Feeds a batch's prompts."""
        generator = self.generator
        search = Search(batch.prompts, self.decoding, generator.spec.sample_layout, generator.tokenizer)
        return search, KVCache.prefill(generator, batch.prompts, self.memory)

    @torch.inference_mode()
    def _search(self, batch: Batch) -> list[Written]:
        search, kv_cache = self.start(batch)
        return self.written(batch, search.run(kv_cache.step))

    def written(self, batch: Batch, found: list[list[Hypothesis]]) -> list[Written]:
        """The hypotheses that become candidates, of those that a batch's search has found."""
        written = []
        for request, prompt, hypotheses in zip(batch.requests, batch.prompts, found, strict=True):
            if self.generator.objective.keeps_best_beam_only and self.decoding.strategy == "beam":
                hypotheses = [max(hypotheses, key=lambda each: (each.has_ended, each.score))]
            written += [Written(request, prompt.z, each) for each in hypotheses]
        return written

    def ranked(self, written: list[Written]) -> list[Candidate]:
        """Scores all that was written for one request."""
        request, decode = written[0].request, self.generator.tokenizer.decode
        texts = {each.pieces: final_text(decode(each.pieces), self.decoding.stop) for _, _, each in written}
        judged = self._coherences(request, texts)
        context = trigrams_of(_newest_text(_recent(request)))
        candidates = []
        for _, z, each in written:
            text = texts[each.pieces]
            coherence = judged.get(each.pieces)
            score = each.score if coherence is None else coherence
            if self.decoding.repetition_penalty and (not each.has_ended or repeats(text, each.pieces, context)):
                score -= PENALTY
            candidates.append(Candidate(text, score, each.score, coherence, z, len(each.pieces), each.has_ended))
        return candidates

    def _coherences(self, request: Utterance, texts: dict[tuple[int, ...], str]) -> dict[tuple[int, ...], float]:
        """The ranker's verdict on each different reply.

        It reads the very ids if it has the generator's tokenizer, and they can hold no stop text.
        """
        if self.ranker is None:
            return {}
        tokenizer = self.ranker.tokenizer
        takes_ids = tokenizer.files == self.generator.tokenizer.files and not self.decoding.stop
        replies = map(list, texts) if takes_ids else tokenizer.encode(list(texts.values()))
        layout = self.ranker.spec.sample_layout
        samples = (request.fitted(layout, tokenizer, pieces) for pieces in replies)
        return dict(zip(texts, coherences(self.ranker, samples), strict=True))


@cache
def _warn_once(message: str) -> None:
    log.warning("%s", message)


def _recent(request: Utterance) -> list[str]:
    return [earlier.text for earlier in islice(request.history(), _REMEMBERED_TURNS)]


def _newest_text(turns: list[str]) -> Iterator[str]:
    """The turns, newest first, as far as they are remembered. A megabyte's trigrams would hold up a server."""
    room = _REMEMBERED_CHARACTERS
    for text in turns:
        if room > 0:
            yield text[-room:]
        room -= len(text)
