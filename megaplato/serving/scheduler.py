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

from megaplato.inference.drafts import Draft, next_logits
from megaplato.inference.parsing import Reply
from megaplato.inference.responder import Candidate

log = logging.getLogger(__name__)

_MOST_RUNNING = 32  # each one slows the others, so the rest wait


class Finished(NamedTuple):
    """The result of a finished request."""

    candidates: list[Candidate]  # best first
    prompt_tokens: int


class FailedError(Exception):
    """A reply could not be generated. It holds only a message, so that it keeps no tensor alive."""


# A streamed request first gets the deltas of its best reply. Every request ends with its output or an error.
Event = Reply | Finished | FailedError


@dataclass(eq=False)
class Job:
    """A request in the scheduler, with the callback that receives its events."""

    draft: Draft  # not yet started
    is_streamed: bool
    tell: Callable[[Event], None]  # called in the scheduler's thread
    is_over: bool = False  # true once it has succeeded or failed. Setting it cancels the request


class Scheduler:
    def __init__(self) -> None:
        self._arrivals: SimpleQueue[Job | None] = SimpleQueue()  # None ends `run`
        self._waiting: deque[Job] = deque()
        self._reading: deque[Job] = deque()  # prefilled a chunk at a time, round robin
        self._running: list[Job] = []

    def submit(self, job: Job) -> None:
        self._arrivals.put(job)

    def stop(self) -> None:
        self._arrivals.put(None)

    def run(self) -> None:
        while self._take_arrivals():
            self._admit_next()
            if self._reading:
                self._read_next()
            if self._running:
                self._step()
            self._running = [job for job in self._running if not job.is_over]

    def _take_arrivals(self) -> bool:
        """Queues the new requests, and blocks for one if there is no other work. Returns False after `stop`."""
        with suppress(Empty):
            while job := self._arrivals.get(block=not (self._waiting or self._reading or self._running)):
                self._waiting.append(job)
            return False
        self._waiting = deque(job for job in self._waiting if not job.is_over)
        self._reading = deque(job for job in self._reading if not job.is_over)
        return True

    def _admit_next(self) -> None:
        admitted = [*self._reading, *self._running]
        if not self._waiting or len(admitted) >= _MOST_RUNNING:
            return
        *others, largest = sorted(job.draft.fullness for job in [*admitted, self._waiting[0]])
        if sum(others) + (largest if largest <= 1 else 0) <= 1:  # one that is oversized by itself blocks no others
            self._reading.append(self._waiting.popleft())

    def _read_next(self) -> None:
        job = self._reading.popleft()
        with _failing(job):
            if job.draft.read_part():
                self._reading.append(job)
            else:
                job.draft.start()
                self._running.append(job)

    def _step(self) -> None:
        with _failing(*self._running):
            for job, logits in zip(self._running, next_logits([job.draft for job in self._running]), strict=True):
                with _failing(job):
                    job.draft.advance(logits)
                    _report(job)


def _report(job: Job) -> None:
    draft = job.draft
    if job.is_streamed and any(part := draft.new_part()):
        job.tell(part)
    if draft.candidates:
        job.is_over = True
        job.tell(Finished(draft.candidates, draft.prompt.prefix + 1))


@contextmanager
def _failing(*jobs: Job) -> Iterator[None]:
    """Catches an error, such as running out of memory, and fails only these requests with it."""
    try:
        yield
    except Exception as error:
        message = f"The reply could not be written. {type(error).__name__}: {error}"
        log.error("%s", message)
        for job in jobs:
            job.is_over = True
            job.tell(FailedError(message))
