"""The body of a request for a chat completion. Whatever is wrong with one is a UserError."""

import json
import math
from dataclasses import asdict, replace
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, Field, ValidationError

from megaplato.data.utterances import Utterance
from megaplato.errors import UserError
from megaplato.inference.options import LEAST_TEMPERATURE, Decoding, Strategy
from megaplato.inference.requests import request_for
from megaplato.inference.responder import Responder

MOST_CANDIDATES = 128  # for one request, unless the model writes more by default
_MOST_MESSAGES = 2048

_Name = Annotated[str, Field(max_length=256)]
_listed = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)


class _Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Any = None  # request_for checks it
    name: _Name | None = None
    tool_calls: Any = None
    function_call: Any = None


class _StreamOptions(BaseModel):
    include_usage: bool | None = None


class Asked(BaseModel):
    """Null is as good as absent. Other fields are ignored, since clients send `tools` and penalties unasked."""

    # OpenAI's
    messages: list[_Message] = Field(max_length=_MOST_MESSAGES)
    n: int | None = Field(None, ge=1, le=MOST_CANDIDATES)
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    temperature: float | None = Field(None, ge=0)
    top_p: float | None = Field(None, ge=0, le=1)
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    seed: int | None = None
    stop: Annotated[list[_Name], Field(max_length=16), _listed] | None = None
    # OpenAI's, which are read only to refuse what cannot be done
    logprobs: bool | None = None
    tool_choice: Any = None
    response_format: dict[str, Any] | None = None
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
    repetition_penalty: bool | float | None = None  # a number is other servers' penalty of that name, and is ignored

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
            asked = cls.model_validate(fields)
        except ValidationError as error:
            first = error.errors()[0]
            problem = "Input should be an object" if first["type"] == "model_type" else first["msg"]
            raise UserError(f"{'.'.join(map(str, first['loc']))}: {problem}.") from None
        asked._refuse_the_impossible()
        return asked

    def _refuse_the_impossible(self) -> None:
        if self.logprobs:
            raise UserError("logprobs is not offered. Each choice has a decode_score, and `megaplato score` has more.")
        if self.tool_choice not in (None, "none", "auto"):
            raise UserError("The model calls no tools, so tool_choice can only be auto or none.")
        if self.response_format and self.response_format.get("type") != "text":
            raise UserError("The model cannot be held to a format, so the type of response_format can only be text.")

    @property
    def choices(self) -> int:
        return self.n or 1

    def request(self, responder: Responder) -> Utterance:
        if self.speaker and not responder.usual_speaker:
            raise UserError("This model was not trained with the names of speakers, so it cannot speak as one.")
        turns = [dict(message) for message in self.messages]
        try:
            return request_for(turns, self.speaker, self.persona or (), (), responder.usual_speaker)
        except TypeError:
            raise UserError("Each message's content must be a string, or a list of parts that have a text.") from None

    def decoding(self, responder: Responder) -> Decoding:
        """Its options over the server's own, and wide enough for `n` choices."""
        decoding = Decoding.of(asdict(responder.decoding), **self._options(responder.decoding))
        objective = responder.generator.objective
        prompts = max(1, objective.latents)
        needed = math.ceil(self.choices / prompts)  # from each prompt
        if decoding.draws_at_random:
            decoding = replace(decoding, samples=max(decoding.samples, needed))
        elif decoding.strategy == "beam" and not objective.keeps_best_beam_only:
            decoding = replace(decoding, beams=max(decoding.beams, needed))
        elif needed > 1:
            raise UserError(
                f"n is {self.n}, and this decoding writes only {prompts} candidate(s). For more, draw at random, with "
                "a temperature above 0 and a top_p or top_k."
            )
        count = responder.candidate_count(decoding)
        most = max(MOST_CANDIDATES, responder.candidate_count(responder.decoding))
        if count > max(most, math.ceil(MOST_CANDIDATES / prompts) * prompts):  # `n` is rounded up to a count for each z
            raise UserError(f"That is {count:,} candidates, and the limit is {most}. Ask for fewer samples or beams.")
        return decoding

    def _options(self, usual: Decoding) -> dict[str, Any]:
        """In Decoding's terms. For no limit, clients send a top_p of 1, a top_k of 0 or -1, or a max_tokens of -1."""
        options = self.model_dump(include={"strategy", "beams", "samples", "min_tokens", "temperature", "seed"})
        options |= self.model_dump(include={"length_penalty", "block_ngrams"})
        most_tokens = self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        if most_tokens != -1:
            options["max_tokens"] = most_tokens
        if self.stop:
            options["stop"] = [text for text in self.stop if text]
        if isinstance(self.repetition_penalty, bool):
            options["repetition_penalty"] = self.repetition_penalty
        if self.top_p == 0 or (self.temperature is not None and self.temperature < LEAST_TEMPERATURE):
            is_beam = self.strategy == "beam" or self.beams
            return options | {"strategy": "beam" if is_beam else "greedy", "temperature": 1.0}
        if self.top_p != 1:
            options["top_p"] = self.top_p
        if self.top_k not in (0, -1):
            options["top_k"] = self.top_k
        names_no_strategy = all(options.get(name) is None for name in ("strategy", "top_p", "top_k", "beams"))
        if self.temperature and usual.strategy == "greedy" and names_no_strategy:  # or it would have no effect
            options["strategy"] = "topk"
        return options
