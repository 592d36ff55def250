"""Reads a file of dialogue as messages. The format is recognised from the first lines, never from the file's name."""

import logging
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

from megaplato.data.message import Message
from megaplato.data.readers.doubts import check_pairs, warn_of_leftovers
from megaplato.data.readers.eou import EOU, read_eou_dialogues, read_eou_pairs
from megaplato.data.readers.knover import column_names, read_knover
from megaplato.data.readers.lines import Line, read_lines
from megaplato.data.readers.native import read_native
from megaplato.errors import UserError

log = logging.getLogger(__name__)


def read_messages(paths: Iterable[Path], encoding: str = "utf-8") -> Iterator[Message]:
    for path in paths:
        lines = read_lines(path, encoding)
        opening = list(islice(lines, 100))
        if not opening:
            raise UserError(f"{path} is empty.")
        yield from _reader_for(opening)(chain(opening, lines))


def _reader_for(opening: list[Line]) -> Callable[[Iterable[Line]], Iterator[Message]]:
    first = opening[0]
    if first.text.lstrip().startswith("{") and not first.text.rstrip().endswith(EOU):
        return read_native
    if {"src", "tgt"} & set(column_names(first)):
        if len(opening) == 1:
            raise first.error("there is nothing after this header.")
        warn_of_leftovers(opening[1:], foreign=(EOU,))
        return read_knover
    if any(EOU in line.text for line in opening):
        pairs = sum("\t" in line.text.strip() and not line.text.rstrip().endswith(EOU) for line in opening)
        if pairs > len(opening) / 2:
            check_pairs(opening)
            warn_of_leftovers(opening, foreign=("__eot__", "[SEP]"))
            return read_eou_pairs
        warn_of_leftovers(opening, foreign=("__eot__", "[SEP]", "\t"))
        if not first.text.rstrip().endswith(EOU):
            log.warning("%s: reading each line as one dialogue. If it has columns, tabs must part them.", first.source)
        return read_eou_dialogues
    raise first.error(
        f"this is no dialogue format that megaplato knows. It begins {first.text[:60]!r}. {_hint(opening)}"
    )


def _hint(opening: list[Line]) -> str:
    if any({"src", "tgt"} <= {*re.findall(r"\w+", line.text.lower())} for line in opening[:10]):
        return "The header with src and tgt must be the first line, with tabs between its names and no quotes."
    if opening[0].text.lstrip().startswith("["):
        return "JSON must have one message a line, not one array."
    if all(line.text.count("\t") == 1 for line in opening):
        return "If its columns are context and response, add a first line with src, a tab, and tgt."
    return (
        f"The formats are JSON Lines with a message a line, text with {EOU} after each utterance, and tab-separated "
        "columns under a first line that names src and tgt."
    )
