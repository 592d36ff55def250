"""Turns signals into a request to stop, which the loop honours at the end of a step."""

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

STOPPED = 75  # the exit status of a run that stopped early and can go on: EX_TEMPFAIL


class StopRequest:
    """Make it before the slow imports: until then, SIGUSR1 kills the process."""

    def __init__(self, launched: bool) -> None:
        self._signalled = self._training = False
        self._launchers = _launchers() if launched else []
        for number in signal.SIGTERM, signal.SIGUSR1, signal.SIGINT:
            signal.signal(number, self._note)

    @contextmanager
    def training(self) -> Iterator[None]:
        """Outside this there is nothing to save, and Ctrl-C takes effect at once."""
        self._training = True
        try:
            yield
        finally:
            self._training = False

    def _note(self, number: int, _frame: object) -> None:
        if number == signal.SIGINT and not (self._training or self._signalled):
            sys.exit(STOPPED)
        # A second signal must not force an exit: on Ctrl-C, the launcher follows SIGINT with SIGTERM.
        if not self._signalled and os.environ.get("RANK", "0") == "0":
            os.write(2, b"\nStopping at the end of the step.\n")  # logging is not safe in a handler
        self._signalled = True

    def __bool__(self) -> bool:
        """Also true once a launcher has died, so that its ranks are not left running."""
        return self._signalled or not all(map(_is_alive, self._launchers))


def _launchers() -> list[psutil.Process]:
    """The parent and, above it, the `deepspeed` command, which passes no SIGTERM on when it is killed."""
    parent, *above = psutil.Process().parents()
    try:
        is_deepspeed = above and "deepspeed" in [Path(word).name for word in above[0].cmdline()[:2]]
    except psutil.Error:
        is_deepspeed = False
    return [parent, above[0]] if is_deepspeed else [parent]


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
