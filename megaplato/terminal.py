"""Writes logs and progress to standard error. No text from a file is ever taken for markup or escape sequences."""

import json
import logging
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, TextIO, TypeVar

from rich.cells import cell_len
from rich.console import Console

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_SECONDS_BETWEEN_LINES = 30
_EXCERPT = 100  # characters

T = TypeVar("T")

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def printable(text: str) -> str:
    """Returns `text` with control characters escaped, except tabs and line feeds. The escapes are valid JSON too."""
    return _CONTROLS.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def table(rows: Sequence[Sequence[str]]) -> str:
    """Returns a line for each row, in columns that line up even where a Chinese character is twice as wide."""
    cells = [[printable(cell).replace("\n", "\\n").replace("\t", "\\t") for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    padded = ((cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)) for row in cells)
    return "\n".join("  ".join(row).rstrip() for row in padded)


def snippet(text: str) -> str:
    """Returns the beginning of a text, in quotes and on one line."""
    return json.dumps(text if len(text) <= _EXCERPT else text[:_EXCERPT] + "…", ensure_ascii=False)


@contextmanager
def progress(work: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """Yields a function that reports progress. A terminal shows a bar, and a log file gets an occasional line."""
    from rich.progress import Progress

    bar = Progress(console=console, transient=True, redirect_stdout=False, redirect_stderr=False)
    task = bar.add_task(work, total=total)
    last_line = time.monotonic()

    def advance(amount: int) -> None:
        nonlocal last_line
        bar.advance(task, amount)
        if total and not console.is_terminal and time.monotonic() - last_line > _SECONDS_BETWEEN_LINES:
            last_line = time.monotonic()
            console.print(f"{work}: {bar.tasks[0].percentage:.0f}%")

    with bar if console.is_terminal else nullcontext():
        yield advance


def with_progress(work: str, items: Iterable[T], total: int) -> Iterator[T]:
    """Yields the items, and shows their progress."""
    with progress(work, total) as advance:
        for item in items:
            yield item
            advance(1)


class _ErrorIgnoringStream:
    """A stream that drops whatever cannot be written."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with suppress(OSError):
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with suppress(OSError):
            self._stream.flush()


def ignore_output_errors() -> None:
    """Makes standard output and error ignore a closed pipe or a full disk, for work that matters more than its log."""
    sys.stdout = _ErrorIgnoringStream(sys.stdout)
    sys.stderr = _ErrorIgnoringStream(sys.stderr)


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        label = f"{record.levelname.lower()}: " if record.levelno > logging.INFO else ""
        console.print(label + printable(record.getMessage()))


def start_logging(level: int = logging.INFO) -> None:
    logger = logging.getLogger("megaplato")
    logger.handlers = [_Handler()]
    logger.propagate = False
    logger.setLevel(level)
