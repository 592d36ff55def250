"""A rank's watchdog: a thread that reports to the coordinators, and ends the process once there is a verdict.

The thread ends the process itself, because the main thread may be inside a collective that never returns. That is as
safe as a kill: whatever a run stores is whole or absent.
"""

import asyncio
import json
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from typing import NoReturn

from megaplato.engine.slurm import report_fault
from megaplato.engine.watchdog.coordinator import Coordinator, line_of, settling_time
from megaplato.engine.watchdog.links import WatchdogLinks
from megaplato.engine.watchdog.reports import RankStatus, busy_in, is_saving, main_thread_location
from megaplato.engine.watchdog.verdicts import Verdict
from megaplato.errors import UserError, describe_failure
from megaplato.parallel.hosts import Host, named
from megaplato.parallel.ranks import Ranks
from megaplato.terminal import console, printable

log = logging.getLogger(__name__)

_PATIENCE = 0.9  # times parallel.timeout, so that the verdict comes before the collectives' own time-outs
_REPORTS_PER_SECOND = 40  # the most that a coordinator has to read
_MIN_HEARTBEAT = 0.2
_SECONDS_FOR_A_VERDICT = 5  # beyond the coordinator's own wait
_LONGEST_GAP = 2  # seconds. A longer pause between heartbeats means that the whole job was suspended, as by Slurm
_SECONDS_TO_FLUSH = 0.5  # in which the verdict reaches the other ranks
_SECONDS_TO_RECORD = 30  # recording a verdict uses W&B and the file system, and either may hang


