"""What a rank says of itself."""

import re
import sys
import threading
import traceback
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Literal

_HELPER_THREADS = "save", "loader"
# A thread that stands in one of these files, or at such a line, waits for another rank, its GPU or another thread.
_WAITING_FILE = re.compile(r"/torch/distributed/|/deepspeed/|/threading\.py$|/concurrent/futures/")
_WAITING_LINE = re.compile(r"\.(wait|item|tolist)\(")


@dataclass(frozen=True)
class Report:
    rank: int
    doing: str = "starting"  # completes "it was ..."
    turn: int = 0  # how often `doing` has changed, which all ranks count alike
    is_still: bool = False  # whether its main thread has not moved for most of parallel.timeout
    is_saving: bool = False  # in the background
    busy_in: str | None = None  # the code that it is in, unless all its threads wait
    # "stalled": it has given up waiting. "failed": its validation has. "left": it has left the job, by any exit.
    state: Literal["well", "stalled", "failed", "left"] = "well"
    failure: str = ""  # the error with which it has failed or left, if that is its own

    @property
    def activity(self) -> str:
        return self.doing + " with a save in flight" * self.is_saving


def main_thread_place() -> tuple[FrameType, int]:
    """Returns a value that stays equal for as long as the main thread runs no Python code."""
    frame = sys._current_frames()[threading.main_thread().ident or 0]
    return frame, frame.f_lasti


def is_saving() -> bool:
    return any(thread.name == "save" for thread in threading.enumerate())


def busy_in(*, asks_main_thread: bool) -> str | None:
    """Returns where one of the rank's threads is, unless they all wait."""
    frames = sys._current_frames()
    for thread in threading.enumerate():
        is_asked = asks_main_thread if thread is threading.main_thread() else thread.name.startswith(_HELPER_THREADS)
        if is_asked and thread.ident in frames:
            (top,) = traceback.extract_stack(frames[thread.ident], limit=1)
            if not (_WAITING_FILE.search(top.filename) or _WAITING_LINE.search(top.line or "")):
                return f"{top.name}, at line {top.lineno} of {Path(top.filename).name}"
    return None
