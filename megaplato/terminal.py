"""Logs and progress go to standard error, and nobody's text is ever taken for markup or terminal codes."""

import logging
import re

from rich.console import Console

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def printable(text: str) -> str:
    """`text` with control characters spelt out, but for tabs and line feeds. The spelling is valid in JSON too."""
    return _CONTROLS.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        label = f"{record.levelname.lower()}: " if record.levelno > logging.INFO else ""
        console.print(label + printable(record.getMessage()))


def start_logging(level: int = logging.INFO) -> None:
    logger = logging.getLogger("megaplato")
    logger.handlers, logger.propagate = [_Handler()], False
    logger.setLevel(level)