class Watchdog:
    """Reports this rank's status, and ends the process on a verdict. In a job of one rank it does nothing."""

    def __init__(self, ranks: Ranks, hosts: Sequence[Host], timeout: float) -> None:
        self._ranks, self._hosts, self._timeout = ranks, hosts, timeout
        self._heartbeat = min(max(_MIN_HEARTBEAT, ranks.size / _REPORTS_PER_SECOND), timeout / 40)
        self._coordinators = 0, next((rank for rank, host in enumerate(hosts) if host != hosts[0]), 1)
        self._report = RankStatus(ranks.rank)
        self._is_stuck = self._is_on_gpu = self._expects_progress = False
        self._writers: list[asyncio.StreamWriter] = []  # to the coordinators
        self._record: Callable[[Verdict], None] | None = None
        self._save: Callable[[], None] | None = None

    # What the main thread calls

    def note(self, doing: str, *, on_gpu: bool = False) -> None:
        """Notes what this rank is doing, as the end of the sentence "It died while ...".

        All ranks must note the same activities. In work `on_gpu`, the main thread may wait for other ranks at any line,
        so its location tells nothing.
        """
        self._report = replace(self._report, doing=doing, activity_count=self._report.activity_count + 1)
        self._is_on_gpu = on_gpu

    @contextmanager
    def recording(self, record: Callable[[Verdict], None]) -> Iterator[None]:
        """Passes any verdict in the block to `record`: on rank 0 or, if that is lost, on the other coordinator."""
        before, self._record = self._record, record
        try:
            yield
        finally:
            self._record = before

    @contextmanager
    def expecting_progress(self) -> Iterator[None]:
        """Treats a stuck rank as a fault in the block. Elsewhere a rank may wait, as while another indexes a corpus."""
        self._expects_progress = True
        try:
            yield
        finally:
            self._expects_progress = False

    @contextmanager
    def rescuing(self, save: Callable[[], None]) -> Iterator[None]:
        """Has all ranks call `save` if one calls `fail` in the block. The block must end with a collective."""
        self._save = save
        try:
            yield
        finally:
            self._save = None

    def fail(self, failure: str) -> NoReturn:
        self._await_the_end(replace(self._report, state="failed", failure=failure))

    def give_up(self) -> NoReturn:
        """Reports that a collective has failed on this rank, and waits for the verdict to end the process."""
        self._await_the_end(replace(self._report, state="stalled"))

    def _await_the_end(self, report: RankStatus) -> NoReturn:
        self._report = report
        while True:
            threading.Event().wait()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Runs the watchdog's thread during the block. All ranks must enter it together."""
        if self._ranks.size == 1:
            yield
            return
        links = WatchdogLinks.connect(self._ranks, self._coordinators)
        has_left = asyncio.Event()
        with closing(asyncio.new_event_loop()) as loop:
            work = self._watch(links, has_left)
            thread = threading.Thread(target=loop.run_until_complete, args=[work], name="watchdog", daemon=True)
            thread.start()
            try:
                yield
            except Exception as error:
                if not isinstance(error, UserError | OSError):  # which all ranks raise together, as a rule
                    self._report = replace(self._report, failure=describe_failure(error))
                raise
            finally:
                self._report = replace(self._report, state="left")
                loop.call_soon_threadsafe(has_left.set)
                thread.join()

    # The watchdog's own thread

    async def _watch(self, links: WatchdogLinks, has_left: asyncio.Event) -> None:
        streams = [await asyncio.open_connection(sock=each) for each in links.connections]
        verdicts: asyncio.Queue[Verdict] = asyncio.Queue()
        self._writers = [writer for _, writer in streams]
        hearing = [asyncio.create_task(_receive_verdicts(reader, verdicts)) for reader, _ in streams]
        running = [asyncio.create_task(self._keep_reporting(verdicts))]
        if links.listener:
            coordinator = Coordinator(self._ranks.rank, self._hosts, links.password, self._heartbeat, self._timeout / 2)
            running.append(asyncio.create_task(coordinator.serve(links.listener)))
        verdict, leaving = asyncio.create_task(verdicts.get()), asyncio.create_task(has_left.wait())
        await asyncio.wait([verdict, leaving], return_when=asyncio.FIRST_COMPLETED)
        if verdict.done():
            await self._end(verdict.result(), hearing[:1])

        self._send()
        for writer in self._writers:
            writer.close()
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)

    def _send(self) -> None:
        report = replace(
            self._report,
            is_stuck=self._is_stuck,
            is_saving=is_saving(),
            busy_in=busy_in(asks_main_thread=not self._is_on_gpu),
        )
        for writer in self._writers:
            if not writer.is_closing():
                writer.write(line_of(report))

    async def _keep_reporting(self, verdicts: asyncio.Queue[Verdict]) -> None:
        """Reports at every heartbeat. If no coordinator answers a report of trouble, it gives a verdict itself."""
        location, stuck_seconds, unanswered = None, 0.0, 0.0
        while True:
            self._send()
            started = time.monotonic()
            await asyncio.sleep(self._heartbeat)
            seconds = min(time.monotonic() - started, _LONGEST_GAP + self._heartbeat)
            before, location = location, (self._report.activity_count, main_thread_location())
            stuck_seconds = stuck_seconds + seconds if location == before else 0
            self._is_stuck = stuck_seconds >= _PATIENCE * self._timeout
            if self._is_stuck and self._expects_progress and self._report.state == "well":
                self._report = replace(self._report, state="stalled")
            if self._report.state != "well":
                unanswered += seconds
            if unanswered > _SECONDS_FOR_A_VERDICT + settling_time(self._heartbeat):
                own, coordinators = (
                    named([self._ranks.rank], self._hosts),
                    named(self._coordinators, self._hosts, capital=False),
                )
                text = f"{own} lost touch with the others while {self._report.doing}, and with {coordinators} too."
                verdicts.put_nowait(Verdict(f"{text} {self._report.failure}".strip()))

    async def _end(self, verdict: Verdict, hearing_rank_0: list[asyncio.Task[None]]) -> NoReturn:
        remedy = "Run the same command to go on from the newest checkpoint."
        if verdict.can_save:
            remedy = await self._rescue() or remedy
        rank = self._ranks.rank
        speakers = [each for each in range(self._ranks.size) if verdict.can_save or each not in verdict.ranks]
        # Each host's launcher may have a log of its own.
        if rank == next((each for each in speakers if self._hosts[each] == self._hosts[rank]), rank):
            console.print(f"error: {printable(verdict.text)} {remedy}")
        if rank == next((each for each in self._coordinators if each in speakers), None):
            await _within(_SECONDS_TO_RECORD, lambda: self._record_verdict(verdict))
        elif hearing_rank_0 and 0 in speakers:  # a launcher would end rank 0 as soon as this rank has ended
            await asyncio.wait(hearing_rank_0, timeout=_SECONDS_TO_RECORD)
        await asyncio.sleep(_SECONDS_TO_FLUSH)
        os._exit(1)

    def _record_verdict(self, verdict: Verdict) -> None:
        if verdict.blames_host or not verdict.ranks:  # or else the same error would only come again
            report_fault([self._hosts[each] for each in verdict.ranks])
        if record := self._record:
            record(verdict)

    async def _rescue(self) -> str | None:
        """Saves a checkpoint. Returns the advice for the user if that succeeds, and otherwise None."""

        def save() -> None:
            while not (found := self._save):  # this rank may not have reached the block yet
                time.sleep(self._heartbeat)
            found()

        is_saved = await _within(self._timeout, save)
        return "That step is saved, so no work is lost. Run the same command to go on." if is_saved else None


async def _receive_verdicts(reader: asyncio.StreamReader, verdicts: asyncio.Queue[Verdict]) -> None:
    """Queues a coordinator's verdicts until its connection closes."""
    with suppress(OSError, ValueError):
        async for line in reader:
            verdicts.put_nowait(Verdict(**json.loads(line)))


async def _within(seconds: float, work: Callable[[], None]) -> bool:
    """Runs `work` in a thread, and returns whether it succeeded in time. It cannot keep the process from ending."""
    try:
        await asyncio.wait_for(asyncio.to_thread(work), seconds)
    except Exception as error:
        log.warning("This failed too, as the job ended: %r", error)
        return False
    return True
