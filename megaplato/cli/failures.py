"""A user's mistake ends in one message and a non-zero exit, never in a traceback."""

import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from megaplato.errors import UserError
from megaplato.terminal import console, printable, start_logging

_SECONDS_FOR_RANK_0 = 5


@contextmanager
def reporting_failures() -> Iterator[None]:
    is_first = os.environ.get("RANK", "0") == "0"
    start_logging(logging.INFO if is_first else logging.ERROR)
    try:
        yield
        sys.stdout.flush()
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except (UserError, OSError) as error:
        if not is_first:
            # Most mistakes stop every rank. Rank 0 prints the error first, and the launcher then ends the others.
            _yield_to_rank_0()
        console.print(f"error: {printable(str(error))}")
        sys.exit(1)
    except Exception as error:
        _exit_if_interrupted(error)
        if type(error).__name__ != "OutOfMemoryError":  # torch's, which is too slow to import for this
            raise
        console.print("error: The GPU is out of memory. Use fewer --samples or --beams, or more GPUs.")
        sys.exit(1)


def repeat_lost_interrupt(lost: "sys.UnraisableHookArgs") -> None:
    """Resends a Ctrl-C that Python dropped because it arrived inside a finalizer, which every import runs."""
    if lost.exc_type is not KeyboardInterrupt:
        sys.__unraisablehook__(lost)
        return
    # `prepare` takes SIGTERM for a Ctrl-C, and does so even in a background job, which ignores SIGINT.
    number = signal.SIGTERM if signal.getsignal(signal.SIGTERM) is signal.default_int_handler else signal.SIGINT
    # If it were sent at once, it would arrive in this hook and be dropped again.
    again = threading.Timer(0.1, signal.pthread_kill, [threading.main_thread().ident, number])
    again.daemon = True
    again.start()


def _exit_if_interrupted(error: BaseException | None) -> None:
    """Exits quietly if a Ctrl-C caused the error. Libraries wrap one that arrives while they are being imported."""
    while error:
        if isinstance(error, SystemExit):
            sys.exit(error.code)
        if isinstance(error, KeyboardInterrupt):
            sys.exit(130)
        error = error.__cause__ or error.__context__


def _yield_to_rank_0() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    time.sleep(_SECONDS_FOR_RANK_0)
