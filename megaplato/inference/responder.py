"""Generates candidate replies and ranks them.

A request becomes one or more prompts: one for each value of z, and several if it asks for very many samples. The
prompts of all requests are decoded in batches of bounded size. Each request's candidates are then scored by the ranker,
if there is one, and penalised for repetition.
"""

import logging
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import groupby, islice
from typing import Any, NamedTuple, Self

import torch

from megaplato.data.layouts import style_of
from megaplato.data.layouts.chat import template_of
from megaplato.data.utterances import Utterance
from megaplato.errors import UserError
from megaplato.inference.cache import KVCache
from megaplato.inference.footprint import CacheFootprint, footprint_of
from megaplato.inference.loading import LoadedModel, load
from megaplato.inference.options import DecodingOptions
from megaplato.inference.parsing import ReplyFormat, ReplyParser, reply_format_of
from megaplato.inference.path_cache import PathCache
from megaplato.inference.prefix_cache import PrefixCache
from megaplato.inference.repetition import PENALTY, repeats, trigrams_of
from megaplato.inference.response_templates import opening_of_call
from megaplato.inference.scoring import coherences
from megaplato.inference.search import Hypothesis, Prompt, Search
from megaplato.model.spec import ModelSpec
from megaplato.model.weights import StoredModel
from megaplato.objectives import objective_of
from megaplato.seeds import derive_seed
from megaplato.text.message import NO_EXTRAS, ToolCall
from megaplato.text.templates.constraints import ASSISTANT

log = logging.getLogger(__name__)

_MOST_HYPOTHESES = 256  # live hypotheses that fill a batch
_CACHE_VALUES = 2**27  # a batch's KV cache may always have this many elements
_WEIGHTS_FOR_A_CACHE_VALUE = 8  # gives a large model's cache most of the memory that loading.py leaves free
_USUAL_REPLY = 256  # the tokens that a batch plans for each reply. The cache grows if a reply is longer
_SHARE_FOR_A_REPLY = 8  # old turns are dropped until an eighth of the context is left for the reply,
_AMPLE_REPLY = 4096  # or this many tokens
_LONGEST_RANKED = 512  # the default max_tokens with a ranker, since one long candidate delays all the others
_RECENT_TURNS = 64  # the recent turns that the repetition penalty and the seed depend on
_RECENT_CHARACTERS = 2**16  # of those turns, for the repetition penalty

Cache = KVCache | PathCache
IsEnough = Callable[[Utterance, str], bool]  # whether the reply to a request may end, given its text so far


@dataclass(frozen=True)
class Candidate:
    """One generated reply, with its scores."""

    text: str  # without its reasoning and its tool calls
    score: float  # for ranking: `coherence` if there is a ranker, else `decode_score`; minus any penalty
    decode_score: float  # its log-probability, adjusted for its length
    coherence: float | None  # the ranker's probability that it is a true reply
    z: int | None
    tokens: int  # how many were generated
    has_ended: bool  # false if it was cut off at `max_tokens`, or at the end of the context
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    dropped_turns: int | None = None  # the oldest turns that did not fit in the prompt. None without a chat template

    def to_message(self) -> dict[str, Any]:
        """Returns the reply as a message in OpenAI's format."""
        message: dict[str, Any] = {"role": ASSISTANT, "content": self.text or (None if self.tool_calls else "")}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [call.to_openai() for call in self.tool_calls]
        return message


@dataclass
class PromptBatch:
    """Prompts that are decoded together."""

    requests: list[Utterance] = field(default_factory=list)  # one for each prompt
    prompts: list[Prompt] = field(default_factory=list)
    fullness: float = 0  # their share of the limit on hypotheses or on the cache, whichever is larger. 1 is full


class GeneratedSequence(NamedTuple):
    """A finished hypothesis that has not yet been parsed or ranked, with its prompt and request."""

    request: Utterance
    prompt: Prompt
    hypothesis: Hypothesis


def best(candidates: list[Candidate]) -> Candidate:
    return max(candidates, key=lambda candidate: candidate.score)


