"""Turns signals into a request to stop, which the training loop honours at the end of a step, once it has saved."""

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

STOPPED = 75  # the exit status of a run that stopped early and can go on: EX_TEMPFAIL

_FROM_KEYBOARD = (signal.SIGINT, signal.SIGQUIT)
# What a closed terminal, `kill`, and the schedulers' warnings and limits send.
_FROM_ELSEWHERE = (signal.SIGHUP, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU)


class StopRequest:
    """True once the run should stop. Make it before the slow imports: until then, these signals kill the process."""

    def __init__(self, launched: bool) -> None:
        """If a launcher started this process, the launcher's death is a request to stop too."""
        self._signalled = False
        self._is_deferred = False
        self._launchers = _launchers() if launched else []
        for number in *_FROM_KEYBOARD, *_FROM_ELSEWHERE:
            is_under_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
            if not is_under_nohup:
                signal.signal(number, self._note)

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """Inside this there may be unsaved steps, so Ctrl-C waits like any other signal. Outside, it acts at once."""
        self._is_deferred = True
        try:
            yield
        finally:
            self._is_deferred = False

    def _note(self, number: int, _frame: object) -> None:
        # A second signal must not force an exit: on Ctrl-C, the launcher follows SIGINT with SIGTERM.
        if self._signalled:
            return
        self._signalled = True
        if number in _FROM_KEYBOARD and not self._is_deferred:
            sys.exit(STOPPED)
        if os.environ.get("RANK", "0") == "0":
            with suppress(OSError):  # the same signal may have ended whoever read the log
                os.write(2, b"\nStopping at the end of the step.\n")  # logging is not safe in a handler

    def __bool__(self) -> bool:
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
