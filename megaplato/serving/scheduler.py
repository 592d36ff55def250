"""Continuous batching: every step writes a token of each running reply, and between steps replies join and leave.

A job waits until there is room, has its prompt read, and then runs. Only one part of one prompt is read between two
steps, so that neither a crowd nor a long prompt holds up the replies that are being written.

One thread calls `run`, and no other touches the model. Any thread may `submit` a job or cancel one.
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
    candidates: list[Candidate]  # best first
    prompt_tokens: int


class FailedError(Exception):
    """A reply could not be written. It holds only a message, so that it keeps no tensor alive."""


# What a job is told: any new parts of the best reply, if it is streamed, and then one of the others.
Event = Reply | Finished | FailedError


@dataclass(eq=False)
class Job:
    draft: Draft  # not yet started
    is_streamed: bool
    tell: Callable[[Event], None]  # called in the scheduler's thread
    is_over: bool = False  # once it has finished or failed. Setting it cancels the job


class Scheduler:
    def __init__(self) -> None:
        self._arrivals: SimpleQueue[Job | None] = SimpleQueue()  # None ends `run`
        self._waiting: deque[Job] = deque()
        self._reading: deque[Job] = deque()  # they take turns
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
        """Waits for one if there is nothing else to do. Returns whether to go on."""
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
        if sum(others) + (largest if largest <= 1 else 0) <= 1:  # one that is too large anyway holds up no others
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
    """An error, such as a lack of memory, ends these jobs and no others."""
    try:
        yield
    except Exception as error:
        message = f"The reply could not be written. {type(error).__name__}: {error}"
        log.error("%s", message)
        for job in jobs:
            job.is_over = True
            job.tell(FailedError(message))
