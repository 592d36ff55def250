"""Formats a chat completion in OpenAI's protocol: as one object, or as a stream of server-sent events."""

import json
import secrets
import time
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from megaplato.inference.parsing import ParsedReply
from megaplato.inference.responder import Candidate
from megaplato.serving.chat_request import ChatRequest
from megaplato.serving.scheduler import RequestOutput

Json = dict[str, Any]

_ERROR_CODES = {
    400: "invalid_request",
    401: "invalid_api_key",
    403: "forbidden",
    404: "not_found",
    405: "method_not_allowed",
    408: "request_timeout",
    413: "request_too_large",
    503: "overloaded",
}


def error_of(status: int, message: str, code: str | None = None) -> Json:
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": code or _ERROR_CODES.get(status, kind)}}


def event_of(data: Json) -> str:
    """Returns a server-sent event. It is pure ASCII, since some clients end a line at any Unicode line break."""
    return f"data: {json.dumps(data)}\n\n"


class ChatResponse:
    """Formats the response to one request.

    Call `whole` or, to stream, `part_event` for each delta of the best reply and then `last_events`.
    """

    def __init__(self, chat_request: ChatRequest, model: str, notes: Json) -> None:
        """`notes` are extra response fields that say which parts of the request were ignored or truncated."""
        self._chat_request = chat_request
        self._notes = {key: value for key, value in notes.items() if value}
        self._head = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": model}
        self._begun: set[int] = set()  # the choices whose role has been sent

    def whole(self, output: RequestOutput) -> Json:
        choices = [
            {"index": index, "message": each.to_message(), **_ending(each)}
            for index, each in enumerate(self._chosen(output))
        ]
        completion = {**self._head, "object": "chat.completion", "choices": choices, "usage": self._usage(output)}
        return completion | self._extras(output)

    def part_event(self, part: ParsedReply, index: int = 0) -> str:
        delta = {"reasoning_content": part.reasoning} if part.reasoning else {}
        return self._delta_event(delta | ({"content": part.text} if part.text or not delta else {}), index)

    def _delta_event(self, delta: Json, index: int) -> str:
        role = {} if index in self._begun else {"role": "assistant"}
        self._begun.add(index)
        return self._chunk([{"index": index, "delta": role | delta, "finish_reason": None}])

    def last_events(self, output: RequestOutput) -> Iterator[str]:
        for index, each in enumerate(self._chosen(output)):
            if index not in self._begun and (each.text or each.reasoning or not each.tool_calls):
                yield self.part_event(ParsedReply(each.text, each.reasoning), index)
            for number, call in enumerate(each.to_message().get("tool_calls", ())):
                yield self._delta_event({"tool_calls": [{"index": number, **call}]}, index)
            extras = self._extras(output) if index == 0 else {}
            yield self._chunk([{"index": index, "delta": {}, **_ending(each)}], **extras)
        if self._chat_request.stream_options and self._chat_request.stream_options.include_usage:
            yield self._chunk([], usage=self._usage(output))
        yield "data: [DONE]\n\n"

    def _chunk(self, choices: list[Json], **extras: Any) -> str:
        return event_of({**self._head, "object": "chat.completion.chunk", "choices": choices, **extras})

    def _chosen(self, output: RequestOutput) -> list[Candidate]:
        return output.candidates[: self._chat_request.choices]

    def _extras(self, output: RequestOutput) -> Json:
        """Returns the response fields that megaplato adds to OpenAI's."""
        extras = dict(self._notes)
        if self._chat_request.show_candidates:
            extras["candidates"] = [
                asdict(each) | {"tool_calls": [call._asdict() for call in each.tool_calls]}
                for each in output.candidates
            ]
        return extras

    def _usage(self, output: RequestOutput) -> Json:
        prompt_tokens, generated = output.prompt_tokens, sum(each.tokens for each in self._chosen(output))
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": generated,
            "total_tokens": prompt_tokens + generated,
        }


def _ending(candidate: Candidate) -> Json:
    scores = {name: getattr(candidate, name) for name in ("score", "decode_score", "coherence", "z")}
    reason = "tool_calls" if candidate.tool_calls else "stop" if candidate.has_ended else "length"
    return {"finish_reason": reason, "logprobs": None, **scores}
