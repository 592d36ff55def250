"""Records a torch profiler trace of a few steps."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from torch import profiler

log = logging.getLogger(__name__)


@contextmanager
def profiled(trace: Path | None) -> Iterator[Callable[[], None]]:
    """Yields a function to call after each step. The job's third to fifth steps are recorded."""
    if trace is None:
        yield lambda: None
        return

    def write(recorded: profiler.profile) -> None:
        trace.parent.mkdir(exist_ok=True)
        recorded.export_chrome_trace(str(trace))
        log.info("Wrote the profile %s.", trace)

    schedule = profiler.schedule(wait=1, warmup=1, active=3, repeat=1)
    with profiler.profile(schedule=schedule, on_trace_ready=write, record_shapes=True) as recording:
        yield recording.step
