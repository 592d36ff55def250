"""Turns signals into a request to stop, which the loop honours at the end of a step."""

import os
import signal

STOPPED = 75  # the exit status of a run that stopped early and can go on: EX_TEMPFAIL


class StopRequest:
    """Make it before the slow imports: until then, SIGUSR1 kills the process."""

    def __init__(self, launched: bool) -> None:
        self._signalled = False
        self._launcher = os.getppid() if launched else None
        for number in signal.SIGTERM, signal.SIGUSR1, signal.SIGINT:
            signal.signal(number, self._note)

    def _note(self, _number: int, _frame: object) -> None:
        # A second signal must not force an exit: on Ctrl-C, the launcher follows SIGINT with SIGTERM.
        self._signalled = True

    def __bool__(self) -> bool:
        """Also true once the launcher has died, so that its ranks are not left running."""
        return self._signalled or self._launcher not in (None, os.getppid())
