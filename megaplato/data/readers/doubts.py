"""Looks over a text file's first lines for signs that it is not quite the format that it is about to be read as."""

import logging
import re

from megaplato.data.readers.lines import Line

log = logging.getLogger(__name__)

_QUOTED_CELL = re.compile(r'(^|\t)"[^\t]*""[^\t]*"(\t|$)|^"[^\t]*"(\t"[^\t]*")+$')
_COLUMN_NAMES = {
    "knowledge",
    "persona",
    "context",
    "history",
    "source",
    "input",
    "response",
    "reply",
    "target",
    "output",
}


def warn_of_leftovers(opening: list[Line], foreign: tuple[str, ...]) -> None:
    """`foreign` are the marks of other formats, which this one would take for text."""
    for mark in foreign:
        if line := next((line for line in opening if mark in line.text.strip()), None):
            log.warning("%s: %r means nothing in this format, and is read as part of the text.", line.source, mark)
    if line := next((line for line in opening if _QUOTED_CELL.search(line.text)), None):
        log.warning(
            "%s: a spreadsheet seems to have added quotes, and they are read as part of the text. Save it without.",
            line.source,
        )


def check_pairs(opening: list[Line]) -> None:
    """With no header, a stray column or line would silently be learnt as dialogue."""
    rows = [[cell.strip() for cell in line.text.split("\t")] for line in opening]
    if {cell.lower() for cell in rows[0]} <= _COLUMN_NAMES or not any(rows[0][1:]):
        raise opening[0].error("this looks like a header or a title, and __eou__ pairs have neither. Remove it.")
    for number, cells in enumerate(zip(*rows, strict=False), 1):
        is_constant = number == len(rows[0]) and len(cells) > 2 and len({*cells}) == 1
        is_wordless = not any(character.isalpha() for cell in cells for character in cell)
        if is_constant or (is_wordless and (number > 1 or any(cells))):  # knowledge may be empty
            raise opening[0].error(
                f"column {number} is not dialogue: it holds {cells[0][:40]!r} and the like. The columns must be "
                "context and response, or knowledge, context and response."
            )
