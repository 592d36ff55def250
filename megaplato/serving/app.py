"""Defines the routes. They run on the event loop, and leave all work with the model to the scheduler's thread.

A request's text is tokenized in the loop's thread pool, so that a long one blocks neither the loop nor the scheduler.
"""

import asyncio
import json
import logging
import time
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from importlib.resources import files

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from megaplato.data.layouts import style_of
from megaplato.data.utterances import ContextTooLongError
from megaplato.errors import UserError
from megaplato.inference.parsing import ParsedReply
from megaplato.inference.responder import Responder
from megaplato.inference.sequence_group import SequenceGroup
from megaplato.serving.chat_request import ChatRequest
from megaplato.serving.chat_response import ChatResponse, Json, error_of, event_of
from megaplato.serving.guard import AccessGuard
from megaplato.serving.scheduler import GenerationError, RequestEvent, RequestOutput, ScheduledRequest, Scheduler
from megaplato.serving.truncation import shorten, truncated_parts
from megaplato.terminal import printable, snippet

log = logging.getLogger(__name__)

MOST_REQUESTS = 128  # in progress at once: being received, queued or answered
_LEAST_BYTES = 2**20  # a request's body may have this many bytes,
_BYTES_A_TOKEN = 16  # or this many for each token of the context, which is enough for JSON-escaped Chinese
_SECONDS_FOR_A_BODY = 30

_PAGE_FILES = {
    "/": ("index.html", "text/html"),
    "/page.js": ("page.js", "text/javascript"),
    "/api.js": ("api.js", "text/javascript"),
    "/dialogue.js": ("dialogue.js", "text/javascript"),
    "/page.css": ("page.css", "text/css"),
}
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'; form-action 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}
_STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}  # or nginx would buffer the events


