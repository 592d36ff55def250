"""Knover's raw TSV: a header, then a context and a response a line, with no quoting."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import replace

from megaplato.data.message import MAX_ROLE, Message
from megaplato.data.readers.dialogues import threads_of_pairs, utterance
from megaplato.data.readers.lines import Line

log = logging.getLogger(__name__)

_COLUMNS = ("src", "tgt", "knowledge", "label")
_ROLE_MARK = "\x01"


def column_names(header: Line) -> list[str]:
    return [name.strip().lower() for name in header.text.split("\t")]


def read_knover(lines: Iterable[Line]) -> Iterator[Message]:
    return threads_of_pairs(_rows(iter(lines)))


def _rows(lines: Iterator[Line]) -> Iterator[list[Message]]:
    header = next(lines)
    names = column_names(header)
    _check_header(header, names)
    warned = False
    for line in lines:
        if column_names(line) == names:  # files that were joined with `cat`
            continue
        cells = line.text.split("\t")
        if len(cells) != len(names):
            raise line.error(
                f"this line has {len(cells)} tab-separated column(s), and the header has {len(names)}. "
                "A text may hold neither a tab nor a line break."
            )
        row = dict(zip(names, cells, strict=True))
        context = _utterances(row["src"], line)
        if len({message.role is None for message in context}) > 1:
            raise line.error("some utterances of src have a role suffix and some have none. Give it to all or none.")
        knowledge = _utterances(row.get("knowledge", ""), line)
        if not warned and any(sentence.role for sentence in knowledge):
            log.warning("%s: ignoring the role of knowledge, here and below. Knowledge has role 0.", line.source)
            warned = True
        if "[SEP]" in row["tgt"]:
            raise line.error("tgt has [SEP] inside it. It must be one utterance.")
        label = row.get("label", "1").strip()
        if label not in ("0", "1"):
            raise line.error(f"label must be 0 or 1, not {label[:40]!r}.")
        sentences = tuple(sentence.text for sentence in knowledge if sentence.text)
        # Label 0 marks a false pair, which is no reply to learn.
        yield [*context, replace(_utterance(row["tgt"], line), knowledge=sentences, target=label == "1")]


def _check_header(header: Line, names: list[str]) -> None:
    for name in _COLUMNS:
        if names.count(name) > 1:
            raise header.error(f"the header names the column {name} twice.")
    for name in ("src", "tgt"):
        if name not in names:
            raise header.error(f"the header has no column {name}. Knover's format needs src and tgt.")
    if ignored := [name or "(unnamed)" for name in names if name not in _COLUMNS]:
        log.warning("%s: ignoring the column %s.", header.source, ", ".join(ignored))


def _utterances(cell: str, line: Line) -> list[Message]:
    return [_utterance(piece, line) for piece in cell.split("[SEP]")]


def _utterance(piece: str, line: Line) -> Message:
    text, marked, suffix = piece.partition(_ROLE_MARK)
    suffix = suffix.strip()
    if marked and not (suffix.isdecimal() and len(suffix) < 9 and int(suffix) <= MAX_ROLE):
        raise line.error(f"a role suffix must be a whole number from 0 to {MAX_ROLE}, not {suffix[:40]!r}.")
    return utterance(text, line.source, target=False, role=int(suffix) if marked else None)
