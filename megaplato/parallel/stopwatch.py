"""Times a rank's own work on its device, apart from what it waits for other ranks. It never makes the host wait."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


class Stopwatch:
    def __init__(self, device: torch.device) -> None:
        self._is_on_gpu = device.type == "cuda"
        self._marks: list[Any] = []  # starts and stops in turn: a GPU's events, or the host's times

    @property
    def is_running(self) -> bool:
        return len(self._marks) % 2 == 1

    def toggle(self) -> None:
        """Starts the stopwatch, or stops it if it is running."""
        if self._is_on_gpu:
            self._marks.append(torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True)))
        else:
            self._marks.append(time.perf_counter())

    @contextmanager
    def paused(self) -> Iterator[None]:
        if was_running := self.is_running:
            self.toggle()
        yield
        if was_running:
            self.toggle()

    def read(self) -> float:
        """Returns the seconds that it has run, and resets it. A GPU must have finished that work."""
        spans = list(zip(self._marks[::2], self._marks[1::2], strict=True))
        self._marks.clear()
        return sum(start.elapsed_time(stop) / 1000 if self._is_on_gpu else stop - start for start, stop in spans)
