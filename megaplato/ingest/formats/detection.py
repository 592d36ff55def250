"""Recognises a file's format, and hands the file to that format's module.

First comes the container. Parquet, JSON and text with a table's header hold records, and anything else is plain text.
Then the registry's formats of that kind are asked in turn, unless --format names one. Records that no format
recognises go to the general table reader.
"""

from collections.abc import Iterator, Mapping
from functools import cache, partial
from importlib import import_module
from itertools import islice
from typing import Any

from megaplato.errors import UserError
from megaplato.ingest.containers.delimited import (
    Dialect,
    Header,
    fits_rows,
    headers,
    respelt,
    table_records,
    trial_records,
)
from megaplato.ingest.containers.file import NoTextError, Record, UnknownFormatError
from megaplato.ingest.containers.json_records import is_json, is_json_lines, json_lines
from megaplato.ingest.containers.parquet import parquet_records
from megaplato.ingest.containers.records import Records
from megaplato.ingest.formats import (
    MARKED_FORMATS,
    PLAIN_FORMATS,
    RECORD_FORMATS,
    TABLE_FORMATS,
    TEXT_FORMATS,
    chats,
    tables,
)
from megaplato.ingest.formats.columns import fields_of, recognised
from megaplato.ingest.formats.contract import DialogueFile, RecordFormat, TextFormat
from megaplato.ingest.formats.documents import document_records, wrapped_key
from megaplato.ingest.formats.eou import EOU, without_labels
from megaplato.ingest.formats.table_kinds import choose_kind
from megaplato.ingest.values import plain
from megaplato.text.message import Message

_LONGEST_COLUMN_NAME = 80
_TRIAL_ROWS = 3


def messages_of(file: DialogueFile) -> Iterator[Message]:
    """The file must be open."""
    if file.is_parquet:
        return _read_records(file, parquet_records(file))
    if not file.opening:
        raise NoTextError(f"{file.name} is empty.")
    forced = file.reading.format
    forced_text: TextFormat | None = _named(TEXT_FORMATS, forced)
    # Persona-Chat and LCCC come both as JSON and as text. A line of dialogue may also begin as JSON does.
    may_be_json = forced_text is None or _named(RECORD_FORMATS, forced) is not None
    if may_be_json and is_json(file) and not without_labels(file.opening[0].text).endswith(EOU):
        records = json_lines(file) if is_json_lines(file) else document_records(file, partial(_is_record, file))
        return _read_records(file, records)
    if text_format := forced_text or (None if forced else _text_format(file, MARKED_FORMATS)):
        return text_format.read(file)
    if found := _header(file):
        return _read_records(file, table_records(file, *found))
    if not forced and not file.reading.columns and (text_format := _text_format(file, PLAIN_FORMATS)):
        return text_format.read(file)
    raise _unknown_text(file)


@cache
def _module(name: str) -> Any:
    return import_module(f"{__package__}.{name}")


def _named(registry: Mapping[str, tuple[str, ...]], format_: str | None) -> Any:
    """The registry's module for this value of --format, or None."""
    return next((_module(module) for module, names in registry.items() if format_ in names), None)


def _text_format(file: DialogueFile, registry: Mapping[str, tuple[str, ...]]) -> TextFormat | None:
    if _is_binary(file):
        return None
    return next((format_ for format_ in map(_module, registry) if format_.recognises(file)), None)


def _is_binary(file: DialogueFile) -> bool:
    """A damaged text may have a run of NUL bytes too, but hardly in its first lines."""
    return sum("\0" in line.text for line in file.opening[:20]) > min(1, len(file.opening) - 1)


def _header(file: DialogueFile) -> tuple[Header, Dialect] | None:
    """The line that is the header of a table of dialogue, if any is, and how that table is written.

    A line of dialogue may hold a column's name by chance. So a header needs two known names, or rows as wide as it is,
    or rows that a format recognises.
    """
    reading = file.reading
    for header in headers(file):
        names = [name for name in header.names if name]
        if any(EOU in name or len(name) > _LONGEST_COLUMN_NAME for name in names):
            continue
        for format_ in map(_module, RECORD_FORMATS):
            if (dialect := getattr(format_, "DIALECT", None)) and format_.recognises(
                _empty_row(respelt(header, dialect))
            ):
                return respelt(header, dialect), dialect
        dialect = Dialect(may_be_raw="src" in map(plain, names) and header.delimiter == "\t")  # as Knover's is
        if len(header.names) == 1:  # only a list of contexts has a single column
            is_header = header.line == file.opening[0] and not reading.needs_replies
        else:
            known = {name for name in names if recognised([name]) or name in reading.columns.values()}
            is_header = len(known) > 1 or fits_rows(file, header)
        if is_header and (fields_of(names, reading.columns, reading.needs_replies) or _format_of([_empty_row(header)])):
            return header, dialect
        may_have_cells = is_header or header.line == file.opening[0]
        if may_have_cells and _format_of(list(islice(trial_records(file, header), _TRIAL_ROWS))):
            return header, dialect  # each row has a conversation in one cell
    return None


