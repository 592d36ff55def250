"""The status that a rank reports to the watchdog's coordinators, and the inspection of its threads."""

import linecache
import re
import sys
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

_HELPER_THREADS = "save", "loader"
# A thread that stands in one of these files, or at such a line, waits for another rank, its GPU or another thread.
_WAITING_FILE = re.compile(r"/torch/distributed/|/deepspeed/|/threading\.py$|/concurrent/futures/")
_WAITING_LINE = re.compile(r"\.(wait|item|tolist)\(")


@dataclass(frozen=True)
class RankStatus:
    rank: int
    doing: str = "starting"  # completes "it was ..."
    activity_count: int = 0  # how often `doing` has changed, which all ranks count alike
    is_stuck: bool = False  # whether its main thread has not moved for most of parallel.timeout
    is_saving: bool = False  # in the background
    busy_in: str | None = None  # the code that it is in, unless all its threads wait
    # "stalled": it has given up waiting. "failed": its validation has. "left": it has left the job, by any exit.
    state: Literal["well", "stalled", "failed", "left"] = "well"
    failure: str = ""  # the error with which it has failed or left, if that is its own

    @property
    def activity(self) -> str:
        return self.doing + " with a save in flight" * self.is_saving


class ThreadLocation(NamedTuple):
    """Locates a thread in the code. It does not hold the frame, which would keep that function's tensors alive."""

    file: str
    line: int
    function: str
    frame_id: int


def _thread_locations() -> dict[int | None, ThreadLocation]:
    """Returns the location of each thread, by its identifier."""
    return {
        thread: ThreadLocation(frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name, id(frame))
        for thread, frame in sys._current_frames().items()
    }


def main_thread_location() -> ThreadLocation:
    return _thread_locations()[threading.main_thread().ident]


def is_saving() -> bool:
    return any(thread.name == "save" for thread in threading.enumerate())


def busy_in(*, asks_main_thread: bool) -> str | None:
    """Describes the code that one of the rank's threads is running. Returns None if they are all waiting."""
    locations = _thread_locations()
    for thread in threading.enumerate():
        is_asked = asks_main_thread if thread is threading.main_thread() else thread.name.startswith(_HELPER_THREADS)
        if is_asked and (location := locations.get(thread.ident)):
            file, line, function, _ = location
            if not (_WAITING_FILE.search(file) or _WAITING_LINE.search(linecache.getline(file, line))):
                return f"{function}, at line {line} of {Path(file).name}"
    return None
