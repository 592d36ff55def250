"""Continuous batching: each step generates a token for every running request, and requests join or leave between steps.

A request waits until there is capacity, is prefilled, and then runs. Only one chunk of one prompt is prefilled between
two steps, so that neither a burst of requests nor a long prompt stalls the replies that are being generated.

One thread calls `run`, and no other touches the model. Any thread may `submit` a request or cancel one.
"""

import logging
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from typing import NamedTuple

from megaplato.inference.parsing import ParsedReply
from megaplato.inference.responder import Candidate
from megaplato.inference.sequence_group import SequenceGroup, next_logits

log = logging.getLogger(__name__)

_MOST_RUNNING = 32  # each one slows the others, so the rest wait


class RequestOutput(NamedTuple):
    """The result of a finished request."""

    candidates: list[Candidate]  # best first
    prompt_tokens: int


class GenerationError(Exception):
    """A reply could not be generated. It holds only a message, so that it keeps no tensor alive."""


# A streamed request first gets the deltas of its best reply. Every request ends with its output or an error.
RequestEvent = ParsedReply | RequestOutput | GenerationError


@dataclass(eq=False)
class ScheduledRequest:
    """A request in the scheduler, with the callback that receives its events."""

    group: SequenceGroup  # not yet started
    is_streamed: bool
    notify: Callable[[RequestEvent], None]  # called in the scheduler's thread
    is_finished: bool = False  # true once it has succeeded or failed. Setting it cancels the request


class Scheduler:
    def __init__(self) -> None:
        self._arrivals: SimpleQueue[ScheduledRequest | None] = SimpleQueue()  # None ends `run`
        self._waiting: deque[ScheduledRequest] = deque()
        self._prefilling: deque[ScheduledRequest] = deque()  # prefilled a chunk at a time, round robin
        self._running: list[ScheduledRequest] = []

    def submit(self, request: ScheduledRequest) -> None:
        self._arrivals.put(request)

    def stop(self) -> None:
        self._arrivals.put(None)

    def run(self) -> None:
        while self._take_arrivals():
            self._admit_next()
            if self._prefilling:
                self._prefill_next()
            if self._running:
                self._step()
            self._running = [request for request in self._running if not request.is_finished]

    def _take_arrivals(self) -> bool:
        """Queues the new requests, and blocks for one if there is no other work. Returns False after `stop`."""
        with suppress(Empty):
            while request := self._arrivals.get(block=not (self._waiting or self._prefilling or self._running)):
                self._waiting.append(request)
            return False
        self._waiting = deque(request for request in self._waiting if not request.is_finished)
        self._prefilling = deque(request for request in self._prefilling if not request.is_finished)
        return True

    def _admit_next(self) -> None:
        admitted = [*self._prefilling, *self._running]
        if not self._waiting or len(admitted) >= _MOST_RUNNING:
            return
        *others, largest = sorted(request.group.fullness for request in [*admitted, self._waiting[0]])
        if sum(others) + (largest if largest <= 1 else 0) <= 1:  # one that is oversized by itself blocks no others
            self._prefilling.append(self._waiting.popleft())

    def _prefill_next(self) -> None:
        request = self._prefilling.popleft()
        with _failing(request):
            if request.group.prefill_chunk():
                self._prefilling.append(request)
            else:
                request.group.start()
                self._running.append(request)

    def _step(self) -> None:
        with _failing(*self._running):
            for request, logits in zip(
                self._running, next_logits([request.group for request in self._running]), strict=True
            ):
                with _failing(request):
                    request.group.advance(logits)
                    _report(request)


def _report(request: ScheduledRequest) -> None:
    group = request.group
    if request.is_streamed and any(delta := group.next_delta()):
        request.notify(delta)
    if group.candidates:
        request.is_finished = True
        request.notify(RequestOutput(group.candidates, group.prompt.prefix + 1))


@contextmanager
def _failing(*requests: ScheduledRequest) -> Iterator[None]:
    """Catches an error, such as running out of memory, and fails only these requests with it."""
    try:
        yield
    except Exception as error:
        message = f"The reply could not be written. {type(error).__name__}: {error}"
        log.error("%s", message)
        for request in requests:
            request.is_finished = True
            request.notify(GenerationError(message))
