"""Counts whatever is left out or altered on the way in, so that none of it happens in silence."""

import logging

log = logging.getLogger(__name__)


class Notes:
    """Each note completes a sentence that begins with a count, as in "3 row(s) are skipped"."""

    def __init__(self) -> None:
        self.found: dict[str, tuple[int, str]] = {}  # what happened: how often, and where first

    def add(self, what: str, where: str, count: int = 1) -> None:
        """`where` is a file and line. Only the first is kept."""
        earlier, first = self.found.get(what, (0, where))
        self.found[what] = earlier + count, first

    def update(self, other: "Notes") -> None:
        for what, (count, where) in other.found.items():
            self.add(what, where, count)

    def warn(self) -> None:
        """Logs a warning for each note."""
        for what, (count, where) in self.found.items():
            log.warning("%s %s. The first: %s.", f"{count:,}", what, where.removesuffix("."))