@dataclass
class ChatService:
    """The HTTP endpoints for one model."""

    responder: Responder
    name: str
    guard: AccessGuard
    scheduler: Scheduler
    _requests: int = 0
    _started: int = field(default_factory=lambda: int(time.time()))

    def app(self) -> Starlette:
        routes = [
            Route("/v1/chat/completions", self, methods=["POST"]),
            Route("/v1/models", self._models),
            Route("/v1/models/{name:path}", self._model),
            Route("/health", self._health),
            *(Route(path, partial(_page_file, *file)) for path, file in _PAGE_FILES.items()),
        ]
        handlers = {HTTPException: _client_error, UserError: _client_error, Exception: _server_error}
        return Starlette(routes=routes, exception_handlers=handlers)

    async def _health(self, _: Request) -> Response:
        return _json({"status": "ok", "requests": self._requests})

    async def _models(self, request: Request) -> Response:
        self.guard.check(request)
        return _json({"object": "list", "data": [self._description()]})

    async def _model(self, request: Request) -> Response:
        """Describes the served model whatever name is asked for, just as completions ignore the name."""
        self.guard.check(request)
        return _json(self._description())

    def _description(self) -> Json:
        return {
            "id": self.name,
            "object": "model",
            "created": self._started,
            "owned_by": "megaplato",
            "speaker": self.responder.usual_speaker,
            "has_roles": self.responder.generator.spec.roles > 0,
            "context_length": self.responder.generator.layout.longest,
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Serves a chat completion.

        It is a raw ASGI handler that sends its own response, so that the request stays counted and scheduled until the
        response has ended.
        """
        request = Request(scope, receive)
        self.guard.check(request)
        with self._count_request(), suppress(ClientDisconnect):
            most_bytes = max(_LEAST_BYTES, _BYTES_A_TOKEN * self.responder.generator.layout.longest)
            chat_request = ChatRequest.parse(await _body_of(request, most_bytes))
            group, notes = await asyncio.to_thread(self._sequence_group, chat_request)
            headers = {"X-Dropped-Turns": str(group.dropped_turns)} if group.dropped_turns else {}
            with self._schedule(group, bool(chat_request.stream)) as events:
                first = await _first_event(events, receive)  # before sending the status, as it may be an error
                completion = ChatResponse(chat_request, self.name, notes)
                if isinstance(first, GenerationError):
                    raise HTTPException(500, str(first))
                if isinstance(first, RequestOutput) and not chat_request.stream:
                    response = _json(completion.whole(first), 200, headers)
                else:
                    response = StreamingResponse(
                        _stream(completion, first, events), 200, _STREAM_HEADERS | headers, "text/event-stream"
                    )
                await response(scope, receive, send)

    @contextmanager
    def _count_request(self) -> Iterator[None]:
        """Counts a request against the limit. This precedes reading the body, so that a flood takes no memory."""
        if self._requests >= MOST_REQUESTS:
            raise HTTPException(
                503, f"The server has {MOST_REQUESTS} requests already. Try again.", {"Retry-After": "1"}
            )
        self._requests += 1
        try:
            yield
        finally:
            self._requests -= 1

    def _sequence_group(self, chat_request: ChatRequest) -> tuple[SequenceGroup, Json]:
        """Builds a request's sequence group. Also returns notes on which parts of it were ignored or truncated."""
        responder = replace(self.responder, decoding=chat_request.decoding(self.responder))
        ignored = chat_request.ignored_fields(responder)
        for name in ignored:
            _warn_of_ignored(name)
        request, is_cut = chat_request.request(responder), not style_of(responder.generator.layout).is_templated
        if is_cut:
            shorten(request, responder)
        group = SequenceGroup(responder, request)
        truncated = truncated_parts(request, group.prompt, responder.generator.tokenizer) if is_cut else []
        return group, {"ignored_fields": ignored, "truncated": truncated, "dropped_turns": group.dropped_turns}

    @contextmanager
    def _schedule(self, group: SequenceGroup, is_streamed: bool) -> Iterator[asyncio.Queue[RequestEvent]]:
        """Submits a sequence group, and yields the queue of its events. Leaving the block cancels the request."""
        events: asyncio.Queue[RequestEvent] = asyncio.Queue()
        loop = asyncio.get_running_loop()

        def notify(event: RequestEvent) -> None:
            with suppress(RuntimeError):  # the client left during this step, and the server has stopped since
                loop.call_soon_threadsafe(events.put_nowait, event)

        scheduled = ScheduledRequest(group, is_streamed, notify)
        self.scheduler.submit(scheduled)
        try:
            yield events
        finally:
            scheduled.is_finished = True


@lru_cache(256)
def _warn_of_ignored(name: str) -> None:
    """Warns once for each field, since an app sends the same ones every time."""
    log.warning("A request has the field %s, which this server does not offer. It has no effect.", snippet(name))


async def _body_of(request: Request, most_bytes: int) -> bytes:
    """Reads a body, with limits on size and time. Starlette's own limit answers in plain text, not OpenAI's JSON."""
    too_large = HTTPException(413, f"A request may have {most_bytes:,} bytes. Leave out the oldest messages.")
    if int(request.headers.get("content-length", 0)) > most_bytes:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(_SECONDS_FOR_A_BODY):
            async for chunk in request.stream():
                body += chunk
                if len(body) > most_bytes:
                    raise too_large
    except TimeoutError:
        raise HTTPException(408, f"The request's body did not arrive in {_SECONDS_FOR_A_BODY} seconds.") from None
    return bytes(body)


async def _first_event(events: asyncio.Queue[RequestEvent], receive: Receive) -> RequestEvent:
    """Waits for the first event, or raises ClientDisconnect. After the body, `receive` returns only a disconnect."""
    event, disconnect = asyncio.ensure_future(events.get()), asyncio.ensure_future(receive())
    try:
        await asyncio.wait([event, disconnect], return_when=asyncio.FIRST_COMPLETED)
        if disconnect.done():
            raise ClientDisconnect
        return event.result()
    finally:
        event.cancel()
        disconnect.cancel()


async def _stream(
    completion: ChatResponse, event: RequestEvent, later: asyncio.Queue[RequestEvent]
) -> AsyncIterator[str]:
    while isinstance(event, ParsedReply):
        yield completion.part_event(event)
        event = await later.get()
    yield (
        "".join(completion.last_events(event))
        if isinstance(event, RequestOutput)
        else event_of(error_of(500, str(event)))
    )


async def _page_file(name: str, media_type: str, _: Request) -> Response:
    return Response((files("megaplato.serving") / "page" / name).read_bytes(), 200, _PAGE_HEADERS, media_type)


async def _client_error(_: Request, error: Exception) -> Response:
    if not isinstance(error, HTTPException):
        code = "context_length_exceeded" if isinstance(error, ContextTooLongError) else None
        return _json(error_of(400, str(error), code), 400)
    message = error.detail
    if error.status_code in (404, 405):
        message += ". The routes are POST /v1/chat/completions, GET /v1/models and GET /health."
    return _json(error_of(error.status_code, message), error.status_code, error.headers)


async def _server_error(_: Request, error: Exception) -> Response:
    return _json(error_of(500, f"The request failed. {type(error).__name__}: {error}"), 500)


def _json(content: Json, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """Returns a JSON response in which Chinese stays readable, and which can pass no control codes to a terminal."""
    body = printable(json.dumps(content, ensure_ascii=False)).encode(errors="backslashreplace")
    return Response(body + b"\n", status, headers, "application/json")
