"""A chat completion as OpenAI's protocol has it: one object, or a stream of server-sent events."""

import json
import secrets
import time
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from megaplato.inference.responder import Candidate
from megaplato.serving.asking import Asked
from megaplato.serving.scheduler import Finished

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


def error_of(status: int, message: str) -> Json:
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": _ERROR_CODES.get(status, kind)}}


def event_of(data: Json) -> str:
    """In ASCII, since some clients end a line at any of Unicode's line breaks."""
    return f"data: {json.dumps(data)}\n\n"


class Answer:
    """To one request. Call `whole`, or else `text_event` for each text of the best reply and then `last_events`."""

    def __init__(self, asked: Asked, model: str, truncated: list[str]) -> None:
        self._asked = asked
        self._truncated = truncated
        self._head = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": model}
        self._begun: set[int] = set()  # the choices whose role has been sent

    def whole(self, finished: Finished) -> Json:
        choices = [
            {"index": index, "message": {"role": "assistant", "content": each.text}, **_ending(each)}
            for index, each in enumerate(self._chosen(finished))
        ]
        completion = {**self._head, "object": "chat.completion", "choices": choices, "usage": self._usage(finished)}
        return completion | self._extras(finished)

    def text_event(self, text: str, index: int = 0) -> str:
        delta = {"content": text} if index in self._begun else {"role": "assistant", "content": text}
        self._begun.add(index)
        return self._chunk([{"index": index, "delta": delta, "finish_reason": None}])

    def last_events(self, finished: Finished) -> Iterator[str]:
        for index, each in enumerate(self._chosen(finished)):
            if index not in self._begun:
                yield self.text_event(each.text, index)
            extras = self._extras(finished) if index == 0 else {}
            yield self._chunk([{"index": index, "delta": {}, **_ending(each)}], **extras)
        if self._asked.stream_options and self._asked.stream_options.include_usage:
            yield self._chunk([], usage=self._usage(finished))
        yield "data: [DONE]\n\n"

    def _chunk(self, choices: list[Json], **extras: Any) -> str:
        return event_of({**self._head, "object": "chat.completion.chunk", "choices": choices, **extras})

    def _chosen(self, finished: Finished) -> list[Candidate]:
        return finished.candidates[: self._asked.choices]

    def _extras(self, finished: Finished) -> Json:
        """The fields that OpenAI's completion lacks."""
        extras: Json = {}
        if ignored := self._asked.ignored_fields:
            extras["ignored_fields"] = ignored
        if self._truncated:
            extras["truncated"] = self._truncated
        if self._asked.show_candidates:
            extras["candidates"] = [asdict(each) for each in finished.candidates]
        return extras

    def _usage(self, finished: Finished) -> Json:
        read, written = finished.prompt_tokens, sum(each.tokens for each in self._chosen(finished))
        return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}


def _ending(candidate: Candidate) -> Json:
    scores = {name: getattr(candidate, name) for name in ("score", "decode_score", "coherence", "z")}
    return {"finish_reason": "stop" if candidate.has_ended else "length", "logprobs": None, **scores}
