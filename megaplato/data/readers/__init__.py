"""Reads a file of dialogue as messages. The format is recognised from the first lines, never from the file's name."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

from megaplato.data.message import Message
from megaplato.data.readers.eou import EOU, read_eou_dialogues, read_eou_pairs
from megaplato.data.readers.knover import column_names, read_knover
from megaplato.data.readers.lines import Line, read_lines
from megaplato.data.readers.native import read_native
from megaplato.errors import UserError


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
        return read_knover
    if any(EOU in line.text for line in opening):
        pairs = sum("\t" in line.text.strip() and not line.text.rstrip().endswith(EOU) for line in opening)
        return read_eou_pairs if pairs > len(opening) / 2 else read_eou_dialogues
    raise first.error(
        f"this is no dialogue format that megaplato knows. It begins {first.text[:60]!r}. The formats are JSON Lines "
        f"with a message a line, text with {EOU} after each utterance, and tab-separated columns under a first line "
        "that names src and tgt."
    )
