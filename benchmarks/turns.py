"""Runs commands interleaved in slices of a few seconds, so that all meet the same noise on a shared machine."""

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


class TimedCommand:
    """A command that runs only in the time slices it is given. Its validation lines mark its first and last steps."""

    def __init__(self, command: Sequence[object], **options: Any) -> None:
        """Starts the command, paused. `options` are Popen's."""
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

    def lines_with(self, text: str) -> list[tuple[float, str]]:
        """Returns each output line that has this text, with the seconds that the command had run by then."""
        return [(seconds, line) for seconds, line in self._lines if text in line]

    @property
    def validations(self) -> list[tuple[float, str]]:
        return self.lines_with(", validation")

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
        """Runs the command until it prints this text, and returns that line."""
        while not (lines := self.lines_with(text)):
            self.run(1)
        return lines[0][1]

    def kill(self) -> None:
        with suppress(ProcessLookupError):
            self._process.kill()

    @property
    def step_seconds(self) -> float:
        return self.validations[-1][0] - self.validations[0][0]


def run_interleaved(sides: Sequence[TimedCommand], between: Callable[[], object] = lambda: None) -> None:
    """Runs the sides to their end, a slice each in turn. It calls `between` after each round, with all paused."""
    try:
        while running := [side for side in sides if side.peak_gb is None]:
            for side in running:
                side.run(SLICE_SECONDS)
            between()
    finally:
        for side in sides:
            side.kill()
