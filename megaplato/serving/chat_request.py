"""Parses the body of a chat completion request. Anything wrong with it raises a UserError."""

import json
import math
from dataclasses import asdict, replace
from itertools import islice
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, Field, StrictBool, ValidationError

from megaplato.data.utterances import Utterance
from megaplato.errors import UserError
from megaplato.inference.options import LEAST_TEMPERATURE, DecodingOptions, Strategy
from megaplato.inference.requests import request_for
from megaplato.inference.responder import Responder
from megaplato.inference.tools import offering

MOST_CANDIDATES = 128  # for one request, unless the model writes more by default
_MOST_MESSAGES = 2048
_MOST_IGNORED = 32  # the most ignored fields that a response lists
# OpenAI's fields that could not change a reply: they are for its billing, logs and speed.
_WITHOUT_EFFECT = frozenset(
    {"model", "user", "safety_identifier", "metadata", "store", "service_tier", "prediction"}
    | {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"}
)

_Name = Annotated[str, Field(max_length=256)]
_listed = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)


class _RequestMessage(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Any = None  # request_for checks it
    refusal: str | None = None
    name: _Name | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None  # as some servers name it
    tool_calls: Any = None
    tool_call_id: str | None = None
    function_call: Any = None


class _StreamOptions(BaseModel):
    include_usage: bool | None = None


class _TemplateVariables(BaseModel, extra="allow"):
    enable_thinking: bool | None = None


class ChatRequest(BaseModel, extra="allow"):
    """The fields of a chat completion request. A null field counts as absent.

    Apps send fields that this server does not know, so those are reported by `ignored_fields` and not refused.
    """

    # OpenAI's
    messages: list[_RequestMessage] = Field(max_length=_MOST_MESSAGES)
    n: int | None = Field(None, ge=1, le=MOST_CANDIDATES)
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    temperature: float | None = Field(None, ge=0)
    top_p: float | None = Field(None, ge=0, le=1)
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    seed: int | None = None
    stop: Annotated[list[_Name], Field(max_length=16), _listed] | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[int, float] | None = Field(None, fail_fast=True)  # or each bad entry would get its own error
    tools: Any = None  # `offering` checks these two
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    # vLLM's and llama.cpp's
    chat_template_kwargs: _TemplateVariables | None = None
    # OpenAI's, which are read only to refuse what cannot be done
    logprobs: bool | None = None
    top_logprobs: int | None = None
    functions: Any = None
    function_call: Any = None
    response_format: dict[str, Any] | None = None
    modalities: Annotated[list[str], Field(max_length=16)] | None = None
    # megaplato's
    speaker: _Name | None = None
    persona: Annotated[list[str], Field(max_length=_MOST_MESSAGES), _listed] | None = None
    show_candidates: bool | None = None
    strategy: Strategy | None = None
    top_k: int | None = None
    beams: int | None = None
    samples: int | None = None
    min_tokens: int | None = None
    length_penalty: float | None = None
    block_ngrams: int | None = None
    repeat_penalty: float | None = None
    repetition_penalty: StrictBool | float | None = None  # a number is `repeat_penalty`, as other servers have it

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            fields = json.loads(body)
        except (ValueError, RecursionError) as error:
            raise UserError(f"The body is not JSON: {error}.") from None
        if not isinstance(fields, dict):
            raise UserError(
                'The body must be a JSON object, such as {"messages": [{"role": "user", "content": "Hi"}]}.'
            )
        try:
            parsed = cls.model_validate(fields)
        except ValidationError as error:
            first = error.errors()[0]
            problem = "Input should be an object" if first["type"] == "model_type" else first["msg"]
            raise UserError(f"{'.'.join(map(str, first['loc']))}: {problem}.") from None
        parsed._refuse_unsupported()
        return parsed

    def _refuse_unsupported(self) -> None:
        if self.logprobs or self.top_logprobs:
            raise UserError("logprobs is not offered. Each choice has a decode_score, and `megaplato score` has more.")
        if self.function_call != "none" and (self.functions or self.function_call not in (None, "auto")):
            raise UserError("functions and function_call are not offered. Send tools and tool_choice.")
        if self.modalities and self.modalities != ["text"]:
            raise UserError('The model writes only text, so modalities can only be ["text"].')
        if self.response_format and self.response_format.get("type") != "text":
            raise UserError("The model cannot be held to a format, so the type of response_format can only be text.")

    @property
    def choices(self) -> int:
        return self.n or 1

    @property
    def _thinks(self) -> bool | None:
        """Returns whether the request asks for reasoning, or None if it does not say. All efforts count alike."""
        if self.chat_template_kwargs and self.chat_template_kwargs.enable_thinking is not None:
            return self.chat_template_kwargs.enable_thinking
        return None if self.reasoning_effort is None else self.reasoning_effort != "none"

    def ignored_fields(self, responder: Responder) -> list[str]:
        """Returns the fields that might have changed the reply, and that this server or its model does not offer."""
        fields = dict(self.model_extra or {})
        variables = dict(self.chat_template_kwargs or ())
        if self._thinks and not responder.reply_format.has_reasoning:
            fields["reasoning_effort"] = self.reasoning_effort
        else:
            variables.pop("enable_thinking", None)
        fields |= {f"chat_template_kwargs.{name}": value for name, value in variables.items()}
        given = (name for name, value in fields.items() if value not in (None, [], {}))
        return [name[:64] for name in islice((name for name in given if name not in _WITHOUT_EFFECT), _MOST_IGNORED)]

    def request(self, responder: Responder) -> Utterance:
        if self.speaker and not responder.usual_speaker:
            raise UserError("This model was not trained with the names of speakers, so it cannot speak as one.")
        turns = [message.model_dump(exclude_unset=True) for message in self.messages]
        try:
            request = request_for(turns, self.speaker, self.persona or (), (), responder.usual_speaker)
        except TypeError:
            raise UserError("Each message's content must be a string, or a list of parts that have a text.") from None
        request = offering(request, self.tools, self.tool_choice, self.parallel_tool_calls)
        responder.check_tools(request)
        return request

    def decoding(self, responder: Responder) -> DecodingOptions:
        """Returns the server's decoding options, overridden by the request's, with enough candidates for `n`."""
        think = self._thinks if responder.reply_format.has_reasoning else None
        decoding = DecodingOptions.of(asdict(responder.decoding), think=think, **self._options(responder.decoding))
        objective = responder.generator.objective
        prompts = max(1, objective.latents)
        needed = math.ceil(self.choices / prompts)  # from each prompt
        if decoding.draws_at_random:
            decoding = replace(decoding, samples=max(decoding.samples, needed))
        elif decoding.strategy == "beam" and not objective.keeps_best_beam_only:
            decoding = replace(decoding, beams=max(decoding.beams, needed))
        elif needed > 1:
            raise UserError(
                f"n is {self.n}, and this decoding writes only {prompts} candidate(s). For more, sample with a "
                "temperature above 0 and a top_p or top_k."
            )
        count = responder.candidate_count(decoding)
        most = max(MOST_CANDIDATES, responder.candidate_count(responder.decoding))
        if count > max(most, math.ceil(MOST_CANDIDATES / prompts) * prompts):  # `n` is rounded up to a count for each z
            option = "beams" if decoding.strategy == "beam" else "samples"
            raise UserError(
                f"That is {count:,} candidates, and the limit is {most}. Set {option} to {most // prompts} or less."
            )
        return decoding

    def _options(self, usual: DecodingOptions) -> dict[str, Any]:
        """Returns the request's fields as options of `DecodingOptions`. A max_tokens of -1 asks for no limit."""
        names = "beams", "samples", "min_tokens", "seed", "length_penalty", "block_ngrams", "logit_bias"
        options = self.model_dump(include={*names, "presence_penalty", "frequency_penalty", "repeat_penalty"})
        most_tokens = self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        if most_tokens != -1:
            options["max_tokens"] = most_tokens
        if self.stop:
            options["stop"] = [text for text in self.stop if text]
        if isinstance(self.repetition_penalty, bool):
            options["repetition_penalty"] = self.repetition_penalty
        elif self.repetition_penalty is not None:
            options["repeat_penalty"] = self.repetition_penalty
        return options | self._sampling(usual)

    def _sampling(self, usual: DecodingOptions) -> dict[str, Any]:
        """Returns the strategy, temperature, top_k and top_p. A top_p of 1 or a top_k of 0 or -1 means no limit."""
        strategy = self.strategy or ("beam" if self.beams else None)
        wants_samples = (self.samples or 1) > 1
        if self.top_p == 0 or (self.temperature is not None and self.temperature < LEAST_TEMPERATURE):
            if wants_samples:
                name = "top_p" if self.top_p == 0 else "temperature"
                raise UserError(f"With a {name} of 0 there is only one reply. Raise it, or set samples to 1.")
            return {"strategy": "beam" if strategy == "beam" else "greedy", "temperature": 1.0}
        lifts_top_k = self.top_k in (0, -1)
        top_k = None if lifts_top_k else self.top_k
        top_p = None if self.top_p == 1 and strategy in ("greedy", "beam", "topk") else self.top_p
        needs_sampling = wants_samples or (self.temperature and usual.strategy != "beam")  # to have any effect
        if needs_sampling and not usual.draws_at_random and (strategy, top_k, top_p) == (None, None, None):
            strategy, top_k = "topk", usual.top_k if usual.top_k > 1 else DecodingOptions.top_k
        implied = strategy or ("topp" if top_p else usual.strategy)
        if lifts_top_k and implied in ("topk", "topk_topp"):
            strategy, top_k, top_p = "topp", None, 1.0 if implied == "topk" else top_p
        return {"strategy": strategy, "temperature": self.temperature, "top_k": top_k, "top_p": top_p}