def default_decoding(spec: ModelSpec) -> Mapping[str, Any]:
    """Returns a model's default decoding options.

    A model with a chat template draws one sample of any length, as it would in other programs. If it ranks its own
    replies, it draws several to choose from.
    """
    objective = objective_of(spec)
    if not spec.style.is_templated:
        return objective.decoding
    usual = {"top_k": 40, "temperature": 0.7, "max_tokens": spec.reading_layout.longest}
    if not objective.ranks_replies:
        return usual
    return {**usual, "max_tokens": min(spec.reading_layout.longest, _LONGEST_RANKED), **objective.decoding}


def load_ranker(stored: StoredModel, device: str | None, dtype: str | None) -> LoadedModel:
    """Loads a model's evaluator if it has one, and otherwise the model itself."""
    ranker = stored.evaluator or stored
    if not objective_of(ranker.spec).ranks_replies:
        raise UserError(
            f"{ranker.name} cannot rank: it is a {ranker.spec.objective.name} model, with no evaluator beside it."
        )
    return load(ranker, device, dtype)


@dataclass(frozen=True)
class Responder:
    """A generator, an optional ranker and decoding options, which together turn requests into scored candidates."""

    generator: LoadedModel
    ranker: LoadedModel | None
    decoding: DecodingOptions
    prefix_cache: PrefixCache = field(default_factory=PrefixCache)

    def __post_init__(self) -> None:
        footprint_of(self.generator.model)  # measured now, since only one of a server's threads may run the model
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
        """Loads a generator and its ranker. `options` are fields of `DecodingOptions`.

        With no `ranker`, the model's evaluator ranks, or else the model itself if it can.
        """
        objective = objective_of(stored.spec)
        if not objective.writes_replies:
            advice = " It is an evaluator: give it to a generator as --ranker." if objective.ranks_replies else ""
            raise UserError(f"{stored.name} writes no replies.{advice}")
        decoding = DecodingOptions.of(default_decoding(stored.spec), **options)
        can_think = reply_format_of(stored.spec.sample_layout, stored.tokenizer).has_reasoning
        if decoding.think and not can_think:
            raise UserError(f"{stored.name} has no chat template that supports reasoning. Leave out think.")
        ranker = ranker or stored.evaluator
        loaded_ranker = load_ranker(ranker, device, dtype) if ranker else None
        generator = load(stored, device, dtype)
        if loaded_ranker is None and objective.ranks_replies:
            loaded_ranker = generator
        if loaded_ranker is None and objective.latents:
            log.warning(
                "This latent model has no evaluator, so its replies are ranked by likelihood. That is not comparable "
                "between values of z, and favours bland replies. Train stage 2.2, or give any evaluator as --ranker."
            )
        return cls(generator, loaded_ranker, decoding)

    @property
    def reply_format(self) -> ReplyFormat:
        return reply_format_of(self.generator.layout, self.generator.tokenizer)

    @property
    def usual_speaker(self) -> str | None:
        """The model's default speaker, or None if its samples show no names."""
        layout = self.generator.layout
        return (layout.speaker or ASSISTANT) if style_of(layout).shows_names else None

    @property
    def writes_one_candidate(self) -> bool:
        return self.candidate_count(self.decoding) == 1

    def candidate_count(self, decoding: DecodingOptions) -> int:
        """Returns how many candidates are generated for one request with these options."""
        return max(1, self.generator.objective.latents) * decoding.width

    def check_tools(self, request: Utterance) -> None:
        """Raises UserError if the request has tools, tool calls or tool results that the model cannot handle."""
        if not (request.tools or any(turn.extras.calls for turn in request.history())):
            return
        layout, advice = self.generator.layout, "Leave out the tools, their calls and their results."
        if not (style_of(layout).is_templated and template_of(layout, self.generator.tokenizer).holds_tools):
            raise UserError(f"This model takes no tools: it has no chat template that supports them. {advice}")
        if request.tools and not self.reply_format.has_calls:
            raise UserError(
                "This model's calls cannot be parsed: its template writes them in a form that is not known, and its "
                f"tokenizer_config.json has no response_template that reads them. {advice}"
            )
        if request.before and request.before.extras.calls:
            raise UserError("The last message calls a tool, so a tool's message with the result must follow it.")

    def candidates(self, requests: Iterable[Utterance], is_enough: IsEnough | None = None) -> Iterator[list[Candidate]]:
        """Yields each request's candidates, ordered by z and then as the search found them.

        A request's own text is ignored, so a true reply can serve as the request for a generated one.
        """
        generated = (each for batch in self.batches(requests) for each in self._search(batch, is_enough))
        for _, own in groupby(generated, key=lambda each: each.request):
            yield self.ranked(list(own))

    @property
    def cache_type(self) -> type[Cache]:
        wrapped = self.generator.spec.wrapped
        return PathCache if wrapped and not wrapped.takes_trees else KVCache

    @property
    def footprint(self) -> CacheFootprint:
        return footprint_of(self.generator.model)

    @property
    def cache_tokens(self) -> int:
        """The number of tokens in the KV cache at which a batch is full."""
        return max(_CACHE_VALUES, self.footprint.weights // _WEIGHTS_FOR_A_CACHE_VALUE) // self.footprint.per_token

    def batches(self, requests: Iterable[Utterance]) -> Iterator[PromptBatch]:
        """Yields the requests' prompts in batches. No batch is over capacity, unless it holds a single prompt."""
        layout, most_tokens = self.generator.layout, self.cache_tokens
        reply_tokens = min(
            self.decoding.max_tokens, _USUAL_REPLY if style_of(layout).is_templated else layout.max_response
        )
        batch, hypotheses, longest, prefilled = PromptBatch(), 0, 0, 0

        def fullness(prompts: int) -> float:
            """Returns the batch's share of its capacity. Recurrent layers pad all prompts to the longest."""
            prefixes = prompts * longest if self.footprint.states else prefilled
            tokens = prefixes + hypotheses * self.footprint.tokens_of_candidate(longest, reply_tokens)
            return max(hypotheses / _MOST_HYPOTHESES, tokens / most_tokens)

        for given in requests:
            request = replace(given, text="", extras=NO_EXTRAS)  # also a new object, so that equal requests stay apart
            for prompt in self._prompts(request, most_tokens, reply_tokens):
                own = self.decoding.beams if self.decoding.strategy == "beam" else len(prompt.draws or ())
                length = prompt.sample.prefix
                hypotheses, longest, prefilled = hypotheses + own, max(longest, length), prefilled + length
                if batch.prompts:
                    prefilled -= self.cache_type.shared_length(
                        self.generator.model, batch.prompts[-1].sample, prompt.sample
                    )
                if batch.prompts and fullness(len(batch.prompts) + 1) > 1:
                    yield batch
                    batch, hypotheses, longest, prefilled = PromptBatch(), own, length, length
                batch.requests.append(request)
                batch.prompts.append(prompt)
                batch.fullness = fullness(len(batch.prompts))
        if batch.prompts:
            yield batch

    def _build_prompt(self, request: Utterance) -> Prompt:
        layout, tokenizer = self.generator.layout, self.generator.tokenizer
        if not style_of(layout).is_templated:
            known = sum(map(len, tokenizer.encode(request.knowledge))) + len(request.knowledge) - 1
            if 0 < layout.max_knowledge < known:
                _warn_once(f"The knowledge is cut to data.max_knowledge={layout.max_knowledge} tokens.")
            return Prompt(request.fitted(layout, tokenizer))
        room = max(1, min(self.decoding.max_tokens, layout.longest // _SHARE_FOR_A_REPLY, _AMPLE_REPLY))
        sample, dropped = request.prompt(layout, tokenizer, room, False if request.must_call else self.decoding.think)
        forced = opening_of_call(template_of(layout, tokenizer), request.must_call) if request.must_call else ()
        return Prompt(sample, forced=forced, dropped=dropped)

    def _prompts(self, request: Utterance, most_tokens: int, reply_tokens: int) -> list[Prompt]:
        """Returns a request's prompts.

        Each draws as many samples as fit in a cache of `most_tokens`, assuming replies of `reply_tokens`.
        """
        prompt = self._build_prompt(request)
        seed = secrets.randbits(63) if self.decoding.seed is None else self.decoding.seed
        seed = derive_seed(seed, *_recent(request))
        latents = self.generator.objective.latents
        seeds: dict[int | None, int] = {z: derive_seed(seed, z) for z in range(latents)} if latents else {None: seed}
        draws = range(self.decoding.samples)
        each = self.footprint.tokens_of_candidate(prompt.sample.prefix, reply_tokens)
        at_once = max(1, min(_MOST_HYPOTHESES, (most_tokens - prompt.sample.prefix) // each))
        return [
            prompt._replace(z=z, seed=own_seed, draws=draws[first : first + at_once])
            for z, own_seed in seeds.items()
            for first in draws[::at_once]
        ]

    @torch.inference_mode()
    def start(self, batch: PromptBatch, is_enough: IsEnough | None = None) -> tuple[Search, Cache]:
        """Prefills a batch's prompts, and returns its search and its cache."""
        generator = self.generator
        by_prompt = (lambda prompt, text: is_enough(batch.requests[prompt], text)) if is_enough else None
        search = Search(batch.prompts, self.decoding, generator.layout, generator.tokenizer, by_prompt)
        return search, self.cache_type.prefill(generator, batch.prompts, self.prefix_cache)

    @torch.inference_mode()
    def _search(self, batch: PromptBatch, is_enough: IsEnough | None = None) -> list[GeneratedSequence]:
        search, kv_cache = self.start(batch, is_enough)
        return self.generated(batch, search.run(kv_cache.step))

    def generated(self, batch: PromptBatch, found: list[list[Hypothesis]]) -> list[GeneratedSequence]:
        """Returns those of a batch's hypotheses that become candidates: all, or only each prompt's best beam."""
        generated = []
        for request, prompt, hypotheses in zip(batch.requests, batch.prompts, found, strict=True):
            if self.generator.objective.keeps_best_beam_only and self.decoding.strategy == "beam":
                hypotheses = [max(hypotheses, key=lambda each: (each.has_ended, each.score))]
            generated += [GeneratedSequence(request, prompt, each) for each in hypotheses]
        return generated

    def parser(self, request: Utterance, prompt: Prompt) -> ReplyParser:
        """Returns a parser for one reply to the prompt."""
        tokens = prompt.sample.tokens[: prompt.sample.prefix + 1]
        return ReplyParser(self.reply_format, tokens, request.tools, self.decoding.stop)

    def ranked(self, generated: list[GeneratedSequence]) -> list[Candidate]:
        """Parses and scores all sequences of one request, and returns them as candidates in the same order."""
        request = generated[0].request
        replies = [self.parser(request, prompt).whole(each.token_ids, each.has_ended) for _, prompt, each in generated]
        texts = {each.hypothesis.token_ids: reply.text for each, reply in zip(generated, replies, strict=True)}
        coherence_of = self._coherences(request, texts)
        context = trigrams_of(_newest_text(_recent(request)))
        candidates = []
        for (_, prompt, each), (text, reasoning, calls) in zip(generated, replies, strict=True):
            coherence = coherence_of.get(each.token_ids)
            score = each.score if coherence is None else coherence
            if self.decoding.repetition_penalty and (not each.has_ended or repeats(text, each.token_ids, context)):
                score -= PENALTY
            scores = score, each.score, coherence
            parts = reasoning, calls if request.has_parallel_calls else calls[:1], prompt.dropped
            candidates.append(Candidate(text, *scores, prompt.z, len(each.token_ids), each.has_ended, *parts))
        return candidates

    def _coherences(self, request: Utterance, texts: dict[tuple[int, ...], str]) -> dict[tuple[int, ...], float]:
        """Returns the ranker's probability for each distinct reply, by its token ids.

        The ranker gets the generated ids themselves if it has the generator's tokenizer and they can hold no stop
        string or markup. Otherwise the text is tokenized again.
        """
        if self.ranker is None:
            return {}
        tokenizer = self.ranker.tokenizer
        is_plain = not (self.decoding.stop or style_of(self.generator.layout).is_templated)
        takes_ids = is_plain and tokenizer.files == self.generator.tokenizer.files
        replies = map(list, texts) if takes_ids else tokenizer.encode(list(texts.values()))
        samples = (request.fitted(self.ranker.layout, tokenizer, token_ids) for token_ids in replies)
        return dict(zip(texts, coherences(self.ranker, samples), strict=True))


@cache
def _warn_once(message: str) -> None:
    log.warning("%s", message)


def _recent(request: Utterance) -> list[str]:
    return [earlier.text for earlier in islice(request.history(), _RECENT_TURNS)]


def _newest_text(turns: list[str]) -> Iterator[str]:
    """Yields the turns, newest first, up to a limit on characters. A megabyte's trigrams would stall a server."""
    room = _RECENT_CHARACTERS
    for text in turns:
        if room > 0:
            yield text[-room:]
        room -= len(text)
