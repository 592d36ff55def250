"""The `megaplato` command. Each command parses its arguments, calls into another package, and prints."""

import os
import signal
import sys


def main() -> None:
    if sys.platform == "win32":  # where importing the commands would fail
        sys.exit("On Windows, megaplato needs WSL. Run `wsl --install`, and install megaplato inside that.")
    # On a CPU, oneDNN and torch each cache a kernel for every matmul shape, at about a megabyte each. The number of
    # tokens differs from step to step, so the default of 1,024 entries would fill a gigabyte with one-off shapes.
    for cache in "ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY":
        os.environ.setdefault(cache, "192")
    # Until the commands are imported there is nothing to clear away, so Ctrl-C may end the process without a traceback.
    if is_interruptible := signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    from megaplato.cli.app import run
    from megaplato.cli.failures import repeat_lost_interrupt

    sys.unraisablehook = repeat_lost_interrupt
    if is_interruptible:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    run()
