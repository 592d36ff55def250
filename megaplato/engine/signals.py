"""Turns signals into a request to stop, which the training loop honours at the end of a step, once it has saved."""

import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

STOPPED = 75  # the exit status of a run that stopped early and can go on: EX_TEMPFAIL

_FROM_KEYBOARD = (signal.SIGINT, signal.SIGQUIT)
# What a closed terminal, `kill`, and the schedulers' warnings and limits send.
_FROM_ELSEWHERE = (signal.SIGHUP, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU)
_LAUNCHERS_PATIENCE = 30  # seconds from its SIGTERM to its SIGKILL, in DeepSpeed's launcher


class StopRequest:
    """Becomes true once the run should stop. Create it before the slow imports: until then, signals are fatal."""

    def __init__(self, launched: bool) -> None:
        """Installs the signal handlers. If `launched`, the launcher's death is a request to stop too."""
        self._signalled = False
        self._is_deferred = False
        self._is_immediate = False
        self._ignores_signals = False
        self._launchers = _launchers() if launched else []
        for number in *_FROM_KEYBOARD, *_FROM_ELSEWHERE:
            is_under_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
            if not is_under_nohup:
                signal.signal(number, self._note)
        if self._launchers and "deepspeed.launcher.launch" in _command_of(self._launchers[0]):
            threading.Thread(target=self._outlast_launcher, name="launcher", daemon=True).start()

    def _outlast_launcher(self) -> None:
        """Kills DeepSpeed's launcher after Ctrl-C, before it can kill the ranks that are still saving.

        The `deepspeed` command has ended by then, and nobody waits for the launcher's status. While that command lives,
        the request has come from elsewhere, and the launcher is left alone.
        """
        launcher, *command = self._launchers
        while not self or any(map(_is_alive, command)):
            time.sleep(1)
        time.sleep(_LAUNCHERS_PATIENCE / 2)
        with suppress(psutil.Error):
            launcher.kill()

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """Makes Ctrl-C wait like any other signal, in a block with unsaved steps. Elsewhere it exits at once."""
        self._is_deferred = True
        try:
            yield
        finally:
            self._is_deferred = False

    @contextmanager
    def immediate(self) -> Iterator[None]:
        """Exits on any signal, even an earlier one, in long work that has no steps to save, such as preparing."""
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
    """Writes to rank 0's standard error directly, since logging is not safe in a signal handler."""
    if os.environ.get("RANK", "0") == "0":
        with suppress(OSError):  # the same signal may have ended whoever read the log
            os.write(2, f"\n{text}\n".encode())


def _launchers() -> list[psutil.Process]:
    """Returns the parent process and any `deepspeed` command above it, which passes no SIGTERM on when it is killed."""
    parent, *above = psutil.Process().parents()
    is_deepspeed = above and "deepspeed" in [Path(word).name for word in _command_of(above[0])[:2]]
    return [parent, above[0]] if is_deepspeed else [parent]


def _command_of(process: psutil.Process) -> list[str]:
    try:
        return process.cmdline()
    except psutil.Error:
        return []


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
