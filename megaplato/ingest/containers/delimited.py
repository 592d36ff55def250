"""The rows of CSV and TSV files, under a header that may have a title above it."""

import csv
import logging
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import dropwhile, zip_longest
from typing import NamedTuple

from megaplato.errors import UserError
from megaplato.ingest.containers.archives import MergedCell
from megaplato.ingest.containers.file import MAX_RECORD, OPENING, InputFile, Line, Record
from megaplato.ingest.notes import Notes
from megaplato.ingest.values import plain

log = logging.getLogger(__name__)

_TITLE_LINES = 30
_LONGEST_HEADER = 100_000  # characters

csv.field_size_limit(MAX_RECORD)


class Header(NamedTuple):
    line: Line
    delimiter: str
    names: list[str]


class Dialect(NamedTuple):
    """The quirks with which a format writes its tables."""

    may_be_raw: bool = False  # whether it defines no quoting, so that a quote may be part of the text
    has_spare_cells: bool = False  # whether a row may go on beyond the header


def headers(file: InputFile) -> Iterator[Header]:
    """Yields each of the first lines as a header, once for each delimiter, widest first.

    Where a sheet's header has two tiers, some of its cells are merged over both, and the lower one counts.
    """
    for line, below in zip_longest(file.opening[:_TITLE_LINES], file.opening[1:_TITLE_LINES]):
        is_upper_tier = below and any(isinstance(cell, MergedCell) for cell in below.cells or ())
        if len(line.text) < _LONGEST_HEADER and not is_upper_tier:
            found = [Header(line, delimiter, _names(line, delimiter)) for delimiter in "\t,;|"]
            yield from sorted(found, key=lambda header: -len(header.names))


def _names(line: Line, delimiter: str) -> list[str]:
    cells = line.cells if delimiter == "\t" else None
    return [name.strip() for name in cells or next(csv.reader([line.text], delimiter=delimiter, skipinitialspace=True))]


def names_below(file: InputFile, header: Header) -> list[str]:
    """Returns the cells of the row below a header."""
    return next((list(row.value) for row in _trial_rows(file, header, 1)), [])


def fits_rows(file: InputFile, header: Header) -> bool:
    """Returns whether no line above the header is as wide as it, and half of those below are just as wide."""
    at = file.opening.index(header.line)
    for line in file.opening[:at]:
        if len(line.text) < _LONGEST_HEADER and _filled(_names(line, header.delimiter)) >= _filled(header.names):
            return False
    below = [len(row.value) for row in _trial_rows(file, header, 49)]
    return 2 * below.count(len(header.names)) >= len(below)


def trial_records(file: InputFile, header: Header) -> Iterator[Record]:
    """Yields the first rows, as they would be if this were the header. Nothing is consumed."""
    for row in _trial_rows(file, header, OPENING):
        if len(row.value) >= _filled(header.names):
            yield Record(row.source, dict(zip(header.names, row.value, strict=False)), is_typed=False)


def _trial_rows(file: InputFile, header: Header, lines: int) -> Iterator[Record]:
    """Returns the rows below the header. Those that a wrong delimiter spoils are neither refused nor counted."""
    quiet = replace(file, reading=replace(file.reading, skip_malformed=True), notes=Notes())
    quiet.opening = file.opening
    at = file.opening.index(header.line) + 1
    return rows(quiet, iter(file.opening[at : at + lines]), header.delimiter, False)


def _filled(cells: list[str]) -> int:
    return sum(1 for cell in cells if cell)


def table_records(file: InputFile, header: Header, dialect: Dialect) -> Iterator[Record]:
    """Yields each row below the header, as a dictionary by column."""
    names = header.names
    plain_names = [plain(name) for name in names]
    if twice := [name for name in names if plain(name) and plain_names.count(plain(name)) > 1]:
        raise UserError(f"{header.line.source}: the header names the column {twice[0]} twice.")
    if above := file.opening.index(header.line):
        log.info("%s: this is the header, so the %d line(s) above it are not read.", header.line.source, above)
    lines = dropwhile(lambda line: line.source != header.line.source, file.lines(blank=True))
    needed = max(number for number, name in enumerate(names, 1) if name)
    for row in rows(file, lines, header.delimiter, dialect.may_be_raw):
        cells = row.value
        if cells[0].strip() == names[0] and [*map(str.strip, cells)] == names:  # again, in files joined with `cat`
            continue
        is_too_wide = not dialect.has_spare_cells and any(cell.strip() for cell in cells[len(names) :])
        if len(cells) < needed or is_too_wide:
            remedy = "A text with a line break or the separator in it must be in double quotes"
            file.malformed(
                row.source, f"this row has {len(cells)} column(s), and the header has {len(names)}. {remedy}"
            )
        else:
            by_column = {name: cell.strip() for name, cell in zip(names, cells, strict=False) if name}
            merged = [name for name, cell in zip(names, cells, strict=False) if isinstance(cell, MergedCell)]
            yield Record(row.source, by_column, is_typed=False, merged=merged)


def rows(file: InputFile, lines: Iterator[Line], delimiter: str, may_be_raw: bool) -> Iterator[Record]:
    """Yields each row that is not empty, as a list. `may_be_raw` is for formats that define no quoting."""
    is_in_doubt = delimiter == "\t" or may_be_raw
    is_quoted = not is_in_doubt or _has_quoting(file, delimiter, may_be_raw)
    ahead: list[Line] = []  # lines that were read in search of a closing quote that never came

    def next_line() -> Line | None:
        return ahead.pop() if ahead else next(lines, None)

    while line := next_line():
        cells = line.text.split(delimiter)
        if line.cells and delimiter == "\t":
            cells = line.cells
        elif is_quoted and '"' in line.text:
            taken = [line]
            try:
                cells = next(
                    csv.reader(_texts(taken, next_line), delimiter=delimiter, strict=True, skipinitialspace=True)
                )
            except csv.Error:
                ahead += reversed(taken[1:])
                if delimiter != "\t":  # between tabs, a stray quote is text
                    file.malformed(line.source, "a quote is not closed, or one inside a quoted text is not doubled")
                    continue
        if any(map(str.strip, cells)):
            yield Record(line.source, cells)


def _texts(taken: list[Line], next_line: Callable[[], Line | None]) -> Iterator[str]:
    """Feeds the csv module the lines of one row, and records in `taken` each one that it asks for."""
    yield taken[0].text + "\n"
    while line := next_line():
        taken.append(line)
        yield line.text + "\n"


def _has_quoting(file: InputFile, delimiter: str, may_be_raw: bool) -> bool:
    """Returns whether the file's quotes are quoting, as a spreadsheet writes it, or part of the text.

    A spreadsheet leaves no quote outside a quoted cell. If `may_be_raw`, some cell must also have needed its quotes.
    """
    text = "\n".join(line.text for line in file.opening)
    quoted_cell = re.compile(rf'(?<![^{delimiter}\n])"(?:[^"]|"")*+"(?![^{delimiter}\n])')
    cells = quoted_cell.findall(text)
    _, quote, after = quoted_cell.sub("", text).partition('"')
    if quote and not (len(file.opening) > 100 and delimiter not in after):  # the opening may end inside a cell
        return False
    return not may_be_raw or text.startswith('"') or any(re.search('["\t\n,]', cell[1:-1]) for cell in cells)
