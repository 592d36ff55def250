"""The server that gathers the ranks' reports, and gives the verdict. Each message is a line of JSON."""

import asyncio
import json
import socket
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from megaplato.engine.watchdog.reports import RankStatus
from megaplato.engine.watchdog.verdicts import judge
from megaplato.parallel.hosts import Host


def settling_time(heartbeat: float) -> float:
    """Returns how long a coordinator waits after the first sign of trouble, so that every live rank reports again."""
    return 1 + 2 * heartbeat


def line_of(message: Any) -> bytes:
    return json.dumps(asdict(message)).encode() + b"\n"


class Coordinator:
    def __init__(self, rank: int, hosts: Sequence[Host], password: bytes, heartbeat: float, silence: float) -> None:
        """Expects reports every `heartbeat` seconds. A rank is silent once it has sent none for `silence` seconds."""
        self._rank, self._hosts, self._password = rank, hosts, password
        self._heartbeat, self._silence = heartbeat, silence
        self._reports = [RankStatus(rank) for rank in range(len(hosts))]
        self._heard = [time.monotonic()] * len(hosts)
        self._dead: set[int] = set()
        self._writers: list[asyncio.StreamWriter] = []
        self._trouble = asyncio.Event()

    async def serve(self, listener: socket.socket) -> None:
        """Serves until it is cancelled, so the others see its connections close only when its process ends."""
        server = await asyncio.start_server(self._listen, sock=listener, backlog=len(self._hosts))
        try:
            await self._trouble.wait()
            await asyncio.sleep(settling_time(self._heartbeat))
            verdict = judge(self._reports, sorted(self._dead), self._silent(), self._hosts, self._rank)
            for writer in self._writers:
                writer.write(line_of(verdict))
            await asyncio.Future()
        finally:
            server.close()

    def _silent(self) -> list[int]:
        since = time.monotonic() - self._silence
        return [each.rank for each in self._reports if each.state != "left" and self._heard[each.rank] < since]

    async def _listen(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        report = None
        with suppress(OSError, ValueError, asyncio.CancelledError):
            if await reader.readline() == self._password:
                self._writers.append(writer)
                async for line in reader:
                    report = RankStatus(**json.loads(line))
                    self._reports[report.rank], self._heard[report.rank] = report, time.monotonic()
                    if report.state == "stalled" or report.failure or (report.is_stuck and self._silent()):
                        self._trouble.set()
        writer.close()
        if report and report.state != "left":
            self._dead.add(report.rank)
            self._trouble.set()
