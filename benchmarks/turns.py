"""Runs commands in turns of a few seconds, so that all meet the same noise on a shared machine."""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

SLICE_SECONDS = 5


class Side:
    """A command that runs only in the slices of time that it is given. Its lines on validation mark its steps' ends."""

    def __init__(self, command: Sequence[object], **options: Any) -> None:
        """`options` are Popen's."""
        arguments = list(map(str, command))
        self._process = subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **options)
        self._process.send_signal(signal.SIGSTOP)
        self.seconds = 0.0
        self.peak_gb: float | None = None  # once it has ended
        self._origin = 0.0  # when it would have started, had it never been stopped
        self._lines: list[tuple[float, str]] = []
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self) -> None:
        for line in self._process.stdout or ():
            self._lines.append((time.perf_counter() - self._origin, line.decode(errors="replace")))

    def said(self, text: str) -> list[tuple[float, str]]:
        """Returns each line with this text, after the seconds that it had run by then."""
        return [(seconds, line) for seconds, line in self._lines if text in line]

    @property
    def validations(self) -> list[tuple[float, str]]:
        return self.said(", validation")

    def run(self, seconds: float | None) -> None:
        self._origin = time.perf_counter() - self.seconds
        os.kill(self._process.pid, signal.SIGCONT)
        self._reader.join(seconds)
        if self._reader.is_alive():
            os.kill(self._process.pid, signal.SIGSTOP)
        else:
            _, status, usage = os.wait4(self._process.pid, 0)
            if status:
                output = "".join(line for _, line in self._lines)
                sys.exit(f"{output}\nThat side ended with status {os.waitstatus_to_exitcode(status)}.")
            self.peak_gb = usage.ru_maxrss / 2**20
        self.seconds = time.perf_counter() - self._origin

    def run_until(self, text: str) -> str:
        """Returns its first line with this text."""
        while not (lines := self.said(text)):
            self.run(1)
        return lines[0][1]

    def kill(self) -> None:
        with suppress(ProcessLookupError):
            self._process.kill()

    @property
    def step_seconds(self) -> float:
        return self.validations[-1][0] - self.validations[0][0]


def in_turns(sides: Sequence[Side], between: Callable[[], object] = lambda: None) -> None:
    """Calls `between` after each round, while all sides are stopped."""
    try:
        while running := [side for side in sides if side.peak_gb is None]:
            for side in running:
                side.run(SLICE_SECONDS)
            between()
    finally:
        for side in sides:
            side.kill()
