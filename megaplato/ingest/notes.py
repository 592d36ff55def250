"""Counts whatever is skipped or altered while files are read, so that none of it happens silently."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

log = logging.getLogger(__name__)


class Notes:
    """Counts of events, each under a text that is logged after its count, as in "3 row(s) are skipped"."""

    def __init__(self) -> None:
        self.events: dict[str, tuple[int, str]] = {}  # what happened: how often, and where first
        self._routine: set[str] = set()

    def add(self, what: str, where: str, count: int = 1) -> None:
        """Counts an event that deserves a warning. `where` is a file and line, and only the first is kept."""
        earlier, first = self.events.get(what, (0, where))
        self.events[what] = earlier + count, first

    def add_routine(self, what: str, where: str, count: int = 1) -> None:
        """Counts an expected event, such as a picture in a chat, which is logged without a warning."""
        self._routine.add(what)
        self.add(what, where, count)

    def update(self, other: "Notes") -> None:
        self._routine |= other._routine
        for what, (count, where) in other.events.items():
            self.add(what, where, count)

    def log_all(self) -> None:
        """Logs a line for each note."""
        for what, (count, where) in self.events.items():
            level = logging.INFO if what in self._routine else logging.WARNING
            log.log(level, "%s %s. The first: %s.", f"{count:,}", what, where.removesuffix("."))


@contextmanager
def silenced() -> Iterator[None]:
    """Hides what `ingest` logs below the level of errors, for reads that only preview or probe the data."""
    logger = logging.getLogger("megaplato.ingest")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
