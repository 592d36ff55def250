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
        self._is_immediate = False
        self._ignores_signals = False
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

    @contextmanager
    def immediate(self) -> Iterator[None]:
        """For long work that has no steps to save, such as preparing. Any signal, even an earlier one, exits."""
        self._is_immediate = True
        try:
            if self._signalled:
                self._exit()
            yield
        except KeyboardInterrupt:  # which a library that was interrupted may raise in place of that exit
            sys.exit(STOPPED)
        finally:
            self._is_immediate = False

    def _note(self, number: int, _frame: object) -> None:
        if self._ignores_signals:
            return
        is_first, self._signalled = not self._signalled, True
        if number in _FROM_KEYBOARD:
            self._ignores_signals = True  # on Ctrl-C, the launcher follows SIGINT with more signals
            if not self._is_deferred:
                sys.exit(STOPPED)
        elif self._is_immediate:
            self._exit()
        if is_first:
            _tell("Stopping at the end of the step.")

    def _exit(self) -> None:
        self._ignores_signals = True  # while the working files are cleared away
        _tell("Stopped. Run the same command to go on.")
        sys.exit(STOPPED)

    def __bool__(self) -> bool:
        return self._signalled or not all(map(_is_alive, self._launchers))


def _tell(text: str) -> None:
    """Logging is not safe in a signal's handler."""
    if os.environ.get("RANK", "0") == "0":
        with suppress(OSError):  # the same signal may have ended whoever read the log
            os.write(2, f"\n{text}\n".encode())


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