def _empty_row(header: Header) -> Record:
    return Record(header.line.source, dict.fromkeys(filter(None, header.names), ""), is_typed=False)


def _format_of(opening: list[Record]) -> RecordFormat | None:
    """The first format that recognises a record, asking about each record in turn."""
    formats: list[RecordFormat] = [_module(name) for name in RECORD_FORMATS]
    return next((format_ for record in opening for format_ in formats if format_.recognises(record)), None)


def _chosen_format(file: DialogueFile, opening: list[Record]) -> RecordFormat | None:
    """The format that --format names or the records show. With --column, they are a table."""
    if file.reading.format:
        return _named(RECORD_FORMATS, file.reading.format)
    format_ = None if file.reading.columns else _format_of(opening)
    if format_ is _module("chats") and len(opening) == 1 and chats.is_messenger_export(opening[0].value):
        return None  # the records to read are its messages
    return format_


def _may_be_table(file: DialogueFile, names: list[str]) -> bool:
    reading = file.reading
    return reading.format in (None, *TABLE_FORMATS) and bool(fields_of(names, reading.columns, reading.needs_replies))


def _is_record(file: DialogueFile, value: Any) -> bool:
    format_ = _chosen_format(file, [record := Record(file.name, value)])
    if format_ and file.reading.format and not format_.recognises(record):
        return False
    return format_ is not None or (isinstance(value, dict) and _may_be_table(file, list(value)))


def _read_records(file: DialogueFile, stream: Iterator[Record]) -> Iterator[Message]:
    records = Records(file, stream)
    if not records.opening:
        raise UnknownFormatError(f"{file.name} holds no records.")
    if format_ := _chosen_format(file, records.opening):
        return format_.read(file, records)
    if _may_be_table(file, records.names):
        return tables.read(file, records, *choose_kind(file, records))
    first = records.opening[0]
    if len(records.opening) == 1 and (key := wrapped_key(first.value)):  # as in [{"version": 1, "items": [...]}]
        items = enumerate(first.value[key], 1)
        inner = (Record(f"{first.source}, item {n}", item, first.split, outer=first.value) for n, item in items)
        return _read_records(file, inner)
    raise UnknownFormatError(
        f"{first.source}: these records are no dialogue format that megaplato knows. Their keys are: "
        f"{', '.join(records.names[:30]) or 'none'}. Give --column text=NAME, or --column context=NAME --column "
        "response=NAME."
    )


def _unknown_text(file: DialogueFile) -> UserError:
    """The error for text in no known format, with the likeliest remedy."""
    first = file.opening[0]
    forced = file.reading.format
    what = f"not in the format {forced}" if forced else "no dialogue format that megaplato knows"
    if "\0" in file.head:
        return NoTextError(f"{file.name} is {what}. It is not text. If it is UTF-16, give --encoding utf-16-le.")
    if not any(character.isalpha() for line in file.opening for character in line.text):
        hint = "It holds only numbers, as a file of labels does, and no text."
    elif 2 * sum("\t" in line.text for line in file.opening) > len(file.opening):
        hint = (
            "If it is a table with a header, give --column text=NAME, or --column context=NAME --column response=NAME. "
            "If each line is a context and a response, perhaps after knowledge, give --format pairs. If each is a "
            "whole dialogue, give --format tabbed."
        )
    elif any(len(header.names) > 1 and fits_rows(file, header) for header in islice(headers(file), 12)):
        hint = (
            "If it is a table, it needs a header, and --column text=NAME, or --column context=NAME --column "
            "response=NAME, with names from that header."
        )
    elif not file.reading.needs_replies:
        hint = "For a prompt on each line, add a first line that says context."
    else:
        hint = (
            "For a turn on each line, with empty lines between dialogues, give --format lines; if each opens with a "
            "name and a colon, --format transcript. docs/formats.md lists the other formats."
        )
    return UnknownFormatError(f"{first.source}: this is {what}. It begins {first.text[:80]!r}. {hint}")
